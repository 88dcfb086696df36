"""The attention kernels and the CPU's products, against a plain computation."""

import agents
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax import sharding
from arl_jax.models import attention, fused, products, segments
from arl_jax.models.attention import KeyValues
from arl_jax.run.system import machine


def test_blocks_give_one_softmax():
  rng = np.random.default_rng(0)  # Pairs of rows share a prefix of six keys.
  shapes = [(4, 5, 4, 16), (2, 2, 6, 16), (2, 2, 6, 16), (4, 2, 5, 16), (4, 2, 5, 16)]
  queries, shared_keys, shared_values, keys, values = (
    rng.normal(size=shape).astype(np.float32) for shape in shapes
  )
  masks = np.arange(6) < rng.integers(1, 7, (4, 1, 1)), rng.random((4, 5, 5)) < 0.5
  blocks = KeyValues(shared_keys, shared_values), KeyValues(keys, values)
  got = jax.jit(attention.attention)(queries, [*zip(blocks, masks, strict=True)])
  for row, place, head in np.ndindex(4, 5, 4):
    seen = np.concatenate([masks[0][row, 0], masks[1][row, place]])
    k, v = (
      np.concatenate([shared[row // 2, head // 2], own[row, head // 2]])[seen]
      for shared, own in ((shared_keys, keys), (shared_values, values))
    )
    weights = np.exp(k @ queries[row, place, head] / 4)
    np.testing.assert_allclose(
      got[row, place, head], weights @ v / weights.sum(), atol=1e-5
    )


def packed(n, dtype=np.float32, dim=16):
  """Two rows of n tokens in random segments, each with a range of 70 shared keys."""
  rng = np.random.default_rng(n)
  shapes = (n, 6), (n, 2), (n, 2), (2, 70), (2, 70)
  arrays = [jnp.asarray(rng.normal(size=(2, *x, dim)), dtype) for x in shapes]
  first = np.maximum.accumulate(np.arange(n) * (rng.random((2, n)) < 5 / n), 1)
  start, stop = first % 50, first % 50 + first % 21
  # The last slots are empty.
  first[:, -3:], stop[:, -3:] = np.arange(n - 2, n + 1), start[:, -3:]
  return arrays, (jnp.asarray(first), (start, stop))


def dense(first, shared):
  """The textbook computation, with a whole mask."""
  n, (start, stop) = first.shape[1], (x[..., None] for x in shared)
  own = (np.arange(n) >= first[..., None]) & np.tri(n, dtype=bool)
  mask = np.concatenate([(np.arange(70) >= start) & (np.arange(70) < stop), own], -1)

  def attend(queries, keys, values, cache):
    both = zip(cache, (keys, values), strict=True)
    keys, values = (jnp.concatenate([x.swapaxes(1, 2), y], 1) for x, y in both)
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask[:, None]), None

  return attend


def value_and_grads(attend, arrays):
  def both(*arrays):
    output, pull = jax.vjp(
      lambda *x: attend(*x[:3], KeyValues(*x[3:]))[0][:, :-3], *arrays
    )
    return [x.astype(jnp.float32) for x in (output, *pull(jnp.cos(output)))]

  return jax.jit(both)(*arrays)


@pytest.mark.parametrize(
  ("backend", "mesh", "tokens"),
  [
    ("", (1, 1, 1), 9),
    ("", (1, 1, 1), 333),
    ("", (2, 1, 2), 150),
    ("", (1, 2, 4), 70),  # The key heads do not divide.
    (fused.TRITON, (2, 1, 2), 150),
    (fused.MOSAIC, (1, 1, 1), 600),
  ],
)
def test_blockwise_attention_equals_a_dense_mask(backend, mesh, tokens):
  arrays, segmented = packed(tokens)
  kernel = fused.kernel(backend, interpret=True) if backend else segments.PORTABLE
  attend = segments.within(sharding.make_mesh(*mesh), kernel, *segmented)
  want = value_and_grads(dense(*segmented), arrays)
  agents.assert_trees_close(value_and_grads(attend, arrays), want)


def test_only_the_blocks_that_a_tile_sees_are_computed():
  pairs = []

  def fold(*arguments):
    jax.debug.callback(pairs.append, arguments[-1].sum())
    return segments.PORTABLE.fold(*arguments)

  x, kernel = jnp.ones((1, 1024, 1, 4)), segments.Kernel(fold=fold, size=64)
  for length in (1024, 256, 64):
    first = jnp.arange(1024)[None] // length * length
    attend = segments.within(sharding.make_mesh(), kernel, first)
    jax.block_until_ready(jax.jit(attend)(x, x, x, None))
  assert pairs == [16 * 17 // 2, 4 * (4 * 5 // 2), 16]


@pytest.mark.parametrize(
  ("backend", "platform", "call"),
  [(fused.TRITON, "cuda", "triton"), (fused.MOSAIC, "tpu", "tpu_custom_call")],
)
def test_a_kernel_lowers_for_its_platform(backend, platform, call, monkeypatch):
  monkeypatch.setattr(jax, "default_backend", lambda: platform)
  arrays, segmented = packed(600, jnp.bfloat16, 128)
  attend = segments.within(sharding.make_mesh(), fused.kernel(backend), *segmented)
  both = jax.jit(lambda x: value_and_grads(attend, x)).trace(arrays)
  assert call in both.lower(lowering_platforms=(platform,)).as_text()


def test_a_kernel_that_fails_or_is_wrong_is_not_used(caplog):
  def skipping(*arguments):
    return segments.PORTABLE.fold(*arguments[:-1], arguments[-1].at[:, 0].set(False))

  assert fused.works(segments.Kernel(size=128), 16)
  assert not fused.works(segments.Kernel("skipping", skipping, size=128), 16)
  other = fused.TRITON if machine.fused_kernel() == fused.MOSAIC else fused.MOSAIC
  assert not fused.works(fused.kernel(other), 16)
  assert "Using portable attention, since skipping fails" in caplog.text


def test_the_accelerators_kernel_equals_the_portable_one():
  if not (backend := machine.fused_kernel()):
    pytest.skip("needs a GPU or a TPU, named in JAX_PLATFORMS")
  assert fused.works(fused.kernel(backend), 128)


@pytest.mark.parametrize("shape", [(3, 5, 7), (40, 5, 3), (3, 40, 2), (2, 256, 256)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_products_and_their_gradients(shape, dtype):
  rng, (m, k, n) = np.random.default_rng(0), shape
  # Small whole numbers are exact in bfloat16.
  x, w, g = (
    rng.integers(-2, 3, size).astype(float) for size in [(m, k), (k, n), (m, n)]
  )
  product = jax.jit(lambda x, w: products.project(x, w.T, jnp.float32))
  y, pull = jax.vjp(product, jnp.asarray(x, dtype), jnp.asarray(w, dtype))
  got = [np.asarray(a, float) for a in (y, *pull(jnp.asarray(g, y.dtype)))]
  np.testing.assert_equal(got, [x @ w, g @ w.T, x.T @ g])


def test_a_frequent_tokens_gradient_is_summed_in_float32():
  table, ids = jnp.zeros((2, 1), jnp.bfloat16), np.ones(1024, int)
  grad = jax.grad(lambda table: products.look_up(table, ids).sum())(table)
  assert grad.tolist() == [[0], [1024]]  # Adding ones in bfloat16 stalls at 256.
