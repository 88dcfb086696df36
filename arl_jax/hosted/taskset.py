"""A run's tasks, on the two sides of the split."""

import contextlib
import functools
import zlib
from collections.abc import Sequence

from arl_jax.config.data import TasksConfig
from arl_jax.data import order
from arl_jax.errors import UsageError
from arl_jax.hosted.base import HostedEnv, Task, as_text


class TaskSet:
  """Reads or generates an environment's tasks, when they are first needed."""

  def __init__(self, env: HostedEnv, config: TasksConfig):
    self._env, self._config = env, config

  @property
  def train(self) -> Sequence[Task]:
    """The tasks to train on."""
    return self._side(False)

  @property
  def test(self) -> Sequence[Task]:
    """The held-out tasks."""
    return self._side(True)

  @functools.cached_property
  def fingerprint(self) -> int:
    """A hash of the training tasks, in their order."""
    return zlib.crc32("".join(map(as_text, self.train)).encode())

  def hash(self, task: Task) -> int:
    """A uint32 that equal tasks share."""
    return order.digest(self._identity(task))

  def leaked(self, trained_on: TasksConfig | None = None) -> list[str]:
    """The test tasks that also occur in training, by their identities.

    Args:
      trained_on: The tasks that a run had, which count too if they are still there.
    """
    trained = set(map(self._identity, self._sides[0]))
    if trained_on and trained_on != self._config:
      with contextlib.suppress(UsageError):
        trained.update(map(self._identity, TaskSet(self._env, trained_on).train))
    return [x for x in map(self._identity, self._sides[1]) if x in trained]

  def describe(self) -> str:
    """The two sides, for people."""
    text = f"There are {len(self.train):,} tasks to train on"
    text += f", and {len(self._sides[1]):,} are held out."
    if leaked := self.leaked():
      text += (
        f"\nWarning: {len(leaked):,} of the held-out tasks also occur in training, "
        f"such as {leaked[0][:60]!r}. Remove them, or `eval` will score too high."
      )
    return text

  def _identity(self, task: Task) -> str:
    return " ".join(self._env.identity(task).split())

  def _side(self, test: bool) -> Sequence[Task]:
    if not (tasks := self._sides[test]):
      raise UsageError(
        f"No task is {'held out' if test else 'left to train on'}, of "
        f"{len(self._sides[not test]):,}. Give more, change --tasks.test_share, or "
        "name a file of test tasks in --tasks.test_path."
      )
    return tasks

  @functools.cached_property
  def _sides(self) -> tuple[Sequence[Task], Sequence[Task]]:
    env, config = self._env, self._config
    tasks = (
      env.load(config.path, config.columns) if config.path else env.generate(False)
    )
    if config.test_path:
      return tasks, env.load(config.test_path, config.columns)
    if not config.path:
      return tasks, env.generate(True)
    sides: tuple[list[Task], list[Task]] = [], []
    for task in tasks:
      if (test := env.held_out(task)) is None:
        test = self.hash(task) < config.test_share * 2**32
      sides[test].append(task)
    return sides
