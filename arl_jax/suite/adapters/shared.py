"""Helpers that the adapters share."""

from collections.abc import Mapping, Sequence

from arl_jax.errors import InfrastructureError, UsageError, check_at_least
from arl_jax.hosted.base import HostedEnv, Task

MAX_COMMAND = 300
"""The characters in the longest command that a text world is asked to parse."""

_FIRST_TEST_SEED = 10**9
_MAX_TASKS = 10**6


def seeds(train_tasks: int, test_tasks: int) -> dict[bool, range]:
  """The seeds of the test tasks, under `True`, and of the training tasks."""
  check_at_least(1, train_tasks=train_tasks, test_tasks=test_tasks)
  if max(train_tasks, test_tasks) > _MAX_TASKS:
    raise UsageError(f"train_tasks and test_tasks must be at most {_MAX_TASKS:,}.")
  return {
    False: range(train_tasks),
    True: range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + test_tasks),
  }


class Seeded(HostedEnv):
  """A third-party environment whose tasks are seeds, unless a file lists tasks."""

  def __init__(self, train_tasks: int, test_tasks: int, max_chars: int, max_turns: int):
    check_at_least(1, max_turns=max_turns)
    check_at_least(50, max_chars=max_chars)
    self._seeds = seeds(train_tasks, test_tasks)
    self._max_chars, self.max_turns = max_chars, max_turns
    self._legal: list[str] = []

  def legal(self) -> Sequence[str] | None:
    return self._legal or None

  def generate(self, test: bool) -> Sequence[Task]:
    return self._smoke_tested([{"seed": seed} for seed in self._seeds[test]])

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    return self._smoke_tested(super().load(path, columns))

  def _smoke_tested(self, tasks: Sequence[Task]) -> Sequence[Task]:
    """Resets the first task, so that a wrong option stops a run before it trains."""
    try:
      self.reset(tasks[0], 0)
    except InfrastructureError as error:
      raise UsageError(f"{error} Check that, the options and the tasks.") from None
    finally:
      self.close()
    return tasks


def command(action: str) -> str:
  """The first line of a reply, in lower case and without a full stop.

  >>> command(" Go to  desk 1.\\nThen I will look.")
  'go to desk 1'
  """
  line = action.strip().partition("\n")[0][:MAX_COMMAND]
  return " ".join(line.lower().split()).removesuffix(".")
