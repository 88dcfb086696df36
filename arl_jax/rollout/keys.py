"""The keys of a batch. An episode's depend on its place, and on nothing else in it."""

from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.rollout.config import RolloutConfig

# What an episode's key is folded with, for each of its uses.
BEGIN, CHANCE, SAMPLING, SEARCH, FORKS = range(5)
OPPONENT = 2**31 + 1  # For a turn's chance key, beside what environments fold in.
PROPOSALS = 2**31 + 1  # For a batch's key, as no group has this number.


def of_batch(
  key: jax.Array, config: RolloutConfig, first: Any = 0
) -> tuple[jax.Array, jax.Array]:
  """A task key for each group, from group `first` on, and a key for each episode."""

  def of_group(group: jax.Array) -> tuple[jax.Array, jax.Array]:
    task_key, rest = jax.random.split(jax.random.fold_in(key, group))
    members = jnp.arange(config.group_size)
    return task_key, jax.vmap(jax.random.fold_in, (None, 0))(rest, members)

  task_keys, keys = jax.vmap(of_group)(first + jnp.arange(config.groups))
  return task_keys, keys.ravel()


def fold(keys: jax.Array, number: Any) -> jax.Array:
  """Each key, folded with one number."""
  return jax.vmap(jax.random.fold_in, (0, None))(keys, number)
