"""Hashes of states, computed on the device."""

from typing import Any

import jax
import jax.numpy as jnp


def of_tree(tree: Any) -> jax.Array:
  """A uint32 that is equal for equal trees of arrays.

  It decides which tasks are held out, so changing it would change published results.
  """
  leaves = map(_words, jax.tree.leaves(tree))
  words = jnp.concatenate([jnp.zeros(1, jnp.uint32), *leaves])
  places = _mix(jnp.arange(1, len(words) + 1, dtype=jnp.uint32))
  return _mix(jnp.sum(_mix(words + places), dtype=jnp.uint32))


def of_live(entries: Any, live: jax.Array) -> jax.Array:
  """A hash of the `[n]` live entries of a tree, whatever padding comes after them."""
  each = jax.vmap(of_tree)((jnp.arange(len(live)), entries))
  return jnp.sum(each * live, dtype=jnp.uint32)


def _words(x: jax.Array) -> jax.Array:
  if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
    x = jax.random.key_data(x)
  elif jnp.issubdtype(x.dtype, jnp.floating):
    x = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
  return x.astype(jnp.uint32).ravel()


def _mix(x: jax.Array) -> jax.Array:
  """MurmurHash3's finaliser: each input bit flips about half of the output bits."""
  x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
  x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
  return x ^ (x >> 16)
