"""Keeps the groups that were started and not yet trained on, for a resume to play."""

import jax
import jax.numpy as jnp

from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.trajectory import Trajectory


class Backlog(StepHook):
  """For `rollout.ahead` under `eager`, where a step takes the groups that are ready.

  Groups are numbered through the whole run. Each step starts as many as it takes, so
  the state is a fixed count of numbers.
  """

  name = "backlog"

  def init(self, blank: Trajectory) -> jax.Array:
    return jnp.arange(self.config.rollout.backlog)

  def after_rollout(self, context: HookContext, trajectory: Trajectory) -> None:
    assert trajectory.episodes.given
    groups, count = self.config.rollout.groups, len(context.state)
    started = context.step * groups + count + jnp.arange(groups)
    numbers = jnp.concatenate([context.state, started])
    taken = jnp.isin(numbers, trajectory.episodes.given["number"])
    context.state = numbers[jnp.argsort(taken)[:count]]
