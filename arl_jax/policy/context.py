"""Rows being played: their append-only tokens, and the model's cache of them."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct

from arl_jax import sharding
from arl_jax.models import attention
from arl_jax.models.attention import KeyValues
from arl_jax.models.interface import Params
from arl_jax.policy import vectors
from arl_jax.policy.policy import Policy
from arl_jax.trajectory import Allowed, Prefixes, Source, Tokens


class Cache(struct.PyTreeNode):
  """What the model has read of R rows.

  Attributes:
    rows: `[layers, R, kv_heads, T, head_dim]`.
    length: `[R]` int32, how many of each row's tokens are in it.
    hidden: `[R, width]`, the model's output at the last of them.
  """

  rows: KeyValues
  length: jax.Array
  hidden: jax.Array


class Record(struct.PyTreeNode):
  """What has been written to R rows.

  Attributes:
    tokens: `[R, T]`.
    length: `[R]` int32.
  """

  tokens: Tokens
  length: jax.Array

  def append(self, new: Tokens, count: jax.Array) -> "Record":
    """Adds the first `count[r]` of `new`, which is `[R, n]`, to each row r."""
    offset = jnp.arange(new.ids.shape[1])
    size = self.tokens.ids.shape[1]
    slots = jnp.where(offset < count[:, None], self.length[:, None] + offset, size)
    write = jax.vmap(lambda old, new, at: old.at[at].set(new, mode="drop"))
    tokens = jax.tree.map(lambda old, new: write(old, new, slots), self.tokens, new)
    return Record(tokens, self.length + count)


class Context(struct.PyTreeNode):
  """R rows that continue P prefixes.

  Attributes:
    prefixes: `[layers, P, kv_heads, L, head_dim]`, computed once and only read.
    start: `[R]` int32, the length of each row's prefix.
    cache: The rows as far as the model has read them.
    record: The rows as far as they are written.
  """

  prefixes: KeyValues
  start: jax.Array
  cache: Cache
  record: Record


def blank_tokens(shape: tuple[int, ...], choices: int) -> Tokens:
  """`[R, T]` padding, with room for so many listed choices."""
  ints, floats = jnp.zeros(shape, jnp.int32), jnp.zeros(shape)
  allowed = Allowed(ints, jnp.full((*shape, choices), -1, jnp.int32))
  return Tokens(ints, ints, ints, allowed, floats, floats, ints)


def tokens_of(policy: Policy, ids: jax.Array, source: Source | jax.Array) -> Tokens:
  """`[R, T]` ids, in the form of a policy's rows, with nothing else recorded."""
  return dataclasses.replace(
    blank_tokens(ids.shape, policy.actions.width),
    ids=ids,
    source=jnp.broadcast_to(jnp.int32(source), ids.shape),
    **vectors.blank(policy, ids.shape),
  )


def padding(policy: Policy, *shape: int) -> Tokens:
  """A policy's rows, with nothing in them."""
  return tokens_of(policy, jnp.zeros(shape, jnp.int32), Source.PADDING)


def open_context(
  policy: Policy, params: Params, prefixes: Prefixes, rows_each: int, size: int
) -> Context:
  """Reads each prefix once, and gives it `rows_each` empty rows of `size` slots."""
  read = policy.read_prefixes(params, prefixes)
  rows = len(prefixes.length) * rows_each
  empty = jax.tree.map(
    lambda x: jnp.zeros((len(x), rows, x.shape[2], size, x.shape[4]), x.dtype), read
  )
  empty = sharding.constrain(policy.mesh, empty, None, "batch", "heads")
  zeros = jnp.zeros(rows, jnp.int32)
  record = Record(padding(policy, rows, size), zeros)
  return Context(
    prefixes=read,
    start=jnp.repeat(prefixes.length, rows_each),
    cache=Cache(empty, zeros, jnp.zeros((rows, policy.width), policy.dtype)),
    record=sharding.constrain(policy.mesh, record, "batch"),
  )


def catch_up(
  policy: Policy, params: Params, context: Context, rows: jax.Array, width: int
) -> Context:
  """Has the model read all that is written to the rows where `rows` is true.

  It reads `width` tokens of each row at a time while much is left, and then one.
  """
  goal = jnp.where(rows, context.record.length, context.cache.length)
  cache = context.cache
  for step, left_over in ((width, max(2, width // 4)), (1, 0)):
    cache = jax.lax.while_loop(
      lambda cache, n=left_over: jnp.max(goal - cache.length) > n,  # type: ignore[misc]
      lambda cache, n=step: _read(policy, params, context, cache, goal, n),  # type: ignore[misc]
      cache,
    )
  return context.replace(cache=cache)


def _read(
  policy: Policy,
  params: Params,
  context: Context,
  cache: Cache,
  goal: jax.Array,
  width: int,
) -> Cache:
  """One pass of the model over up to `width` unread tokens of each row."""
  size = context.record.tokens.ids.shape[1]
  slots = cache.length[:, None] + jnp.arange(width)
  count = jnp.minimum(goal - cache.length, width)
  sees_prefix = (
    jnp.arange(context.prefixes.keys.shape[3]) < context.start[:, None, None]
  )
  sees_past = jnp.arange(size) < cache.length[:, None, None]

  def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    layer: tuple[KeyValues, KeyValues],
  ) -> tuple[jax.Array, KeyValues]:
    own = attention.entry(keys, values)
    masks = sees_prefix, sees_past, jnp.tri(width, dtype=bool)[None]
    blocks = list(zip([*layer, own], masks, strict=True))
    return attention.attention(queries, blocks), own

  def unread(x: jax.Array) -> jax.Array:
    at = jnp.expand_dims(slots, range(2, x.ndim))
    return jnp.take_along_axis(x, at, 1, mode="clip")

  tokens, embedded = context.record.tokens, None
  if tokens.vector is not None:
    embedded = unread(tokens.vector), vectors.is_vector(unread(tokens.source))
  hidden, new = policy.hidden(
    params,
    unread(tokens.ids),
    jnp.minimum(context.start[:, None] + slots, policy.model.max_positions - 1),
    attend,
    (context.prefixes, cache.rows),
    embedded,
  )
  slots = jnp.where(slots < goal[:, None], slots, size)

  def store(old: jax.Array, new: jax.Array) -> jax.Array:
    # Indexing every leading axis lets XLA write in place, with no transposed copy.
    layer, row, head, _ = jnp.indices(new.shape[:4], sparse=True)
    return old.at[layer, row, head, slots[:, None]].set(new, mode="drop")

  rows = jax.tree.map(store, cache.rows, new)
  last = jnp.take_along_axis(hidden, jnp.maximum(count - 1, 0)[:, None, None], 1)[:, 0]
  return Cache(
    rows=sharding.constrain(policy.mesh, rows, None, "batch", "heads"),
    length=cache.length + count,
    hidden=jnp.where(count[:, None] > 0, last, cache.hidden),
  )
