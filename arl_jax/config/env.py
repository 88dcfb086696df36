"""The `env`, `reward` and `perturb` flags."""

from typing import Any

from arl_jax.config.base import Settings, section, setting


@section("env.")
class EnvConfig(Settings):
  """The environment."""

  name: str = setting("guess")
  """A name that `arl-jax envs` lists, your own module:Class, or a mixture like a+b."""
  options: dict[str, Any] = setting({})
  """The environment's arguments, such as {size: 5}. --env.options.size=5 sets one."""
  unsandboxed: bool = setting(False)
  """If bubblewrap is unavailable, run the model's code unsandboxed, with all your
  permissions. This flag is not stored with the run."""


@section("reward.")
class RewardConfig(Settings):
  """Reward shaping: each component's weight. The metric `success` is not affected."""

  success: float = setting(1.0, least=0)
  """The weight of the environment's own rewards."""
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
