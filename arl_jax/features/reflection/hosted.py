"""Reflection in a hosted environment."""

from collections.abc import Iterable, Sequence

from arl_jax.config.features import ReflectionConfig
from arl_jax.hosted import scripted
from arl_jax.hosted.base import HostedEnv, Step, Task
from arl_jax.hosted.wrapper import Wrapper

FAILED, AGAIN, RETRY = "You failed. Reflect, and retry.", "Start again.", "retry"


class Attempts(Wrapper):
  """The compiled `Attempts`, for an environment in Python.

  Where commands are free, all of the reply to a failure is the reflection.
  """

  def __init__(self, env: HostedEnv, settings: ReflectionConfig):
    super().__init__(env)
    self._settings, self.closes_contexts = settings, True
    self.max_turns = settings.attempts * (env.max_turns + 1) - 1

  def reset(self, task: Task, seed: int) -> str:
    self._start = task, seed
    self._number, self._earned, self._reflecting = 0, 0.0, False
    return super().reset(task, seed)

  def step(self, action: str) -> Step:
    if self._reflecting:
      super().reset(*self._start)
      back, self._earned = -max(self._earned, 0), 0.0
      self._number, self._reflecting = self._number + 1, False
      return Step(AGAIN, back, info={"closes": True})
    step = super().step(action)
    won, reward = scripted.succeeded(step), self._settings.discount**self._number
    step = step._replace(
      reward=reward * step.reward, info={**step.info, "success": won}
    )
    self._earned += step.reward
    lost = (step.terminated or step.truncated) and not (won or step.info.get("unsafe"))
    if not lost or self._number + 1 == self._settings.attempts:
      return step
    self._reflecting, info = True, {**step.info, "asks": True, "from_tool": False}
    return Step(f"{step.text}\n{FAILED}".lstrip("\n"), step.reward, info=info)

  def legal(self) -> Sequence[str] | None:
    return [RETRY] if self._reflecting else super().legal()

  def expert(self) -> str:
    return RETRY if self._reflecting else super().expert()

  def texts(self) -> Iterable[str]:
    return [*super().texts(), FAILED, AGAIN, RETRY]
