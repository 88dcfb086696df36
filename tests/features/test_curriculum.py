"""Curricula, against hand-worked steps."""

import dataclasses

import batches
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax import Config
from arl_jax.config.features import CurriculumConfig
from arl_jax.config.rollout import RolloutConfig
from arl_jax.features.curriculum import Curriculum
from arl_jax.rollout.base import Tasks
from arl_jax.trajectory import Ending

KEY = jax.random.key(0)
BATCH = RolloutConfig(groups=4, group_size=4)


def played(wins, seeds=(1, 2, 3, 4), members=(0, 0, 0, 0)):
  """Four groups of four, of which so many succeed. A task's difficulty is its seed."""
  endings = np.where(np.arange(4) < np.c_[wins], Ending.SUCCESS, Ending.FAILURE).ravel()
  ones, groups = np.ones((16, 1)), np.arange(16) // 4
  trajectory = batches.batch(ones, 0, ones, groups, endings=endings)
  seeds = jnp.array(seeds)[groups]
  episodes = dataclasses.replace(
    trajectory.episodes,
    task_seed=jnp.c_[seeds, seeds].astype(jnp.uint32),
    difficulty=seeds,
    member=jnp.array(members)[groups],
  )
  return dataclasses.replace(trajectory, episodes=episodes)


def after(curriculum, state, trajectory):
  context = batches.context(dict(state))
  curriculum.after_rollout(context, trajectory)
  return context.state


def test_each_members_level_follows_its_own_success_within_its_range():
  curriculum = Curriculum(
    Config(curriculum=CurriculumConfig(adaptive=True, rate=2), rollout=BATCH), [3, 9]
  )
  carried, levels = curriculum.init(None), []
  for wins in [[4, 4, 0, 0], [4, 2, 4, 4], [4, 4, 1, 1]]:
    carried = after(curriculum, carried, played(wins, members=[0, 0, 1, 1]))
    levels.append(carried["level"].tolist())
  assert levels == [[2, 1], [2.5, 2], [3, 1.5]]


def test_a_level_between_two_is_a_blend_of_them():
  curriculum = Curriculum(
    Config(curriculum=CurriculumConfig(adaptive=True), rollout=BATCH), 5
  )
  fresh = Tasks(jnp.zeros((2000, 2), jnp.uint32), jnp.full(2000, 5), {})
  drawn = curriculum.choose_tasks(
    batches.context({"level": jnp.array([2.3])}, KEY), fresh
  ).difficulty
  assert set(drawn.tolist()) == {2, 3}
  assert drawn.mean() == pytest.approx(2.3, abs=0.03)


def test_the_pool_replays_tasks_that_were_sometimes_solved_until_they_always_are():
  curriculum = Curriculum(Config(curriculum=CurriculumConfig(pool=3), rollout=BATCH), 9)
  fresh = Tasks(jnp.full((4, 2), 7, jnp.uint32), jnp.full(4, 9), {})

  def chosen(carried):
    tasks = curriculum.choose_tasks(batches.context(carried, KEY), fresh)
    return sorted(
      zip(tasks.seed[:, 0].tolist(), tasks.difficulty.tolist(), strict=True)
    )

  assert chosen(curriculum.init(None)) == [(7, 9)] * 4
  carried = after(curriculum, curriculum.init(None), played([0, 1, 2, 4]))
  assert carried["score"].tolist() == [1 / 4, 3 / 16, 0]
  assert chosen(carried) == [(2, 2), (3, 3), (7, 9), (7, 9)]
  carried = after(curriculum, carried, played([4, 2, 0, 0], seeds=[3, 2, 5, 6]))
  assert chosen(carried) == [(2, 2), (7, 9), (7, 9), (7, 9)]
