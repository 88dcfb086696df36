"""The devices that an engine runs on, and how arrays get there and back."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from arl_jax import sharding
from arl_jax.sampling.policy import Policy


class Placement:
  """A mesh of data shards, each of which has a whole copy of the weights.

  Attributes:
    alone: Whether this host has an engine of its own. If one copy of the weights spans
      hosts, they run one together, and must make the same calls in the same order.
    mesh: The engine's devices.
    shards: How many data shards it has. Weights that stay split make one of them all.
  """

  def __init__(self, policy: Policy):
    copies = policy.mesh.devices.reshape(-1, policy.mesh.shape["tensor"])
    hosts = np.vectorize(lambda device: device.process_index)(copies)
    spans = bool((hosts != hosts[:, :1]).any()) or policy.gathers
    self.alone = not spans or jax.process_count() == 1
    if self.alone:
      copies = copies[hosts[:, 0] == jax.process_index()]
    self.mesh = Mesh(copies[:, None], sharding.AXES, policy.mesh.axis_types)
    self.shards = len(copies)
    if policy.gathers:
      self.mesh, self.shards = policy.mesh, 1
    self._spec = jax.P("data" if self.shards > 1 else None)
    self._split = NamedSharding(self.mesh, self._spec)
    self.everywhere = sharding.named(self.mesh)

  def pool(self, kv_heads: int) -> NamedSharding:
    """How a pool is split: by shard, and by head."""
    return NamedSharding(self.mesh, jax.P(*self._spec, self._heads(kv_heads)))

  def each_shard(self, tick: Callable[..., Any]) -> Callable[..., Any]:
    """`tick(weights, *arrays)` on each data shard, so that none waits for another."""
    if self.shards == 1:
      return tick
    manual = {x for x in sharding.AXES if x != "tensor" or self.mesh.shape[x] == 1}
    specs: Any = {
      "in_specs": (jax.P(), self._spec, self._spec),
      "out_specs": self._spec,
    }
    return jax.shard_map(
      tick, mesh=self.mesh, axis_names=manual, check_vma=False, **specs
    )

  def each_head(self, attention: Callable[..., Any], kv_heads: int) -> Any:
    """A tick's `Attention`, run by each device of a shard on its own heads."""
    if self.mesh.size == self.shards:
      return attention
    split = jax.P(None, self._heads(kv_heads))
    where: Any = {"axis_names": {"tensor"}} if self.shards > 1 else {"mesh": self.mesh}
    inputs, outputs = (split, split, split, split, jax.P()), (split, split)
    return jax.shard_map(
      attention, in_specs=inputs, out_specs=outputs, check_vma=False, **where
    )

  def outputs(self) -> NamedSharding:
    """How a tick's results are split, so that this host can read them all."""
    return self._split if self.alone else self.everywhere

  def inputs(self, tree: Any) -> Any:
    """NumPy arrays, with their shards end to end, on the devices."""
    if self.mesh.size == 1:
      return tree
    return jax.tree.map(
      lambda x: jax.make_array_from_callback(x.shape, self._split, x.__getitem__), tree
    )

  def own(self, x: jax.Array) -> jax.Array:
    """A weight on the policy's mesh, as one on the engine's. Nothing is copied."""
    assert isinstance(x.sharding, NamedSharding)
    place = NamedSharding(self.mesh, x.sharding.spec)
    parts = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, place, parts)

  def _heads(self, kv_heads: int) -> str | None:
    return None if kv_heads % self.mesh.shape["tensor"] else "tensor"
