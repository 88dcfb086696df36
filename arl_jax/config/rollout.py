"""The `rollout` flags."""

import dataclasses

from arl_jax.config.base import Settings, setting
from arl_jax.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutConfig(Settings):
  """The batch that each step plays."""

  prefix = "rollout."

  groups: int = setting(8, "Tasks in a step.", least=1)
  group_size: int = setting(8, "Episodes of each task.", least=1)
  context: int = setting(
    0,
    "The most tokens in a context. With 0 there is room for the longest possible "
    "episode; or if it is hosted, for all that the model can read.",
    least=0,
  )
  contexts: int = setting(
    8, "Hosted: the most contexts in an episode, before it is cut short.", least=1
  )
  kept_turns: int = setting(
    4, "Hosted: the most turns that a fresh context repeats after the task.", least=1
  )
  observation_tokens: int = setting(
    1024, "Hosted: a longer reply of the environment loses its middle.", least=8
  )
  choices: int = setting(
    64, "Hosted: the most ways that legal commands can go on at one token.", least=2
  )
  workers: int = setting(
    0, "Hosted: the most episodes of a batch at once on a host; 0 for all.", least=0
  )
  cohorts: int = setting(
    2,
    "Hosted: parts that take turns, so that one steps while another samples.",
    least=1,
  )
  ahead: int = setting(
    0, "Hosted: batches played beside this step's, by older weights.", least=0, most=64
  )
  step_timeout: float = setting(30.0, "Hosted: seconds for a step.", above=0)
  reset_timeout: float = setting(300.0, "Hosted: seconds for a reset.", above=0)

  def context_within(self, readable: int) -> int:
    """`context`, or with 0 all that a model can read."""
    if self.context > readable:
      raise UsageError(
        f"rollout.context is {self.context}, but the model reads at most {readable} "
        "tokens. Lower it."
      )
    return self.context or readable
