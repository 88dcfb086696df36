"""A run's tasks, split into training and test (held-out) tasks."""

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
    return self._split(False)

  @property
  def test(self) -> Sequence[Task]:
    return self._split(True)

  @functools.cached_property
  def fingerprint(self) -> int:
    """A hash of the training tasks, in their order."""
    return zlib.crc32("".join(map(as_text, self.train)).encode())

  def hash(self, task: Task) -> int:
    """A uint32 that equal tasks share."""
    return order.digest(self._identity(task))

  def leaked(self, trained_on: TasksConfig | None = None) -> list[str]:
    """The identities of the test tasks that are also training tasks.

    The training tasks of `trained_on`, a stored run's, count too if they still load.
    """
    trained = set(map(self._identity, self._splits[0]))
    if trained_on and trained_on != self._config:
      with contextlib.suppress(UsageError):
        trained.update(map(self._identity, TaskSet(self._env, trained_on).train))
    return [x for x in map(self._identity, self._splits[1]) if x in trained]

  def describe(self) -> str:
    """The sizes of the two splits, with a warning if they overlap."""
    text = f"There are {len(self.train):,} tasks to train on"
    text += f", and {len(self._splits[1]):,} are held out."
    if leaked := self.leaked():
      text += (
        f"\nWarning: {len(leaked):,} of the held-out tasks also occur in training, "
        f"such as {leaked[0][:60]!r}. Remove them, or `eval` will score too high."
      )
    return text

  def _identity(self, task: Task) -> str:
    return " ".join(self._env.identity(task).split())

  def _split(self, test: bool) -> Sequence[Task]:
    if not (tasks := self._splits[test]):
      raise UsageError(
        f"No task is {'held out' if test else 'left to train on'}, of "
        f"{len(self._splits[not test]):,}. Give more, change --tasks.test_share, or "
        "name a file of test tasks in --tasks.test_path."
      )
    return tasks

  @functools.cached_property
  def _splits(self) -> tuple[Sequence[Task], Sequence[Task]]:
    env, config = self._env, self._config
    tasks = (
      env.load(config.path, config.columns) if config.path else env.generate(False)
    )
    if config.test_path:
      return tasks, env.load(config.test_path, config.columns)
    if not config.path:
      return tasks, env.generate(True)
    splits: tuple[list[Task], list[Task]] = [], []
    for task in tasks:
      if (test := env.held_out(task)) is None:
        test = self.hash(task) < config.test_share * 2**32
      splits[test].append(task)
    return splits
