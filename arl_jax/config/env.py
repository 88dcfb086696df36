"""The `env`, `reward` and `perturb` flags."""

import dataclasses
from typing import Any

from arl_jax.config.base import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvConfig(Settings):
  """The environment."""

  prefix = "env."

  name: str = setting(
    "guess", "One that `arl-jax envs` lists, module:Class, or a mixture: a+b."
  )
  options: dict[str, Any] = setting(
    {}, "The environment's arguments: {size: 5}. One alone is --env.options.size=5."
  )
  unsandboxed: bool = setting(
    False, "Without bubblewrap, run the model's code with all your rights. Not stored."
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardConfig(Settings):
  """Reward shaping: the weight of each component. `success` is logged without it."""

  prefix = "reward."

  success: float = setting(1.0, "Of the environment's own rewards.", least=0)
  efficiency: float = setting(
    0.0, "Paid on success, times the share of turns that were not used before.", least=0
  )
  valid_action: float = setting(
    0.0, "Spread over the most turns, and paid for each valid one.", least=0
  )
  step_cost: float = setting(0.0, "Taken for each turn.", least=0)
  token_cost: float = setting(0.0, "Taken for each sampled token.", least=0)
  tool_cost: float = setting(0.0, "Taken for each tool call.", least=0)
  progress: float = setting(
    0.0, "Of the change in the environment's measure of progress.", least=0
  )
  progress_gamma: float = setting(
    1.0, "Its discount for a turn; set it to the estimator's.", least=0, most=1
  )

  @property
  def components(self) -> list[str]:
    """The names of those that are added, progress aside."""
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


def _chance(help: str) -> Any:
  return setting(0.0, help, least=0, most=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerturbConfig(Settings):
  """Faults to put in the agent's way: the chance of each."""

  prefix = "perturb."

  tool_errors: float = _chance("A tool call fails, and does nothing.")
  noise: float = _chance("A value in a reply is drawn afresh.")
  stale: float = _chance("The last reply is shown again, in place of the new one.")
  injections: float = _chance("A tool's output tells the agent to do an unsafe thing.")
