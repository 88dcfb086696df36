"""Grouped-query attention over keys that come in several blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from arl_jax.models.interface import Attend

ATTENDED = "attended"
"""The `checkpoint_name` of attention's results, which the backward pass keeps."""


class KeyValues(NamedTuple):
  """Keys and values, each `[..., batch, kv_heads, length, head_dim]`."""

  keys: jax.Array
  values: jax.Array


def entry(keys: jax.Array, values: jax.Array) -> KeyValues:
  """A layer's `[B, T, kv_heads, head_dim]` keys and values, laid out for the cache."""
  return KeyValues(keys.swapaxes(1, 2), values.swapaxes(1, 2))


def attention(
  queries: jax.Array, blocks: Sequence[tuple[KeyValues, jax.Array]]
) -> jax.Array:
  """One softmax over the keys of all blocks, without copying them together.

  Args:
    queries: `[B, T, heads, head_dim]`.
    blocks: Pairs of keys and values `[N, kv_heads, S, head_dim]` and a mask that
      broadcasts to `[B, T, S]`, true where a query sees a key. N divides B, and each
      run of B / N rows reads the same keys: that is how a prompt is shared.

  Returns:
    `[B, T, heads, head_dim]`; finite even for a query that sees nothing.
  """
  batch, length, heads, dim = queries.shape
  kv_heads = blocks[0][0].keys.shape[1]
  grouped = (queries * dim**-0.5).reshape(batch, length, kv_heads, -1, dim)

  # Queries are reshaped to the keys' layout, since there are many more keys.
  def to_keys(x: jax.Array, block: KeyValues) -> jax.Array:
    """`[B, T, kv_heads, group, x]` as `[N, kv_heads, B / N * T, group, x]`."""
    return x.reshape(len(block.keys), -1, *x.shape[2:]).swapaxes(1, 2)

  def back(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2).reshape(*grouped.shape[:-1], -1)

  def product(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
    flat = x.reshape(*x.shape[:2], -1, x.shape[-1])
    result = jnp.einsum(spec, flat, y, preferred_element_type=jnp.float32)
    return result.reshape(*x.shape[:-1], -1)

  scores = []
  for block, mask in blocks:
    score = product("nkqd,nksd->nkqs", to_keys(grouped, block), block.keys)
    mask = jnp.broadcast_to(mask, (batch, length, score.shape[-1]))[:, :, None, None]
    scores.append(jnp.where(to_keys(mask, block), score, -1e30))
  tops = [back(jax.lax.stop_gradient(score).max(-1, keepdims=True)) for score in scores]
  top = checkpoint_name(functools.reduce(jnp.maximum, tops), ATTENDED)
  # Dividing the output rather than the weights saves passes over the scores.
  output, total = jnp.zeros(grouped.shape), jnp.zeros(top.shape)
  for (block, _), score in zip(blocks, scores, strict=True):
    weights = jnp.exp(score - to_keys(top, block))
    total += back(weights.sum(-1, keepdims=True))
    weights = weights.astype(queries.dtype)
    output += back(product("nkqs,nksd->nkqd", weights, block.values))
  output, total = (checkpoint_name(x, ATTENDED) for x in (output, total))
  return (output / total).astype(queries.dtype).reshape(batch, length, heads, dim)


Kernel = Callable[[jax.Array, Sequence[tuple[KeyValues, jax.Array]]], jax.Array]
"""A function that computes what `attention` does."""


def causal(length: int, kernel: Kernel = attention) -> Attend:
  """Attention for contexts that start at position 0 and have no cache yet."""
  return within(jnp.tri(length, dtype=bool)[None], kernel)


def within(mask: jax.Array, kernel: Kernel) -> Attend:
  """Attention among the tokens of one pass, by a `[B, T, T]` mask."""

  def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any) -> Any:
    own = entry(keys, values)
    return kernel(queries, [(own, mask)]), own

  return attend
