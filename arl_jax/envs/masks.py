"""Sets as boolean masks, which is how a compiled program holds them."""

import jax
import jax.numpy as jnp

from arl_jax.text.templates import Items


def draw(key: jax.Array, mask: jax.Array) -> jax.Array:
  """The flat index of one true entry, drawn uniformly."""
  count = jnp.cumsum(mask.ravel())
  return jnp.argmax(count > jax.random.randint(key, (), 0, count[-1]))


def listed(mask: jax.Array, most: int | None = None) -> Items:
  """The indices of the true entries, as the value of a `Repeat` of `most` items."""
  return Items(jnp.flatnonzero(mask, size=most or len(mask)), mask.sum())
