"""The attention kernels and the CPU's products, against a plain computation."""

import functools

import agents
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax import sharding
from arl_jax.models import attention, fused, products
from arl_jax.models.attention import KeyValues
from arl_jax.run.system import machine


def inputs(dtype=np.float32, n=5):
  """Four rows of n queries. Pairs of rows share a prefix of six keys."""
  rng = np.random.default_rng(0)
  shapes = [(4, n, 4, 16), (2, 2, 6, 16), (2, 2, 6, 16), (4, 2, n, 16), (4, 2, n, 16)]
  arrays = [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]
  return arrays, [
    np.arange(6) < rng.integers(1, 7, (4, 1, 1)),
    (rng.random((4, n, n)) < 0.5) & np.tri(n, dtype=bool),
  ]


def value_and_grads(kernel, arrays, masks):
  def attend(queries, *rest):
    blocks = [(KeyValues(*rest[:2]), masks[0]), (KeyValues(*rest[2:]), masks[1])]
    return kernel(queries, blocks).astype(jnp.float32)

  def both(*arrays):
    output, pull = jax.vjp(attend, *arrays)
    return output, [x.astype(jnp.float32) for x in pull(jnp.cos(output))]

  return jax.jit(both)(*arrays)


def test_blocks_give_one_softmax():
  arrays, masks = inputs()
  got, _ = value_and_grads(attention.attention, arrays, masks)
  queries, shared_keys, shared_values, keys, values = map(np.asarray, arrays)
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


@pytest.mark.parametrize(
  ("name", "mesh", "queries"),
  [
    ("xla", (1, 1, 1), 5),
    ("xla", (2, 2, 2), 5),
    ("xla", (1, 2, 4), 5),
    ("interpreted splash", (2, 1, 2), 150),  # Blocks that are empty, too.
  ],
)
def test_fused_attention_equals_the_plain_path(name, mesh, queries):
  kernel = functools.partial(fused.attention, sharding.make_mesh(*mesh), name)
  want = value_and_grads(attention.attention, *inputs(n=queries))
  agents.assert_trees_close(value_and_grads(kernel, *inputs(n=queries)), want)


def test_splash_lowers_for_a_tpu():
  kernel = functools.partial(fused.attention, sharding.make_mesh(), "splash")
  arrays, masks = inputs(jnp.bfloat16, n=150)
  both = jax.jit(lambda arrays: value_and_grads(kernel, arrays, masks))
  exported = jax.export.export(both, platforms=["tpu"])(arrays)
  assert "tpu_custom_call" in exported.mlir_module()


def test_a_kernel_that_fails_or_is_wrong_is_not_used(monkeypatch, caplog):
  unmasked = fused.Implementation(lambda *x: jax.nn.dot_product_attention(*x[:3]), 2)
  monkeypatch.setitem(fused.IMPLEMENTATIONS, "unmasked", unmasked)
  assert fused.works("xla")
  assert not fused.works("unmasked")
  assert not fused.works("cudnn" if machine.fused_kernel() == "splash" else "splash")
  assert "Using plain attention, since unmasked fails" in caplog.text


def test_the_accelerators_kernel_equals_the_plain_path():
  if not (name := machine.fused_kernel()):
    pytest.skip("needs a GPU or a TPU, named in JAX_PLATFORMS")
  kernel = functools.partial(fused.attention, sharding.make_mesh(), name)
  got, want = (
    value_and_grads(x, *inputs(jnp.bfloat16, 150))
    for x in (kernel, attention.attention)
  )
  agents.assert_trees_close(got, want, 0.03)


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
