"""Environments for `answers` and `agent`. They are apart, so workers import no JAX."""

import random
import zlib

from arl_jax.hosted import HostedEnv, Step
from arl_jax.hosted.base import Task
from benchmarks import workloads


def words(count: int, rng: random.Random) -> str:
  """Text of so many tokens."""
  return " ".join(rng.choices(workloads.WORDS, k=count))


def _reward(action: str) -> float:
  """A hash, so that no group ties and every token has a gradient."""
  return zlib.crc32(action.encode()) / 2**32


class Answers(HostedEnv):
  """Asks each of the first questions in a GSM8K file."""

  max_turns = 1

  def __init__(self, path: str, count: int):
    self._path, self._count = path, count

  def generate(self, test: bool) -> list[Task]:
    prompts = workloads.questions(self._path, 2 * self._count)
    return [{"prompt": x} for x in prompts[test * self._count :][: self._count]]

  def reset(self, task: Task, seed: int) -> str:
    return task["prompt"]

  def step(self, action: str) -> Step:
    return Step("", _reward(action), terminated=True)


class Agent(HostedEnv):
  """Says random words. The seed of an episode is its number in the workload."""

  max_turns = workloads.MOST_TURNS

  def __init__(self, task_words: int):
    self._task_words = task_words

  def texts(self) -> tuple[str, ...]:
    return (" ".join(workloads.WORDS * 2),)

  def generate(self, test: bool) -> list[Task]:
    rng = random.Random(test)
    return [{"prompt": words(self._task_words, rng)} for _ in range(1000)]

  def reset(self, task: Task, seed: int) -> str:
    self._left, self._rng = workloads.episode(seed).observations, random.Random(seed)
    return task["prompt"]

  def step(self, action: str) -> Step:
    if not self._left:
      return Step("", _reward(action), terminated=True)
    return Step(words(self._left.pop(0), self._rng))
