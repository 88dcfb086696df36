"""The `rollout` flags."""

from arl_jax.config.base import Settings, section, setting
from arl_jax.errors import UsageError


@section("rollout.")
class RolloutConfig(Settings):
  """Batch size and rollout limits. 'Hosted' flags are for environments in Python."""

  groups: int = setting(8, least=1)
  """The batch size in prompts (tasks) per step, over all devices."""
  group_size: int = setting(8, least=1)
  """The number of generations (episodes) per prompt: GRPO's group size."""
  context: int = setting(0, least=0)
  """The maximum sequence length in tokens, prompt included. 0 means the longest
  possible episode, or in a hosted environment the model's maximum context length."""
  contexts: int = setting(8, least=1)
  """Hosted: the maximum number of contexts before an episode is truncated."""
  kept_turns: int = setting(4, least=1)
  """Hosted: the maximum number of turns that a fresh context repeats after the task."""
  observation_tokens: int = setting(1024, least=8)
  """Hosted: the maximum observation length. Longer text is truncated in the middle."""
  choices: int = setting(64, least=2)
  """Hosted: the maximum number of allowed next tokens in constrained decoding."""
  workers: int = setting(0, least=0)
  """Hosted: the limit on a batch's parallel episodes on each host; 0 for no limit."""
  cohorts: int = setting(2, least=1)
  """Hosted: environments' answers are read when one in this many live episodes is
  waiting for one. 1 waits for the whole batch's turn, which suits very slow tools."""
  cache_tokens: int = setting(0, least=0)
  """Hosted: the size of the paged KV cache on each data shard, in tokens. 0 means what
  fits and the batch can use."""
  ahead: int = setting(0, least=0, most=64)
  """Hosted: asynchronous rollouts. The number of later batches that are sampled early,
  with stale weights."""
  step_timeout: float = setting(30.0, above=0)
  """Hosted: the timeout for one environment step, in seconds."""
  reset_timeout: float = setting(300.0, above=0)
  """Hosted: the timeout for one environment reset, in seconds."""

  def context_within(self, readable: int) -> int:
    """`context`, or if that is 0 the model's maximum context length, `readable`."""
    if self.context > readable:
      raise UsageError(
        f"rollout.context is {self.context}, but the model reads at most {readable} "
        "tokens. Lower it."
      )
    return self.context or readable
