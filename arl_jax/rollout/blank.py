"""A batch in which nothing has been played."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp

from arl_jax.sampling.decoding import padding
from arl_jax.sampling.policy import Policy
from arl_jax.trajectory import Episodes, Prefixes, Rows, Trajectory, Turns


class Shape(NamedTuple):
  """The slots in a prefix and in a row, and the rows of an episode."""

  prefix: int
  row: int
  contexts: int = 1

  @classmethod
  def of(cls, trajectory: Trajectory) -> "Shape":
    """The shape of a batch."""
    rows, size = trajectory.rows.tokens.ids.shape
    episodes = len(trajectory.episodes.turns)
    return cls(trajectory.prefixes.ids.shape[1], size, rows // episodes)


def blank(
  policy: Policy,
  groups: int,
  group_size: int,
  shape: Shape,
  turns: int,
  rewards: Iterable[str],
  costs: Iterable[str],
) -> Trajectory:
  """A batch of zeros, with so many turns, and with these rewards and costs."""
  count = groups * group_size
  ints, by_turn = jnp.zeros(count, jnp.int32), jnp.zeros((count, turns))
  task, seed = jnp.zeros(count, jnp.uint32), jnp.zeros((count, 2), jnp.uint32)
  by_row = jnp.zeros(count * shape.contexts, jnp.int32)
  tokens = padding(policy, len(by_row), shape.row)
  prefix = jnp.zeros((groups, shape.prefix), jnp.int32)
  return Trajectory(
    Prefixes(prefix, ints[:groups], policy.no_routes(*prefix.shape)),
    Rows(tokens, by_row, by_row, jnp.zeros(len(by_row))),
    Turns(
      rewards=dict.fromkeys(rewards, by_turn),
      valid=by_turn.astype(bool),
      exhausted=by_turn.astype(bool),
      state=by_turn.astype(jnp.uint32),
      costs=dict.fromkeys(costs, by_turn),
    ),
    Episodes(ints, task, seed, seed, ints, ints, ints, ints, task),
  )
