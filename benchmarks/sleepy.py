"""The environment of `benchmarks.hosted`. It is apart, so workers import no JAX."""

import os
import random
import time

from arl_jax.hosted import Step
from arl_jax.hosted.base import Task
from arl_jax.suite.guess import HostedGuess


class Sleepy(HostedGuess):
  """`guess`, where a step takes some seconds, and a share of them hang or crash."""

  def __init__(self, seconds: float = 0.0, faults: float = 0.0):
    super().__init__()
    self._seconds, self._faults = seconds, faults

  def reset(self, task: Task, seed: int) -> str:
    self._rng = random.Random(seed)
    return super().reset(task, seed)

  def step(self, action: str) -> Step:
    if (luck := self._rng.random()) < self._faults / 2:
      os._exit(1)
    time.sleep(3600 if luck < self._faults else self._seconds)
    return super().step(action)
