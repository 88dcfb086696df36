"""Flash attention for packed sequences, as Pallas kernels for GPUs and TPUs.

The arithmetic is that of `segments`; only the loops differ. cuDNN and splash attention
could express a shared prefix only with a dense mask.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from arl_jax import sharding
from arl_jax.models import segments
from arl_jax.models.attention import KeyValues, dot
from arl_jax.models.segments import Kernel, Keys, Queries

TRITON, MOSAIC = "triton", "mosaic"
"""Pallas's backends for NVIDIA GPUs and for TPUs."""

_TOLERANCE = 0.05  # Of the largest entry. bfloat16 alone accounts for about 0.01.


@functools.cache
def kernel(backend: str, interpret: bool = False) -> Kernel:
  """The kernel for a backend. With `interpret` it runs on any device, slowly."""
  loop, size = {TRITON: (_triton, 64), MOSAIC: (_mosaic, 512)}[backend]
  fold = functools.partial(loop, interpret)
  return Kernel(backend, fold, functools.partial(_gradients, fold), size)


def _gradients(fold: Any, tiles: Queries, blocks: Keys, needed: jax.Array) -> Any:
  """In two passes, so that each sum has one writer and a fixed order."""

  def to_queries(total: jax.Array, tile: Queries, block: Keys) -> jax.Array:
    return total + segments.pair_gradients(tile, block)[0]

  def to_keys(totals: Any, block: Keys, tile: Queries) -> Any:
    _, to_scores, weights = segments.pair_gradients(tile, block)
    parts = dot(to_scores, tile.queries, -2, -2), dot(weights, tile.pulled[0], -2, -2)
    return jax.tree.map(jnp.add, totals, parts)

  def zeros(x: Queries | Keys) -> jax.Array:
    return jnp.zeros(x[0].shape, jnp.float32)

  return (
    fold(zeros, to_queries, lambda x: x, tiles, blocks, needed),
    *fold(lambda x: (zeros(x),) * 2, to_keys, lambda x: x, blocks, tiles, needed.T),
  )


def _shapes(start: Any, end: Any, outer: Any) -> tuple[Any, Any]:
  """The shapes of one tile's state for one head, and of all the results."""
  tile = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), outer)
  state, lead = jax.eval_shape(start, tile), outer[0].shape[:2]
  results = jax.eval_shape(end, state)
  return state, jax.tree.map(lambda x: x.update(shape=(*lead, *x.shape)), results)


def _specs(tree: Any, which: Callable[..., Any], count: int | None = None) -> Any:
  """For grid point `(head, *rest)`, each array's tile `which(*rest)` for that head."""
  # Importing Pallas takes a second that a CPU need not pay.
  from jax.experimental import pallas as pl

  def spec(x: Any) -> Any:
    def place(head: Any, *rest: Any) -> Any:
      return which(*rest), head if x.shape[1] > 1 else 0, 0, 0

    return pl.BlockSpec((count, None, *x.shape[2:]), place)

  return jax.tree.map(spec, tree)


def _read(refs: Any, at: Any = ...) -> Any:
  return jax.tree.map(lambda x: x[at], refs)


def _write(refs: Any, values: Any) -> None:
  for ref, value in zip(*map(jax.tree.leaves, (refs, values)), strict=True):
    ref[...] = value


def _triton(interpret: bool, start: Any, step: Any, end: Any, *arrays: Any) -> Any:
  """A program for each tile and head, which loads the blocks that it needs."""
  from jax.experimental import pallas as pl
  from jax.experimental.pallas import triton

  outer, inner, needed = arrays
  _, results = _shapes(start, end, outer)

  def program(order: Any, count: Any, outer: Any, inner: Any, results: Any) -> None:
    tile, i = _read(outer), pl.program_id(1)

    def add(n: jax.Array, state: Any) -> Any:
      return step(state, tile, _read(inner, order[i, n]))

    _write(results, end(jax.lax.fori_loop(0, count[i], add, start(tile))))

  whole, blocks = pl.BlockSpec(), _specs(inner, lambda _: 0, needed.shape[1])
  return pl.pallas_call(
    program,
    [results],
    grid=(outer[0].shape[1], len(needed)),
    in_specs=[whole, whole, _specs(outer, lambda i: i), blocks],
    out_specs=[_specs(results, lambda i: i)],
    compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
    interpret=interpret,
  )(*segments.listed(needed), outer, inner)[0]


def _mosaic(interpret: bool, start: Any, step: Any, end: Any, *arrays: Any) -> Any:
  """A grid step for each pair. A pair that is not needed loads and computes nothing."""
  from jax.experimental import pallas as pl
  from jax.experimental.pallas import tpu

  outer, inner, needed = arrays
  (state, results), (tiles, blocks) = _shapes(start, end, outer), needed.shape

  def program(_: Any, count: Any, outer: Any, inner: Any, out: Any, state: Any) -> None:
    i, n = pl.program_id(1), pl.program_id(2)
    pl.when(n == 0)(lambda: _write(state, start(_read(outer))))
    pl.when(n < count[i])(lambda: _write(state, step(*_read((state, outer, inner)))))
    pl.when(n == blocks - 1)(lambda: _write(out, end(_read(state))))

  def block(i: Any, n: Any, order: Any, count: Any) -> Any:
    return order[i, jnp.minimum(n, jnp.maximum(count[i] - 1, 0))]

  grid = tpu.PrefetchScalarGridSpec(
    num_scalar_prefetch=2,
    grid=(outer[0].shape[1], tiles, blocks),
    in_specs=[_specs(outer, lambda i, *_: i), _specs(inner, block)],
    out_specs=[_specs(results, lambda i, *_: i)],
    scratch_shapes=[jax.tree.map(lambda x: tpu.VMEM(x.shape, x.dtype), state)],
  )
  call = pl.pallas_call(program, [results], grid_spec=grid, interpret=interpret)
  return call(*segments.listed(needed), outer, inner)[0]


def agrees(name: str, got: Callable[[], Any], want: Any) -> bool:
  """Whether a kernel's results can be computed, and are near `want`. Warns if not."""
  try:
    for ours, theirs in zip(*map(jax.tree.leaves, (got(), want)), strict=True):
      ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
      np.testing.assert_allclose(ours, theirs, atol=_TOLERANCE * np.abs(theirs).max())
  except Exception as error:  # Drivers and compilers each fail in a way of their own.
    cause = " ".join(str(error).split())[:200]
    logging.warning("Using portable attention, since %s fails here: %s", name, cause)
    return False
  return True


@functools.cache
def works(fused: Kernel, head_dim: int) -> bool:
  """Whether a kernel runs on this device, and agrees there with portable attention."""
  rng, at = np.random.default_rng(0), np.arange(600)[None]
  shapes = (600, 4), (600, 2), (600, 2), (2, 90), (2, 90)
  arrays = [rng.normal(size=(1, *x, head_dim)).astype(jnp.bfloat16) for x in shapes]
  first, shared = at - at % 250, (at // 250 * 30, at // 250 * 30 + 30)

  @functools.partial(jax.jit, static_argnums=0)
  def results(kernel: Kernel, *arrays: jax.Array) -> Any:
    attend = segments.within(sharding.local_mesh(), kernel, jnp.asarray(first), shared)
    output, pull = jax.vjp(
      lambda q, k, v, *x: attend(q, k, v, KeyValues(*x))[0], *arrays
    )
    return output, pull(output)

  want = results(segments.PORTABLE, *arrays)
  return agrees(fused.name, lambda: results(fused, *arrays), want)
