"""A hosted rollout's groups, and which of them a step takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from arl_jax.hosted.base import Task
from arl_jax.rollout.episode import Record


class Group(NamedTuple):
  """A task, for `group_size` episodes to play.

  Attributes:
    number: Its place among the groups that are in play, from the oldest.
    due: The last step that may train on it.
    task_seed: As in `Episodes`.
    source: The number of the task's source.
    keys: `[size, 2]`, each episode's key.
    sampling, seeds: What follows from those: sampling keys, and seeds for `reset`.
  """

  number: int
  due: int
  task_seed: tuple[int, int]
  source: int
  task: Task
  keys: np.ndarray
  sampling: np.ndarray
  seeds: Sequence[int]


class Played(NamedTuple):
  """A finished group: the tokens that its episodes begin with, and the episodes."""

  group: Group
  prefix: list[int]
  episodes: Sequence[Record]
  routes: np.ndarray | None = None  # Of the prefix.


def ready(
  due: Mapping[int, int], finished: Collection[int], step: int, count: int
) -> list[int] | None:
  """The oldest `count` finished groups, unless an older one could then miss its step.

  `due` has every group in play, by its number. Each later step takes `count` too.

  >>> ready({0: 4, 1: 6}, [1], step=4, count=1)
  >>> ready({0: 5, 1: 6}, [1], step=4, count=1)
  [1]
  """
  taken = sorted(finished)[:count]
  if len(taken) < count:
    return None
  left = sorted(due[x] for x in due.keys() - taken)
  in_time = all(step + 1 + i // count <= last for i, last in enumerate(left))
  return taken if in_time or taken == sorted(due)[:count] else None
