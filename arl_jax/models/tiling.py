"""Lays runs of tokens out in tiles, so that each tile belongs to one run.

A run is an expert's tokens, or one sequence of a packed row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from arl_jax import sharding


class Tiling(NamedTuple):
  """N tokens of R runs in n tiles, of which the first `count` are used.

  Attributes:
    run: `[n]`, each tile's run.
    number: `[n]`, its place among that run's tiles.
    last: `[R]`, each run's last tile.
    lengths: `[R]`, each run's tokens.
    slot: `[N]`, each token's place in all the tiles; past their end if it has none.
    token: `[n, size]`, the token in each place; N if there is none.
  """

  run: jax.Array
  number: jax.Array
  last: jax.Array
  lengths: jax.Array
  slot: jax.Array
  token: jax.Array

  @property
  def used(self) -> jax.Array:
    """The tiles that hold any token."""
    return self.last[-1] + 1

  def gather(self, x: jax.Array) -> jax.Array:
    """`[n, size, ...]` from `[N, ...]`, with zeros in the empty places."""
    tiles = _moved(x, self.token.ravel(), self.slot)
    return tiles.reshape(*self.token.shape, *x.shape[1:])

  def scatter(self, tiles: jax.Array) -> jax.Array:
    """The inverse of `gather`."""
    return _moved(jax.lax.collapse(tiles, 0, 2), self.slot, self.token.ravel())


def tile(
  run: jax.Array, offset: jax.Array, live: Any, runs: int, size: int, multiple: int = 1
) -> Tiling:
  """For `[N]` tokens at these offsets in their runs. n is a `multiple`.

  >>> tile(jnp.array([1, 1, 1, 0]), jnp.array([0, 1, 2, 0]), True, 2, 2).token.tolist()
  [[3, 4], [0, 1], [2, 4]]
  """
  tokens = len(run)
  most = min(tokens, (tokens + runs * (size - 1)) // size)
  most += -most % multiple
  lengths = jnp.zeros(runs, jnp.int32).at[run].add(jnp.int32(live))
  ends = jnp.cumsum(each := -(-lengths // size))
  slot = jnp.where(live, (ends - each)[run] * size + offset, most * size)
  token = jnp.full(most * size, tokens).at[slot].set(jnp.arange(tokens), mode="drop")
  owner = jnp.minimum((jnp.arange(most)[:, None] >= ends).sum(1), runs - 1)
  number = jnp.arange(most) - (ends - each)[owner]
  return Tiling(owner, number, ends - 1, lengths, slot, token.reshape(most, size))


@jax.custom_vjp
def _moved(x: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
  """`x[source]`. With the inverse at hand, its gradient needs no scatter."""
  return x.take(source, 0, mode="fill", fill_value=0)


_moved.defvjp(
  lambda x, *places: (_moved.fun(x, *places), places),
  lambda places, pulled: (_moved.fun(pulled, *places[::-1]), None, None),
)


def each_device(
  mesh: Mesh | None, fn: Callable[..., Any], inputs: Any, outputs: Any
) -> Any:
  """`sharding.each_shard`, also within an engine's data shard, or without a mesh."""
  if mesh is None or not (manual := jax.sharding.get_abstract_mesh().manual_axes):
    return sharding.each_shard(mesh, fn, inputs, outputs) if mesh else fn
  if not (left := {*sharding.AXES} - {*manual}):
    return fn
  specs: Any = {"in_specs": inputs, "out_specs": outputs}
  return jax.shard_map(fn, axis_names=left, check_vma=False, **specs)
