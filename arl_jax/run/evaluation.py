"""Measures a trained model on tasks or examples that it was not trained on."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tqdm

from arl_jax import sharding
from arl_jax.errors import UsageError
from arl_jax.learn import voting
from arl_jax.learn.fitting import Fitter
from arl_jax.policy.menu import MenuActions
from arl_jax.rollout.hosted import Setting
from arl_jax.run import assembly, intervals, machine, trained
from arl_jax.run.sources import FORMAT_VERSION
from arl_jax.run.trained import Trained
from arl_jax.run.trials import Trials
from arl_jax.trajectory import Ending, Trajectory

RESULT = "eval.json"

Result = dict[str, Any]


def evaluate(
  workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Result:
  """Plays `eval.episodes` test episodes, and writes the result to `eval.json`.

  Every episode draws its own task, so the episodes are independent trials. After an
  offline stage it scores the held-out examples instead, unless `eval.play` is set.

  Args:
    workdir: A run's folder.
    overrides: Changes to its `eval`, `env`, `reward`, `perturb`, `agent`, `rollout`,
      `tasks`, `data`, `mesh`, `search`, `memory`, `reflection`, `opponent` or `vision`.

  Returns:
    What was written: `success`, `success_ci`, `episodes` and more, or `loss` and
    `examples`. With many seeds the figures are means, the interval is over seeds, and
    `by_seed` has each one's own.
  """
  run = trained.open_run(workdir, overrides or {})
  run = run._replace(config=assembly.resolve(run.config))
  offline = run.config.algo.is_offline and not run.config.eval.play
  by_seed, about = _score(run) if offline else _play(run)
  result = by_seed[0]
  if len(by_seed) > 1:
    result = jax.tree.map(lambda *x: float(np.mean(x)), *by_seed) | {"by_seed": by_seed}
    if not offline:
      interval = intervals.of_mean([x["success"] for x in by_seed])
      result["success_ci"] = np.clip(interval, 0, 1).tolist()
  result = {"format_version": FORMAT_VERSION, **result, "step": run.step, **about}
  if machine.is_leader():
    run.folder.write(RESULT, (json.dumps(result, indent=2) + "\n").encode())
    run.folder.publish()
  return result


def describe(result: Result) -> str:
  """A result in one sentence."""
  seeds = f" for each of {len(result['by_seed'])} seeds" if "by_seed" in result else ""
  if "examples" in result:
    figures = [f"{x} {result[x]:.3f}" for x in ("loss", "accuracy") if x in result]
    count = f"{result['examples']} held-out examples{seeds}"
    return f"Step {result['step']}: {', '.join(figures)}, {count}."
  low, high = result["success_ci"]
  leaked = result.get("leaked_tasks")
  warning = f" {leaked} test tasks also occur in training." if leaked else ""
  how = f", by {result['choose']} of {result['samples']}" * (result["samples"] > 1)
  how += f", searching {result['simulations']} turns" * bool(result["simulations"])
  return (
    f"Step {result['step']} on {result['env']['name']} ({result['tasks']}): success "
    f"{result['success']:.3f}, 95% interval {low:.3f} to {high:.3f}, return "
    f"{result['return']:.3f}, {result['episodes']} episodes{seeds}{how}.{warning}"
  )


def _score(run: Trained) -> tuple[list[Result], Result]:
  """Each seed's figures on the held-out examples, and what they were measured on."""
  fitter, _ = assembly.assemble(run.config, run.saved)
  assert isinstance(fitter, Fitter)
  if not fitter.dataset.test:
    raise UsageError(
      "No example was held out. Name a file of some in --data.test_path."
    )
  measure = jax.jit(fitter.measure, out_shardings=sharding.named(fitter.policy.mesh))
  results = []
  for state in run.states(fitter.layout.abstract):
    if not run.config.data.test_path:
      fitter.check_resumed(state)  # Or some of these might have been trained on.
    parts = [jax.device_get(measure(state, x)) for x in fitter.dataset.test_batches()]
    sums, count = jax.tree.map(lambda *x: np.sum(x, dtype=float), *parts)
    results.append({name: float(total / count) for name, total in sums.items()})
  return results, {"examples": len(fitter.dataset.test)}


def _play(run: Trained) -> tuple[list[Result], Result]:
  """Each seed's figures on the same test tasks, and what they were measured on."""
  config, trials, results = run.config, Trials(run), []
  env, count = trials.parts.env, trials.count
  for weights in trials.weights:
    batches = tqdm.tqdm(
      (_by_task(x, trials.batch, config.eval.choose) for x in trials.batches(weights)),
      total=math.ceil(count / trials.batch),
      unit="batch",
      leave=False,
      disable=None,
    )
    played = jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *batches)
    won = played["ending"] == Ending.SUCCESS
    results.append(_figures(played, trials.members))
  has_split = isinstance(env, Setting) or env.test_share
  about = {
    "episodes": count,
    "env": {"name": config.env.name, "options": config.env.options},
    "perturb": dataclasses.asdict(config.perturb),
    "tasks": "held out" if has_split else "fresh seeds",
    "commands": config.agent.commands,
    "temperature": config.agent.temperature,
    "seed": config.eval.seed,
    "samples": config.eval.samples,
    "choose": config.eval.choose,
    "simulations": config.search.simulations,
  }
  if isinstance(env, Setting):
    about["leaked_tasks"] = len(env.tasks.leaked(run.folder.config({}).tasks))
    if not isinstance(trials.parts.origin.policy.actions, MenuActions):
      about["commands"] = "free"
    about["won"] = "".join(map(str, won.astype(int)))
  return results, about


def _by_task(played: Trajectory, tasks: int, choose: str) -> dict[str, np.ndarray]:
  """The result of each task's chosen episode, and what all of its episodes cost.

  Of a task's seats, which do not win or lose independently, one counts, each in turn.
  """
  episodes, turns, groups = played.episodes, played.turns, len(played.prefixes.length)
  group = np.arange(tasks) * (groups // tasks) + np.arange(tasks) % (groups // tasks)
  rewards = {f"reward/{name}": x.sum(-1) for name, x in turns.rewards.items()}
  returns = np.sum(list(rewards.values()), 0)
  best = returns.reshape(groups, -1).argmax(1)
  chosen = np.asarray(voting.winner(played)) if choose == "vote" else best
  results = {"ending": episodes.ending, "return": returns, "member": episodes.member}
  costs = {
    "turns": episodes.turns,
    "sampled_tokens": played.rows.tokens.sampled,
    **{f"cost/{name}": x for name, x in turns.costs.items()},
  }
  return {
    name: np.reshape(x, (groups, -1))[group, chosen[group]]
    for name, x in (results | rewards).items()
  } | {name: np.reshape(x, (groups, -1))[group].sum(1) for name, x in costs.items()}


def _figures(played: dict[str, np.ndarray], members: Sequence[str]) -> Result:
  endings, member = played.pop("ending"), played.pop("member")
  won = endings == Ending.SUCCESS
  counts = {x.name.lower(): int(np.sum(endings == x)) for x in Ending if x}
  return {
    "success": counts["success"] / len(endings),
    "success_ci": list(intervals.wilson(counts["success"], len(endings))),
    **{name: float(values.mean()) for name, values in played.items()},
    **{
      f"{name}/success": float(won[member == i].mean())
      for i, name in enumerate(members)
      if i in member
    },
    "endings": counts,
  }
