"""Environments that sleep. They are apart, so workers import no JAX."""

import asyncio
import os
import random
import time

from arl_jax.hosted import HostedEnv, Step
from arl_jax.hosted.base import Task
from arl_jax.suite.guess import HostedGuess

QUICK, SLOW, CHANCE = 0.05, 3.0, 1 / 32
"""A step of `slow_tools` sleeps for the first or, with that chance, the second."""


class SlowTools(HostedGuess):
  """Eight turns with random rewards. A step gives its sleep as its `tool_calls`."""

  def __init__(self) -> None:
    super().__init__(max_turns=8)

  def reset(self, task: Task, seed: int) -> str:
    self._rng = random.Random(seed)
    return super().reset(task, seed)

  def step(self, action: str) -> Step:
    time.sleep(seconds := SLOW if self._rng.random() < CHANCE else QUICK)
    return Step("Higher.", self._rng.random(), info={"tool_calls": seconds})


class SlowGuess(HostedGuess):
  """`guess` with those sleeps times `scale`. Only tasks with `slow` have long ones.

  A share of the steps, `faults`, hang or end their process.
  """

  def __init__(self, scale: float = 0.0, faults: float = 0.0):
    super().__init__()
    self._scale, self._faults = scale, faults

  def generate(self, test: bool) -> list[Task]:
    return [x | {"slow": i % 2} for i, x in enumerate(super().generate(test))]

  def reset(self, task: Task, seed: int) -> str:
    self._rng, self._chance = random.Random(seed), 2 * CHANCE * task["slow"]
    return super().reset(task, seed)

  def step(self, action: str) -> Step:
    if (luck := self._rng.random()) < self._faults / 2:
      os._exit(1)
    seconds = self._scale * (SLOW if self._rng.random() < self._chance else QUICK)
    time.sleep(3600 if luck < self._faults else seconds)
    return super().step(action)


class Async(HostedEnv):
  """Each step awaits 100 ms."""

  max_turns = 4

  async def reset(self, task: Task, seed: int) -> str:
    return task["prompt"]

  async def step(self, action: str) -> Step:
    await asyncio.sleep(0.1)
    return Step("Go on.", len(action) % 2)
