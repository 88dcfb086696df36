"""Majority vote within a group, as a reward without labels (TTRL, arXiv:2504.16084)."""

import jax
import jax.numpy as jnp

from arl_jax.trajectory import Ending, Trajectory

_BLIND = ("invalid", "valid_action", "step_cost", "token_cost", "tool_cost")


def winner(trajectory: Trajectory) -> jax.Array:
  """`[groups]`: the place of the first episode that gave the commonest answer."""
  answers = _answers(trajectory)
  votes = jnp.sum(answers[:, None] == answers[..., None], -1) * (answers != 0)
  return jnp.argmax(votes, -1)


def rewarded(trajectory: Trajectory) -> Trajectory:
  """With 1 for giving that answer, and 0 for each reward that knows the true one."""
  answers, turns = _answers(trajectory), trajectory.turns
  chosen = jnp.take_along_axis(answers, winner(trajectory)[:, None], 1)
  agrees = ((answers == chosen) & (answers != 0)).reshape(-1, 1)
  last = jnp.arange(turns.valid.shape[1]) == trajectory.episodes.turns[:, None] - 1
  hidden = {x: jnp.zeros_like(y) for x, y in turns.rewards.items() if x not in _BLIND}
  return trajectory.with_rewards(**hidden, vote=jnp.float32(agrees & last))


def _answers(trajectory: Trajectory) -> jax.Array:
  episodes = trajectory.episodes
  assert episodes.answer is not None
  sound = episodes.ending != Ending.ENVIRONMENT_ERROR
  return (episodes.answer * sound).reshape(len(trajectory.prefixes.length), -1)
