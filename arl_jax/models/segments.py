"""Blockwise attention within packed sequences, which may continue shared prefixes.

Queries are cut into tiles and keys into blocks, and only the pairs in which a query
sees a key are computed. So time grows with each context's own length squared, and
memory with the number of tokens. The backward pass computes each pair's scores again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from arl_jax import sharding
from arl_jax.models import attention
from arl_jax.models.attention import KeyValues, Softmax, dot
from arl_jax.models.interface import Attend

ATTENDED = "attended"
"""The `checkpoint_name` of attention's results, which the backward pass keeps."""


class Queries(NamedTuple):
  """Tiles of scaled queries, `[tiles, kv_heads, n, head_dim]`.

  Each sees two ranges of keys, whose four ends are `spans`, `[tiles, 1, n, 1]` each.
  The backward pass adds the output's cotangent, its product with the output, and the
  log-sum-exp.
  """

  queries: jax.Array
  spans: tuple[jax.Array, ...]
  pulled: tuple[jax.Array, ...] = ()


class Keys(NamedTuple):
  """Blocks `[blocks, kv_heads, n, head_dim]`, and places `[blocks, 1, 1, n]`."""

  keys: jax.Array
  values: jax.Array
  places: jax.Array


def listed(needed: jax.Array) -> tuple[jax.Array, jax.Array]:
  """For each row of a boolean matrix, its true columns first, and how many they are."""
  return jnp.argsort(~needed).astype(jnp.int32), needed.sum(-1, dtype=jnp.int32)


def _fold(start: Any, step: Any, end: Any, outer: Any, inner: Any, needed: Any) -> Any:
  """`end` of `step(state, tile, block)` over the needed blocks, for each tile."""

  def one(inputs: Any) -> Any:
    tile, (order, count) = inputs

    def add(i: jax.Array, state: Any) -> Any:
      return step(state, tile, jax.tree.map(lambda x: x[order[i]], inner))

    return end(jax.lax.fori_loop(0, count, add, start(tile)))

  return jax.lax.map(one, (outer, listed(needed)))


def _sees(tile: Queries, block: Keys) -> jax.Array:
  (a, b, c, d), at = tile.spans, block.places
  return ((a <= at) & (at < b)) | ((c <= at) & (at < d))


def pair_gradients(tile: Queries, block: Keys) -> tuple[jax.Array, ...]:
  """What a pair adds to the queries' gradient; its scores' gradient; its weights."""
  (queries, _, (pulled, mean, log_total)), (keys, values, _) = tile, block
  scores = dot(queries, keys, -1, -1) - log_total
  weights = jnp.where(_sees(tile, block), jnp.exp(scores), 0.0)
  to_scores = (weights * (dot(pulled, values, -1, -1) - mean)).astype(keys.dtype)
  return dot(to_scores, keys, -1, -2), to_scores, weights.astype(keys.dtype)


def _gradients(tiles: Queries, blocks: Keys, needed: jax.Array) -> Any:
  def one(sums: Any, inputs: Any) -> Any:
    tile, (order, count) = inputs
    # The sums are kept transposed, since a CPU is slow with a transposed left operand.
    left = jax.lax.optimization_barrier((tile.queries.mT, tile.pulled[0].mT))

    def add(i: jax.Array, totals: Any) -> Any:
      own, *right = pair_gradients(tile, jax.tree.map(lambda x: x[order[i]], blocks))
      parts = [dot(x, y, -1, -2) for x, y in zip(left, right, strict=True)]
      put = jax.lax.dynamic_update_index_in_dim
      each = zip(totals[0], parts, strict=True)
      return [put(x, x[order[i]] + y, order[i], 0) for x, y in each], totals[1] + own

    return jax.lax.fori_loop(0, count, add, (sums, jnp.zeros(tile.queries.shape)))

  zeros = [jnp.zeros(blocks.keys.mT.shape)] * 2
  sums, to_queries = jax.lax.scan(one, zeros, (tiles, listed(needed)))
  return to_queries, *(x.mT for x in sums)


class Kernel(NamedTuple):
  """The loops over tiles and blocks. The default is portable, in plain JAX.

  With a `size`, a tile has so many queries and a block so many keys. Without one, a
  tile holds all the queries of some tokens, and the platform decides how many.
  """

  name: str = "portable"
  fold: Callable[..., Any] = _fold
  gradients: Callable[[Queries, Keys, jax.Array], Any] = _gradients
  size: int = 0


PORTABLE = Kernel()


def within(
  mesh: Mesh, kernel: Kernel, first: jax.Array, shared: tuple[Any, Any] = (0, 0)
) -> Attend:
  """Attention from each of `[B, T]` tokens to those from index `first` up to itself.

  If a layer is given a cache, which is `KeyValues`, each token also sees the `shared`
  range of that, `[start, stop)`. A layer without a cache returns its entry for one.
  """

  def attend(
    queries: Any, keys: Any, values: Any, cache: Any, window: Any = None
  ) -> Any:
    batch, length, heads, dim = queries.shape
    own = attention.entry(attention.widened(keys), attention.widened(values))
    how = PORTABLE if dim & (dim - 1) else kernel  # Fused ones need a power of two.
    size = how.size or min(64 if sharding.on_cpu() else 512, length)
    group, parts = heads // keys.shape[2], [own] if cache is None else [cache, own]
    rows = size * (1 if how.size else group)

    def padded(x: jax.Array, axis: int) -> jax.Array:
      return jnp.pad(x, [(0, (i == axis) * (-n % size)) for i, n in enumerate(x.shape)])

    def cut(x: jax.Array, n: int) -> jax.Array:
      return x.reshape(*x.shape[:2], -1, n, x.shape[-1]).swapaxes(1, 2)

    def joined(*x: jax.Array) -> jax.Array:
      return cut(jnp.concatenate([padded(y, 2) for y in x], 2), size)

    blocks: KeyValues = jax.tree.map(joined, *parts)
    count = blocks.keys.shape[1]
    offset = count * size - length - -length % size
    (start, stop), own_start, own_stop = shared, first, 1 + jnp.arange(length)
    if window is not None:
      own_start = jnp.maximum(first, own_stop - window)
      start = jnp.maximum(start, stop - (window - (own_stop - first)))
    ends = start, stop, offset + own_start, offset + own_stop
    spans = [
      padded(jnp.broadcast_to(x, first.shape), 1)[:, None, :, None] for x in ends
    ]
    spans = [cut(x.repeat(group, 2), rows) for x in spans]
    scaled = padded(attention.widened(queries) * dim**-0.5, 1)
    tiles = Queries(cut(attention.folded(scaled, heads // group), rows), tuple(spans))
    index = jnp.arange(count * size).reshape(count, 1, 1, size)
    index = jnp.broadcast_to(index, (batch, *index.shape))
    output = _attention(mesh, how, tiles, Keys(*blocks, index)).swapaxes(1, 2)
    output = attention.unfolded(output.reshape(*output.shape[:2], -1, dim), heads)
    return output[:, :length].astype(queries.dtype), own if cache is None else None

  return attend


def _each_row(mesh: Mesh, fn: Any, tiles: Queries, blocks: Keys) -> Any:
  """`fn(tiles, blocks, needed)` for each row of the batch, on its own device."""

  def row(inputs: tuple[Queries, Keys]) -> Any:
    (a, b, c, d), index = (x[:, 0] for x in inputs[0].spans), inputs[1].places[:, 0, 0]
    meets = [
      (x < y) & (x <= index[:, -1]) & (index[:, 0] < y) for x, y in [(a, b), (c, d)]
    ]
    return fn(*inputs, (meets[0] | meets[1]).any(1))

  specs = sharding.specs(mesh, (tiles, blocks), "batch", None, "heads")
  rows = functools.partial(jax.lax.map, row)
  return sharding.each_shard(mesh, rows, (specs,), specs[0].queries)((tiles, blocks))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(mesh: Mesh, kernel: Kernel, tiles: Queries, blocks: Keys) -> jax.Array:
  return _forward(mesh, kernel, tiles, blocks)[0]


def _forward(mesh: Mesh, kernel: Kernel, tiles: Queries, blocks: Keys) -> Any:
  def add(so_far: Softmax, tile: Queries, block: Keys) -> Softmax:
    return so_far.add(tile.queries, block.keys, block.values, _sees(tile, block))

  steps = lambda tile: Softmax.empty(tile.queries), add, Softmax.result
  output, logs = _each_row(mesh, functools.partial(kernel.fold, *steps), tiles, blocks)
  output = checkpoint_name(output.astype(tiles.queries.dtype), ATTENDED)
  return output, (tiles, blocks, output, checkpoint_name(logs[..., 0], ATTENDED))


def _backward(mesh: Mesh, kernel: Kernel, kept: Any, pulled: jax.Array) -> Any:
  tiles, blocks, output, logs = kept
  mean = jnp.sum(pulled.astype(jnp.float32) * output, -1, keepdims=True)
  tiles = tiles._replace(pulled=(pulled, mean, logs[..., None]))
  sums = _each_row(mesh, kernel.gradients, tiles, blocks)
  to_queries, to_keys, to_values = (x.astype(pulled.dtype) for x in sums)
  nothing: Any = None
  return Queries(to_queries, (nothing,) * 4), Keys(to_keys, to_values, nothing)


_attention.defvjp(_forward, _backward)
