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
  """Hosted: the limit on live episodes on each host; 0 for no limit."""
  processes: int = setting(4, least=0)
  """Hosted: the number of worker processes that an async environment's episodes share
  on each host; 0 gives each live episode its own."""
  schedule: str = setting("ordered", choices=("ordered", "eager"))
  """Hosted: when environments' answers are read. 'ordered' ignores the clock, and
  repeats bit for bit. 'eager' reads each as it arrives, which suits slow tools."""
  cohorts: int = setting(2, least=1)
  """Hosted, under 'ordered': answers are read when one in this many live episodes is
  waiting for one. 1 waits for the whole batch's turn."""
  cache_tokens: int = setting(0, least=0)
  """Hosted: the size of the paged KV cache on each data shard, in tokens. 0 means what
  fits and the batch can use."""
  ahead: int = setting(0, least=0, most=64)
  """Hosted: asynchronous rollouts. Episodes go on across updates, and are trained on at
  most this many steps after they began."""
  on_error: str = setting("skip", choices=("skip", "fail"))
  """Hosted: what becomes of an episode whose grader or step raises. 'skip' leaves it
  out of the loss and the baseline. 'fail' trains on it as an invalid action."""
  step_timeout: float = setting(30.0, above=0)
  """Hosted: the timeout for one environment step, in seconds."""
  reset_timeout: float = setting(300.0, above=0)
  """Hosted: the timeout for one environment reset, in seconds."""

  @property
  def backlog(self) -> int:
    """Under `eager`, the groups that stay in play during an update.

    It is half of what `ahead` allows. With all of it, every group would be needed at
    its last step, and no step could take the ready groups first.
    """
    return -(-self.ahead * self.groups // 2) * (self.schedule == "eager")

  def context_within(self, readable: int) -> int:
    """`context`, or if that is 0 the model's maximum context length, `readable`."""
    if self.context > readable:
      raise UsageError(
        f"rollout.context is {self.context}, but the model reads at most {readable} "
        "tokens. Lower it."
      )
    return self.context or readable
