"""Selects groups and episodes of a batch. A group is a prefix with its rows."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from arl_jax.config.algorithm import Algorithm
from arl_jax.trajectory import Source, Tokens, Trajectory

Tables = TypeVar("Tables")
"""A tree of arrays, each with the same number of entries for every group."""


def take(tables: Tables, count: int, chosen: jax.Array) -> Tables:
  """The `chosen` ones of `count` groups."""
  by_group = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), tables)
  return jax.tree.map(lambda x: x[chosen].reshape(-1, *x.shape[2:]), by_group)


def join(first: Tables, second: Tables) -> Tables:
  """The groups of both."""
  return jax.tree.map(lambda *x: jnp.concatenate(x), first, second)


def mask_others(
  trajectory: Trajectory, episodes: jax.Array, source: Source = Source.SAMPLED
) -> Trajectory:
  """Takes all but the `[N]` marked episodes out of the loss and of its normalisers.

  The others' tokens of this source are relabelled as forced, which the update skips.
  """
  tokens, others = trajectory.rows.tokens, ~episodes[trajectory.rows.episode, None]
  dropped = others & (tokens.source == source)
  return trajectory.with_tokens(tokens.marked(dropped, Source.FORCED))


def minibatches(
  algo: Algorithm, tokens: Tokens, count: int, key: jax.Array
) -> jax.Array:
  """`[updates, groups in a minibatch]`: `count` groups, shuffled for each epoch."""
  order = jnp.tile(jnp.arange(count), (algo.epochs, 1))
  if algo.minibatches > 1:
    order = jax.random.permutation(key, order, 1, independent=True)
    # Groups with something to train are dealt out first, one to each minibatch in turn.
    idle = ~tokens.chosen.reshape(count, -1).any(-1)
    order = jnp.take_along_axis(order, jnp.argsort(idle[order]), 1)
    order = order.reshape(algo.epochs, -1, algo.minibatches).swapaxes(1, 2)
  return order.reshape(algo.epochs * algo.minibatches, -1)
