"""A store that outlasts the episode: each group inherits its best episode's."""

from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.config.root import Config
from arl_jax.envs.base import EnvState
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.rollout.base import Tasks
from arl_jax.rollout.compiled import CompiledRollout, Reset
from arl_jax.trajectory import Trajectory, edited


class LastingRollout(CompiledRollout):
  """Starts from the store in `Tasks.given`, and records each episode's last store."""

  def _reset(self, tasks: Tasks, env_params: Any) -> Reset:
    task, state = super()._reset(tasks, env_params)
    world = jax.vmap(self.env.with_store)(state.world, tasks.given["store"])
    return task, state.replace(world=world)

  def _run_episodes(self, *arguments: Any) -> tuple[Trajectory, EnvState]:
    played, last = super()._run_episodes(*arguments)
    return edited(played, "episodes", store=jax.vmap(self.env.store)(last.world)), last


class LastingStore(StepHook):
  """Carries each group's store from one batch to the next."""

  name = "store"

  def __init__(self, config: Config, rollout: Any):
    super().__init__(config)
    self._like = jax.eval_shape(rollout.env.store, rollout.actor.env_state.world)

  def init(self, blank: Trajectory) -> jax.Array:
    shape = len(blank.prefixes.length), *self._like.shape
    return jnp.full(shape, -1, self._like.dtype)

  def choose_tasks(self, context: HookContext, tasks: Tasks) -> Tasks:
    return tasks._replace(given=tasks.given | {"store": context.state})

  def after_rollout(self, context: HookContext, trajectory: Trajectory) -> None:
    assert trajectory.episodes.store is not None
    returns = trajectory.returns.reshape(len(trajectory.prefixes.length), -1)
    best = jnp.arange(len(returns)) * returns.shape[1] + jnp.argmax(returns, 1)
    context.state = jnp.asarray(trajectory.episodes.store)[best]
