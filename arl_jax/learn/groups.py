"""Chooses among a batch's groups and episodes. A group is a prefix with all it owns."""

import dataclasses
import math
from typing import TypeVar

import jax
import jax.numpy as jnp

from arl_jax.learn.algorithm import Algorithm
from arl_jax.trajectory import Source, Trajectory

Tables = TypeVar("Tables")
"""A tree of arrays, each with the same number of entries for every group."""


def take(tables: Tables, count: int, chosen: jax.Array) -> Tables:
  """The `chosen` ones of `count` groups."""
  return jax.tree.map(
    lambda x: x.reshape(count, -1, *x.shape[1:])[chosen].reshape(-1, *x.shape[1:]),
    tables,
  )


def join(first: Tables, second: Tables) -> Tables:
  """The groups of both."""
  return jax.tree.map(lambda *x: jnp.concatenate(x), first, second)


def mixed(trajectory: Trajectory) -> jax.Array:
  """`[groups]` bool, whether a group's returns differ."""
  returns = _returns(trajectory)
  return jnp.nanmax(returns, -1) > jnp.nanmin(returns, -1)


def refill(batch: Trajectory, fresh: Trajectory) -> Trajectory:
  """`batch`, with its tied groups replaced by the mixed ones of `fresh`, in order."""
  tied, usable = ~mixed(batch), mixed(fresh)
  count, rank = len(tied), jnp.cumsum(tied) - 1
  source = jnp.where(
    tied & (rank < usable.sum()), count + jnp.argsort(~usable)[rank], jnp.arange(count)
  )
  full = take(join(batch, fresh), 2 * count, source)
  # Episodes and groups are numbered by their place in the batch.
  return dataclasses.replace(
    full,
    rows=dataclasses.replace(full.rows, episode=batch.rows.episode),
    episodes=dataclasses.replace(full.episodes, group=batch.episodes.group),
  )


def kept(algorithm: Algorithm, trajectory: Trajectory) -> jax.Array:
  """`[N]` bool, the episodes to train on."""
  returns = _returns(trajectory)
  if algorithm.keep == "won":
    return trajectory.episodes.success
  if algorithm.keep == "best":
    keep = jnp.arange(returns.shape[1]) == jnp.nanargmax(returns, -1, keepdims=True)
  elif algorithm.keep == "varied":
    rank = jnp.argsort(jnp.argsort(-jnp.nanstd(returns, -1)))
    keep = rank[:, None] < math.ceil(round(algorithm.keep_share * len(rank), 6))
  else:
    keep = mixed(trajectory)[:, None] | (algorithm.keep == "all")
  return jnp.broadcast_to(keep, returns.shape).ravel()


def only(
  trajectory: Trajectory, episodes: jax.Array, source: Source = Source.SAMPLED
) -> Trajectory:
  """The batch with no tokens of this source but those of the `[N]` marked episodes.

  The others then cost nothing in the update, and count in no normaliser.
  """
  tokens, others = trajectory.rows.tokens, ~episodes[trajectory.rows.episode, None]
  return trajectory.with_tokens(
    tokens.marked(others & (tokens.source == source), Source.FORCED)
  )


def best_store(trajectory: Trajectory) -> jax.Array:
  """For each group, the store that its episode with the highest return left."""
  assert trajectory.episodes.store is not None
  returns = trajectory.returns.reshape(len(trajectory.prefixes.length), -1)
  best = jnp.arange(len(returns)) * returns.shape[1] + jnp.argmax(returns, 1)
  return jnp.asarray(trajectory.episodes.store)[best]


def _returns(trajectory: Trajectory) -> jax.Array:
  """`[groups, size]`, with NaN for an episode that does not count."""
  x = jnp.where(trajectory.episodes.counted, trajectory.returns, jnp.nan)
  return x.reshape(len(trajectory.prefixes.length), -1)
