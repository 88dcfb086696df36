"""Stops drawing a hosted environment's tasks once they are always solved."""

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.config.root import Config
from arl_jax.hosted.taskset import TaskSet
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.rollout.base import Tasks
from arl_jax.trajectory import Trajectory


class SolvedTasks(StepHook):
  """A group with no failure has no advantage, so its compute teaches nothing.

  The state has each training task's run of such groups (compare arXiv:2506.02177).
  """

  name = "solved_tasks"

  def __init__(self, config: Config, tasks: TaskSet):
    super().__init__(config)
    self._settings, self._starts = config.curriculum, np.array(tasks.starts(False))
    self._usable = np.zeros(len(tasks.train), bool)
    self._usable[[i for indices in tasks.usable for i in indices]] = True

  def init(self, blank: Trajectory) -> jax.Array:
    return jnp.zeros(len(self._usable), jnp.int8)

  def choose_tasks(self, context: HookContext, tasks: Tasks) -> Tasks:
    """Replaces a solved task by an unsolved one of the same source, if there is one."""
    seed, (for_revisit, for_task) = (
      jnp.asarray(tasks.seed),
      jax.random.split(context.key),
    )
    drawn, solved = seed[:, 0], context.state >= self._settings.solved_after
    before = jnp.cumulative_sum(~solved & self._usable, dtype=int, include_initial=True)
    source = jnp.searchsorted(self._starts, drawn, side="right")
    low, high = (before[self._starts][x] for x in (source - 1, source))
    rank = jax.random.randint(for_task, drawn.shape, low, high)
    other = jnp.searchsorted(before, rank, side="right") - 1
    revisits = jax.random.bernoulli(for_revisit, self._settings.revisit, drawn.shape)
    chosen = jnp.where(solved[drawn] & ~revisits & (low < high), other, drawn)
    return tasks._replace(seed=seed.at[:, 0].set(chosen.astype(seed.dtype)))

  def after_rollout(self, context: HookContext, trajectory: Trajectory) -> None:
    episodes, groups = trajectory.episodes, len(trajectory.prefixes.length)
    counted, won = (x.reshape(groups, -1) for x in (episodes.counted, episodes.success))
    task = episodes.task_seed[:: counted.shape[1], 0]
    failed = (counted & ~won).any(1)
    runs = context.state.astype(int).at[task].add(counted.any(1).astype(int))
    runs = runs.at[task].multiply((~failed).astype(int))
    context.state = jnp.minimum(runs, self._settings.solved_after)

  def after_update(self, context: HookContext) -> None:
    solved = context.state >= self._settings.solved_after
    context.metrics["solved_tasks"] = solved.sum() / self._usable.sum()
