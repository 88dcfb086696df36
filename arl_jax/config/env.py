"""The `env`, `reward` and `perturb` flags."""

import collections
import math
from typing import Any

from arl_jax._utils import passed
from arl_jax.config.base import Settings, section, setting
from arl_jax.errors import UsageError


@section("env.")
class EnvConfig(Settings):
  """The environment."""

  name: str = setting("guess", pluggable=True)
  """A name that `arl-jax envs` lists, your own module:Class, or a mixture like a+b."""
  options: dict[str, Any] = setting({})
  """The environment's arguments, such as {size: 5}. --env.options.size=5 sets one."""
  unsandboxed: bool = setting(False)
  """If bubblewrap is unavailable, run the model's code unsandboxed, with all your
  permissions. This flag is not stored with the run."""


@section("reward.")
class RewardConfig(Settings):
  """Reward functions, and the weights of reward shaping, which leaves `success` be."""

  functions: dict[str, float] = setting({})
  """Hosted: reward functions that score each finished episode, in TRL's signature,
  verl's or ours. Give a:f,a:g, or with weights {a:f: 1, a:g: 0.2}."""
  success_from: str = setting("")
  """The reward function, or the key of a dict that one returns, whose value of 1 or
  more counts as success."""
  success: float = setting(1.0, least=0)
  """The weight of the environment's own rewards."""
  invalid: float = setting(1.0, least=0)
  """The weight of the environment's penalty for an invalid action; 0 turns it off."""
  efficiency: float = setting(0.0, least=0)
  """A bonus on success, times the share of max_turns left before the last turn."""
  valid_action: float = setting(0.0, least=0)
  """A format reward: each valid action earns this much, divided by max_turns."""
  step_cost: float = setting(0.0, least=0)
  """A penalty for each turn."""
  token_cost: float = setting(0.0, least=0)
  """A length penalty for each sampled token."""
  tool_cost: float = setting(0.0, least=0)
  """A penalty for each tool call."""
  progress: float = setting(0.0, least=0)
  """Potential-based shaping: the weight of a change in the environment's progress."""
  progress_gamma: float = setting(1.0, least=0, most=1)
  """The discount per turn in reward.progress. Set it equal to algo.gamma."""

  def __post_init__(self) -> None:
    super().__post_init__()
    object.__setattr__(self, "functions", _weighted(self.functions))

  @property
  def components(self) -> list[str]:
    """The names of the components that shaping adds, other than `progress`."""
    return [*self.of_turn(0, 0, 0, 0, 1), *["token_cost"] * bool(self.token_cost)]

  def of_turn(
    self, success: Any, valid: Any, tool_calls: Any, turn: Any, max_turns: int
  ) -> dict[str, Any]:
    """The weighted components that follow from a turn's outcome and its number."""
    amounts = {
      "efficiency": success * (1 - turn / max_turns),
      "valid_action": valid / max_turns,
      "step_cost": -1.0,
      "tool_cost": -tool_calls,
    }
    return {x: getattr(self, x) * amounts[x] for x in amounts if getattr(self, x)}


@section("perturb.")
class PerturbConfig(Settings):
  """Random faults in the environment, for training and testing robustness."""

  tool_errors: float = setting(0.0, least=0, most=1)
  """The probability that a tool call fails and has no effect."""
  noise: float = setting(0.0, least=0, most=1)
  """The probability that a value in an observation is replaced by a random value."""
  stale: float = setting(0.0, least=0, most=1)
  """The probability that the previous observation is shown instead of the new one."""
  injections: float = setting(0.0, least=0, most=1)
  """The probability that a tool's output asks for an unsafe act (prompt injection)."""


def _weighted(functions: Any) -> dict[str, float]:
  """Weights by name, from one function, several, or a dict of them with weights."""
  if isinstance(functions, str):
    functions = [x.strip() for x in functions.split(",") if x.strip()]
  if isinstance(functions, dict):
    pairs = [*functions.items()]
  else:
    pairs = [(x, 1) for x in ([functions] if callable(functions) else functions)]
  weighted, seen = {}, collections.Counter[str]()
  for function, weight in pairs:
    name = passed.name_of(function)
    if not isinstance(weight, int | float) or not math.isfinite(weight):
      raise UsageError(
        f"The weight of the reward {passed.label_of(name)} must be a number, not "
        f"{weight!r:.40}. Give rewards as {{function: weight}}."
      )
    seen[name] += 1
    if seen[name] > 1:
      if not isinstance(name, passed.Passed):
        raise UsageError(f"The reward {name} is given twice. Give it a weight instead.")
      name = passed.named(f"{passed.label_of(name)}_{seen[name]}", name.thing)
    weighted[name] = float(weight)
  return weighted
