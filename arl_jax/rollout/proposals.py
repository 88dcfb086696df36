"""A batch whose tasks the model has just set (arXiv:2505.03335, arXiv:2508.05004)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.envs.base import EnvState
from arl_jax.rollout.config import Tasks
from arl_jax.trajectory import Ending, Trajectory

REWARDS = "learnable", "repeated"

Play = Callable[[Tasks, Any, jax.Array], tuple[Trajectory, EnvState]]
"""`play(tasks, starts, keys)`: a group from each start, and the last states."""


def play(
  env: Any,
  groups_from: Play,
  tasks: Tasks,
  states: EnvState,
  keys: tuple[jax.Array, jax.Array],
  novelty: float,
) -> Trajectory:
  """A group of solvers for each of `tasks`, and then the proposers' own groups.

  A proposer earns 4p(1 - p), where p is its solvers' success, so most when half
  succeed. The solvers of an unsound proposal get the next sound one.

  Args:
    env: A `Proposing` environment.
    groups_from: Plays.
    tasks: Only their number matters.
    states: From `reset_env`, for their shapes. No agent is shown these tasks.
    keys: For the proposers, and for the solvers.
    novelty: Taken from a proposal for being one of several alike.
  """
  count = len(tasks.seed)
  size = len(keys[1]) // count
  few, some = jax.tree.map(lambda x: x[: count // size], (tasks, states))
  proposed, last = groups_from(few, jax.vmap(env.asking)(some), keys[0][:count])

  sound, place = proposed.episodes.success, jnp.arange(count)
  order = (place[:, None] + place) % count
  source = order[place, jnp.argmax(sound[order], 1)]
  statements, starts = posed(
    env, jax.tree.map(lambda x: x[source], last), sound[source]
  )
  solved, _ = groups_from(tasks, (statements, starts), keys[1])

  success = solved.episodes.success.reshape(count, size).mean(1)
  alike = jnp.sum(sound * (starts.task[:, None] == starts.task), 1).clip(1)
  earned = 4 * success * (1 - success), -novelty * (1 - 1 / alike)
  nothing = jnp.zeros(proposed.turns.valid.shape)
  paid = {
    x: nothing.at[:, 0].set(sound * y) for x, y in zip(REWARDS, earned, strict=True)
  }
  episodes = dataclasses.replace(proposed.episodes, task=sound * starts.task)
  proposed = dataclasses.replace(proposed.with_rewards(**paid), episodes=episodes)
  actions = _actions(proposed)
  solved = _with_proposal(unpaid(solved), jnp.repeat(actions[source], size, 0))
  proposed = _with_proposal(proposed, jnp.full_like(actions, -1))
  return jax.tree.map(lambda *x: jnp.concatenate(x), solved, proposed)


def posed(env: Any, last: EnvState, sound: jax.Array) -> tuple[jax.Array, EnvState]:
  """The starts that proposers' last states give. An unsound one is over at once."""
  statements, starts = jax.vmap(env.posed)(last)
  ending = jnp.where(sound, starts.ending, Ending.FAILURE)
  return statements, starts.replace(ending=ending)


def unpaid(solved: Trajectory) -> Trajectory:
  """Solvers' episodes, with 0 for each of a proposer's rewards."""
  nothing = jnp.zeros(solved.turns.valid.shape)
  return solved.with_rewards(**dict.fromkeys(REWARDS, nothing))


def _actions(proposed: Trajectory) -> jax.Array:
  """`[N, T]`, the tokens of each proposer's one action, padded with -1."""
  rows, count = proposed.rows.tokens, len(proposed.episodes.turns)
  ids, said = (x[:: len(x) // count] for x in (rows.ids, rows.said))
  return jnp.take_along_axis(jnp.where(said, ids, -1), jnp.argsort(~said), 1)


def _with_proposal(played: Trajectory, actions: jax.Array) -> Trajectory:
  episodes = dataclasses.replace(played.episodes, given={"proposal": actions})
  return dataclasses.replace(played, episodes=episodes)
