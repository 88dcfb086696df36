"""Warnings that a run is going wrong, computed from its metrics alone.

Steps are averaged in windows. At the end of each, every check looks at the window, and
at earlier windows of the same seed. A missing metric is NaN, and triggers nothing.
"""

import collections
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from arl_jax.config.root import Config
from arl_jax.run.storage.metrics import Line

_WINDOW = 10  # Steps.
_SOLVED = 0.8  # From this success rate on, low entropy and equal returns are normal.
_SIGNIFICANT = 3.0  # Standard errors, for a change to be more than noise.
_COLLAPSED = 0.1  # As a fraction of the highest value so far.
_NOTICEABLE = 0.1  # Seconds of waiting in a step.
# The `logprob_gap` that rounding alone can explain, for each compute dtype. In
# bfloat16 that is about twice SmolLM2's at 4,096 tokens.
_ROUNDING = {"float32": 1e-4, "bfloat16": 0.03, "auto": 0.03}
# Gains in these rewards come from winning and from valid actions, not reward hacking.
_HONEST = ("reward/success", "reward/invalid")
_FROM_MODELS = {"reward/invalid", "reward/reward_model", "reward/process_reward_model"}


class Alarm(NamedTuple):
  """A warning: the step that triggered it, the monitor's name and the message."""

  step: int
  name: str
  message: str


def scan(lines: Iterable[Line], config: Config) -> list[Alarm]:
  """The alarms of a run, in order. Each monitor fires at most once."""
  monitors = Monitors(config)
  return [alarm for line in lines for alarm in monitors.see(line)]


class Monitors:
  """`scan`, a line at a time, in constant memory."""

  def __init__(self, config: Config):
    self._config = config
    self._checks = {} if config.algo.is_offline else dict(_CHECKS)
    self._seeds = [_History(config) for _ in range(config.seeds)]
    self._lines: list[Line] = []

  def see(self, line: Line) -> list[Alarm]:
    """The alarms that the next line triggers."""
    self._lines.append(line)
    if line["step"] % _WINDOW:
      return []
    lines, self._lines, alarms = self._lines, [], []
    for i, history in enumerate(self._seeds if self._checks else ()):
      history.add(_Window([_of_seed(x, i) for x in lines]))
      whose = f"Seed {self._config.seed + i}: " if len(self._seeds) > 1 else ""
      for name, (check, patience) in list(self._checks.items()):
        message = check(history)
        history.streaks[name] = history.streaks[name] + 1 if message else 0
        if history.streaks[name] == patience:
          alarms.append(Alarm(line["step"], name, whose + message))
          del self._checks[name]
    return alarms


def _of_seed(line: Line, index: int) -> Line:
  """One seed's metrics, plus the derived metrics that the checks use."""
  own = line | {name: x[index] for name, x in line.get("by_seed", {}).items()}
  own = {name: x for name, x in own.items() if isinstance(x, int | float)}
  # Episodes that use search or propose tasks do not show what the policy can do.
  for name in ("sampled/success", "solver/success", "solver/return"):
    if name in own:
      own[name.partition("/")[2]] = own[name]
  if "return" in own:
    own["shaped"] = own["return"] - sum(own.get(name, 0) for name in _HONEST)
  if own.get("episodes") and "sampled_tokens" in own:
    own["length"] = own["sampled_tokens"] / own["episodes"]
  return own


class _Window:
  """Consecutive steps. Indexing by a metric's name gives its mean."""

  def __init__(self, lines: list[Line]):
    self._lines, self.step = lines, lines[-1]["step"]
    self.rewards = [x for x in lines[-1] if x.startswith("reward/")]

  def __getitem__(self, name: str) -> float:
    values = self._values(name)
    return math.fsum(values) / len(values) if values else math.nan

  def rise(self, name: str, since: "_Window") -> float:
    """By how many standard errors a metric has risen since an earlier window."""
    both = [x._values(name) for x in (self, since)]
    if min(map(len, both)) < 2:
      return math.nan
    error = math.sqrt(sum(np.var(x, ddof=1) / len(x) for x in both))
    return (self[name] - since[name]) / max(error, 1e-6)

  def _values(self, name: str) -> list[float]:
    return [line[name] for line in self._lines if name in line]


class _History:
  """One seed's current window, its first window, and those in which metrics peaked."""

  now: _Window
  first: _Window

  def __init__(self, config: Config):
    self.config = config
    self.peak: dict[str, _Window] = {}
    self.streaks: collections.Counter[str] = collections.Counter()

  def add(self, window: _Window) -> None:
    self.now = window
    if not self.peak:
      self.first = window
    for name in ("success", "entropy", "return_spread"):
      if name not in self.peak or not self.peak[name][name] >= window[name]:
        self.peak[name] = window

  @property
  def unsolved(self) -> bool:
    return self.now["success"] < _SOLVED

  def stalled_since(self) -> list[_Window]:
    """Earlier windows in which the agent did as well as now, on tasks as hard."""
    return [
      then
      for then in (self.first, self.peak["success"])
      if self.unsolved
      and self.now.rise("success", then) < 1
      and not self.now["difficulty"] > then["difficulty"] + 0.1
    ]

  def change(self, name: str, then: _Window) -> str:
    return f"from {then[name]:.3g} at step {then.step} to {self.now[name]:.3g}"


def _reward_hacking(run: _History) -> str:
  now = run.now
  if set(now.rewards) <= _FROM_MODELS:  # The environment judges nothing.
    return ""
  for then in run.stalled_since():
    slight = now["shaped"] - then["shaped"] < then["return_spread"] / 4
    if now.rise("shaped", then) > _SIGNIFICANT and not slight:
      gains = {x: now[x] - then[x] for x in now.rewards if x not in _HONEST}
      most = max(gains, key=lambda name: np.nan_to_num(gains[name]), default="return")
      return (
        f"The shaped reward rose {run.change('shaped', then)}, but success went from "
        f"{then['success']:.2f} to {now['success']:.2f}. The largest gain is in "
        f"{most}. Read the stored episodes for a loophole, and lower that reward."
      )
  return ""


def _entropy_collapse(run: _History) -> str:
  peak = run.peak["entropy"]
  if not (run.unsolved and run.now["entropy"] < _COLLAPSED * peak["entropy"]):
    return ""
  return (
    f"Entropy fell {run.change('entropy', peak)} with success at "
    f"{run.now['success']:.2f}, so the agent hardly explores. If more can be won, "
    "raise --algo.entropy_coef or lower --optim.learning_rate."
  )


def _reward_collapse(run: _History) -> str:
  spread, peak = run.now["return_spread"], run.peak["return_spread"]
  if not run.unsolved or run.config.algo.estimator == "teacher":
    return ""
  if peak["return_spread"] < 1e-6:
    return (
      "In every group so far all episodes had the same return, so there is no reward "
      "signal. Try easier tasks, --demos.steps, or a larger --rollout.group_size."
    )
  if spread < _COLLAPSED * peak["return_spread"]:
    return (
      f"The spread of returns within a group fell {run.change('return_spread', peak)} "
      f"with success at {run.now['success']:.2f}, so little is left to learn from. "
      "Raise --algo.entropy_coef or --rollout.group_size, or try --algo.name=dapo."
    )
  return ""


def _repeated_actions(run: _History) -> str:
  if not (run.unsolved and run.now["repeated"] > 0.5):
    return ""
  return (
    f"{run.now['repeated']:.0%} of actions repeat one that the episode took before in "
    "the same state. Check that no reward pays for going round in circles, and try "
    "--reward.step_cost or a higher --algo.entropy_coef."
  )


def _growing_length(run: _History) -> str:
  now = run.now
  for then in run.stalled_since():
    if now["length"] > 1.5 * then["length"] and now.rise("length", then) > _SIGNIFICANT:
      return (
        f"Sampled tokens per episode grew {run.change('length', then)}, and success "
        "did not. Try --reward.token_cost, --reward.step_cost or --algo.name=dr_grpo."
      )
  return ""


def _truncations(run: _History) -> str:
  kinds = {
    "ending/token_limit": "episodes were cut at the token limit. Raise "
    "--rollout.context, or lower --agent.thought_tokens.",
    "ending/timeout": "episodes ran out of time. Raise --rollout.step_timeout.",
    "exhausted": "commands ran out of tokens. Raise --agent.command_tokens, or use "
    "--agent.commands=constrained.",
  }
  many = [f"{run.now[x]:.0%} of {y}" for x, y in kinds.items() if run.now[x] > 0.25]
  return " ".join(many)


def _invalid_actions(run: _History) -> str:
  now, first = run.now["invalid"], run.first["invalid"]
  if not now > max(1 / 3, 0.75 * first):  # No warning while the rate is falling.
    return ""
  free = run.config.agent.commands == "free"
  return (
    f"{now:.0%} of actions are invalid, against {first:.0%} at the start. Read the "
    f"stored episodes, and try {'--agent.commands=constrained, ' * free}"
    "--agent.examples or --demos.steps."
  )


def _logprob_gap(run: _History) -> str:
  gap, dtype = run.now["logprob_gap"], run.config.model.dtype
  rounding = _ROUNDING[dtype]
  if not (gap > rounding and gap > min(3 * run.first["logprob_gap"], 5 * rounding)):
    return ""
  seen = f"is {gap:.3g}"
  if run.now is not run.first:
    seen = f"went {run.change('logprob_gap', run.first)}"
  fix = (
    "Check that a model of your own gives the same results with and without a KV cache."
    if dtype == "float32"
    else "Try --model.dtype=float32, or a lower --optim.learning_rate."
  )
  return f"logprob_gap {seen}: sampler and trainer disagree beyond rounding. {fix}"


def _waiting(run: _History) -> str:
  idle, rollout = run.now["idle_seconds"], run.config.rollout
  if not idle >= max(run.now["step_seconds"] / 3, _NOTICEABLE):
    return ""
  if rollout.schedule == "ordered":
    fix = "With --rollout.schedule=eager no episode waits for another's environment."
    fix += " That needs a new run." * bool(rollout.ahead)
  elif rollout.workers:
    fix = "Raise --rollout.workers, or --rollout.ahead in a new run."
  else:
    fix = (
      f"In a new run, --rollout.ahead={rollout.ahead + 2} lets more episodes go on "
      "while the slowest are awaited."
    )
  share = idle / run.now["step_seconds"]
  return f"{share:.0%} of the time is spent waiting for environments. {fix}"


# Each check, with the number of windows in a row for which it must return a message.
_CHECKS: dict[str, tuple[Callable[[_History], str], int]] = {
  "reward_hacking": (_reward_hacking, 3),
  "entropy_collapse": (_entropy_collapse, 3),
  "reward_collapse": (_reward_collapse, 3),
  "repeated_actions": (_repeated_actions, 3),
  "growing_length": (_growing_length, 3),
  "truncations": (_truncations, 1),
  "invalid_actions": (_invalid_actions, 3),
  "logprob_gap": (_logprob_gap, 1),
  "waiting": (_waiting, 1),
}
