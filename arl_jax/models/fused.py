"""Flash attention: an accelerator's fused kernel, which never stores the scores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.sharding import Mesh

from arl_jax import sharding
from arl_jax.models import attention as plain
from arl_jax.models.attention import KeyValues

_TOLERANCE = 0.05  # Of the largest entry. bfloat16 alone accounts for about 0.01.


class Implementation(NamedTuple):
  """A fused kernel.

  Attributes:
    attend: Takes queries `[B, T, heads, head_dim]`, keys and values
      `[B, S, kv_heads, head_dim]`, and a mask `[B, 1, T, S]` with no empty row.
    unit: T and S must divide by this.
  """

  attend: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
  unit: int


def _dot_product(name: Any, *arrays: jax.Array) -> jax.Array:
  q, k, v, mask = arrays
  return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation=name)


def _splash(interpret: bool, queries: jax.Array, *others: jax.Array) -> jax.Array:
  # Importing Pallas takes a second that other platforms need not pay.
  from jax.experimental.pallas.ops.tpu import splash_attention

  def one_row(row: tuple[jax.Array, ...]) -> jax.Array:
    *arrays, mask = row
    kernel = splash_attention.make_splash_mha_single_device(mask, interpret=interpret)
    # JAX turns this flag into an array, and then branches on it, which `jit` refuses.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
    return kernel(*(x.swapaxes(0, 1) for x in arrays)).swapaxes(0, 1)

  return jax.lax.map(one_row, (queries * queries.shape[-1] ** -0.5, *others))


IMPLEMENTATIONS = {
  "cudnn": Implementation(functools.partial(_dot_product, "cudnn"), 2),
  "splash": Implementation(functools.partial(_splash, False), 128),
  # These two stand in for the others on a CPU.
  "xla": Implementation(functools.partial(_dot_product, "xla"), 2),
  "interpreted splash": Implementation(functools.partial(_splash, True), 128),
}


def attention(
  mesh: Mesh,
  name: str,
  queries: jax.Array,
  blocks: Sequence[tuple[KeyValues, jax.Array]],
) -> jax.Array:
  """`models.attention.attention`, by one of the `IMPLEMENTATIONS`.

  The blocks are concatenated, with a shared block copied for each row. That pays off
  for many queries, not for decoding. Shapes that the kernel does not take, or that
  would be mostly padding, fall back to plain attention.
  """
  kernel, unit = IMPLEMENTATIONS[name]
  batch, length, _, dim = queries.shape
  if dim % 8 or dim > 128 or 2 * length < unit:
    return plain.attention(queries, blocks)

  def padded(x: jax.Array, *axes: int) -> jax.Array:
    return jnp.pad(x, [(0, (i in axes) * (-n % unit)) for i, n in enumerate(x.shape)])

  def joined(parts: Sequence[jax.Array]) -> jax.Array:
    rows = [jnp.repeat(x, batch // len(x), 0).swapaxes(1, 2) for x in parts]
    return padded(jnp.concatenate(rows, 1), 1)

  keys = joined([block.keys for block, _ in blocks])
  values = joined([block.values for block, _ in blocks])
  masks = [jnp.broadcast_to(m, (batch, length, x.keys.shape[2])) for x, m in blocks]
  mask = padded(jnp.concatenate(masks, 2), 1, 2)
  # A query that sees nothing would come out as NaN, so it sees the first key.
  mask = mask.at[..., 0].set(mask[..., 0] | ~mask.any(-1))

  # The kernels want queries and keys split alike, so the key heads decide for both.
  by_head = sharding.named(mesh, keys.shape, ("batch", None, "heads")).spec
  by_row = sharding.named(mesh, keys.shape, ("batch",)).spec
  attend = jax.shard_map(
    kernel,
    mesh=mesh,
    in_specs=(by_head, by_head, by_head, by_row),
    out_specs=by_head,
    check_vma=False,
  )
  return attend(padded(queries, 1), keys, values, mask[:, None])[:, :length]


@functools.cache
def works(name: str) -> bool:
  """Whether a kernel runs on this device, and agrees there with plain attention."""
  rng = np.random.default_rng(0)
  shapes = [(2, 128, 4, 64), (2, 2, 256, 64), (2, 2, 256, 64)]
  arrays = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
  mask = jnp.asarray(rng.random((2, 128, 256)) < 0.1)

  def results(kernel: plain.Kernel) -> np.ndarray:
    def with_gradients(*arrays: jax.Array) -> jax.Array:
      output, pull = jax.vjp(
        lambda q, *kv: kernel(q, [(KeyValues(*kv), mask)]), *arrays
      )
      return jnp.concatenate([x.ravel() for x in (output, *pull(output))])

    return np.asarray(jax.jit(with_gradients)(*arrays), np.float32)

  mesh = sharding.local_mesh()
  want = results(plain.attention)
  try:
    got = results(functools.partial(attention, mesh, name))
    np.testing.assert_allclose(got, want, atol=_TOLERANCE * np.abs(want).max())
  except Exception as error:  # Drivers and compilers each fail in a way of their own.
    cause = " ".join(str(error).split())[:200]
    logging.warning("Using plain attention, since %s fails here: %s", name, cause)
    return False
  return True
