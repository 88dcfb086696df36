"""The random keys of a batch. An episode's key depends only on its index."""

from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.config.rollout import RolloutConfig

# What an episode's key is folded with, for each of its uses. Features go on from 3.
BEGIN, CHANCE, SAMPLING = range(3)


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


def fold(keys: jax.Array, numbers: Any) -> jax.Array:
  """Each key, folded with one number for all or with a number of its own."""
  return jax.vmap(jax.random.fold_in, (0, 0 if jnp.ndim(numbers) else None))(
    keys, numbers
  )
