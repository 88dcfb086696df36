"""A replay buffer: a ring of the last few steps' groups."""

from typing import Any

import jax
import jax.numpy as jnp

from arl_jax import sharding
from arl_jax.config.root import Config
from arl_jax.learn import groups
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.learn.objective import Batch
from arl_jax.trajectory import Trajectory

_CREDIT = "advantage", "value_target", "valued"


class Replay(StepHook):
  """Adds `algo.replay_groups` earlier groups, with their advantages, to each batch."""

  name, stream = "replay", 2

  def __init__(self, config: Config, mesh: jax.sharding.Mesh):
    super().__init__(config)
    self._mesh = mesh

  def init(self, blank: Trajectory) -> Any:
    zeros = blank.rows.tokens.log_prob
    batch = Batch(blank.prefixes, blank.rows.tokens, zeros, zeros, zeros > 0, zeros)
    return empty(_as_stored(batch), self.config.algo.replay_steps)

  def before_update(self, context: HookContext, batch: Batch) -> Batch:
    algo, count = self.config.algo, len(batch.prefixes.length)
    size, written = algo.replay_steps * count, context.step * count
    prefixes, rows = draw(context.state, context.key, algo.replay_groups, size, written)
    credit = (rows["credit"][x] for x in _CREDIT)
    earlier = Batch(prefixes, rows["tokens"], *credit, rows["reference"])  # type: ignore
    context.state = store(context.state, _as_stored(batch), context.step)
    return sharding.constrain(self._mesh, groups.join(batch, earlier), "batch")


def _as_stored(batch: Batch) -> Any:
  """A batch under the names that checkpoints have for its arrays."""
  credit = dict(zip(_CREDIT, batch[2:5], strict=True))
  rows = {"tokens": batch.tokens, "credit": credit, "reference": batch.ref_log_probs}
  return batch.prefixes, rows


def empty(batch: Any, steps: int) -> Any:
  """Room for so many batches of these shapes. A zeroed group has nothing to train."""
  return jax.tree.map(
    lambda x: jnp.zeros((steps * x.shape[0], *x.shape[1:]), x.dtype), batch
  )


def draw(ring: Any, key: jax.Array, count: int, size: int, written: jax.Array) -> Any:
  """`count` different groups of a ring of `size`, to which so many were `written`.

  Empty groups are drawn only if there are too few others.
  """
  is_empty = jnp.arange(size) >= written
  order = jnp.argsort(jax.random.uniform(key, (size,)) + 2 * is_empty)
  return groups.take(ring, size, order[:count])


def store(ring: Any, batch: Any, step: jax.Array) -> Any:
  """The ring, with this step's batch in the place of the oldest."""

  def write(old: jax.Array, new: jax.Array) -> jax.Array:
    start = step % (len(old) // len(new)) * len(new)
    return jax.lax.dynamic_update_slice_in_dim(old, new, start, 0)

  return jax.tree.map(write, ring, batch)
