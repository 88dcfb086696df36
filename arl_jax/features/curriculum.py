"""A curriculum: a difficulty that follows success, and a pool of tasks to revisit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.config.root import Config
from arl_jax.errors import UsageError
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.rollout.base import Tasks
from arl_jax.trajectory import Trajectory

Carried = dict[str, jax.Array]
"""Each mixture member's `level`, and the pool's `seed`, `difficulty` and `score`."""

_AGEING = 0.99  # An old score says less about today's policy.


class Curriculum(StepHook):
  """Chooses each step's tasks, and learns from how they went.

  The pool ranks a task by p(1 - p), where p is its group's success (arXiv:2408.15099).
  """

  name, stream = "curriculum", 2**31

  def __init__(self, config: Config, hardest: Any):
    """`hardest` is the environment's difficulty, or that of each of its members."""
    super().__init__(config)
    settings, batch = config.curriculum, config.rollout
    self._settings, self._hardest = settings, np.ravel(hardest)
    self._again = int(settings.pool_share * batch.groups)
    if settings.adaptive and self._hardest.max() == 1:
      raise UsageError(
        "This environment has one level of difficulty, so there is nothing to adapt. "
        "Choose one with more, or leave --curriculum.adaptive out."
      )
    if settings.pool and (batch.group_size < 2 or not 0 < self._again <= settings.pool):
      raise UsageError(
        "curriculum.pool needs a rollout.group_size of 2 or more, and pool_share x "
        f"rollout.groups (now {self._again}) from 1 to its own size. Change one."
      )

  def init(self, blank: Trajectory) -> Carried:
    carried, size = {}, self._settings.pool
    if self._settings.adaptive:
      carried["level"] = jnp.ones(len(self._hardest))
    if size:
      carried["seed"] = jnp.zeros((size, 2), jnp.uint32)
      carried["difficulty"] = jnp.ones(size, jnp.int32)
      carried["score"] = jnp.zeros(size)
    return carried

  def choose_tasks(self, context: HookContext, tasks: Tasks) -> Tasks:
    """The new tasks at the present level, with the first few replaced from the pool."""
    carried, keys = context.state, jax.random.split(context.key)
    seed = jnp.asarray(tasks.seed)
    levels = jnp.asarray(tasks.difficulty).reshape(len(seed), -1)
    if "level" in carried:  # A level of 2.3 is 3 for 30% of the groups, and else 2.
      levels = carried["level"] + jax.random.uniform(keys[0], levels.shape)
      levels = jnp.minimum(levels.astype(jnp.int32), self._hardest)
    if "score" in carried:
      score, count = carried["score"], self._again
      luck = jax.random.gumbel(keys[1], score.shape)
      _, drawn = jax.lax.top_k(jnp.log(score) + luck, count)
      worth = score[drawn, None] > 0
      old = jnp.minimum(carried["difficulty"][drawn, None], self._hardest)
      seed = seed.at[:count].set(jnp.where(worth, carried["seed"][drawn], seed[:count]))
      levels = levels.at[:count].set(jnp.where(worth, old, levels[:count]))
    return Tasks(seed, levels.reshape(tasks.difficulty.shape), tasks.given)

  def after_rollout(self, context: HookContext, trajectory: Trajectory) -> None:
    settings, carried = self._settings, context.state
    groups = len(trajectory.prefixes.length)
    won, counted = trajectory.episodes.success, trajectory.episodes.counted
    won, counted = (x.reshape(groups, -1).sum(1) for x in (won & counted, counted))
    success = won / counted.clip(1)
    first = jax.tree.map(lambda x: x[:: len(x) // groups], trajectory.episodes)
    fresh = jnp.ones(groups, bool)
    if "score" in carried:
      same = (carried["seed"][:, None] == first.task_seed).all(-1)
      fresh = ~same.any(0)
      scores = [_AGEING * carried["score"] * ~same.any(1), success * (1 - success)]
      carried["score"], kept = jax.lax.top_k(jnp.concatenate(scores), settings.pool)
      for name, new in {
        "seed": first.task_seed,
        "difficulty": first.difficulty,
      }.items():
        carried[name] = jnp.concatenate([carried[name], new])[kept]
        # A place that holds nothing must not match a task that is played.
        carried[name] = (carried[name].T * (carried["score"] > 0)).T
    if "level" in carried:
      # Tasks from the pool were picked for middling success, so they do not count.
      counts = fresh & (first.member == jnp.arange(len(self._hardest))[:, None])
      off = (counts * (success - settings.target)).sum(1) / counts.sum(1).clip(1)
      moved = carried["level"] + settings.rate * off
      carried["level"] = jnp.clip(moved, 1, self._hardest)
