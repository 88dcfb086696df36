"""Packs the real tokens of rows end to end into micro-batches of a fixed size.

A row lies within one micro-batch. Everything here is for one shard of the batch.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Placement(NamedTuple):
  """Where rows lie in the stream of all micro-batches; `[rows]` int32 each.

  `order` lists the rows as they come in that stream.
  """

  start: jax.Array
  end: jax.Array
  order: jax.Array


class Slots(NamedTuple):
  """What one micro-batch holds.

  Attributes:
    row: `[size]` int32, the row of each slot's token.
    offset: `[size]` int32, the token's place in that row.
    live: `[size]` bool; where false, the other two are 0.
  """

  row: jax.Array
  offset: jax.Array
  live: jax.Array

  @property
  def first(self) -> jax.Array:
    """The slot at which each token's row begins; for an empty slot, the next one."""
    return jnp.arange(self.row.shape[-1]) - self.offset + ~self.live


@dataclasses.dataclass(frozen=True)
class Packing:
  """Micro-batches of `size` slots. Each run of `together` rows lies within one."""

  size: int
  together: int = 1

  @classmethod
  def fit(cls, tokens: int, rows: int, longest: int, together: int = 1) -> "Packing":
    """Micro-batches of about `tokens` slots, evenly full if no row is short."""
    runs = rows // together
    batches = math.ceil(runs / max(1, tokens // (together * longest)))
    return cls(together * longest * math.ceil(runs / batches), together)

  def plan(self, lengths: jax.Array, kinds: Any = 0) -> Placement:
    """First-fit decreasing. A micro-batch has rows of one kind, and kinds are in order.

    >>> Packing(8).plan(jnp.array([3, 6, 5, 2, 1]), jnp.array([0, 0, 0, 0, 1])).start
    Array([ 8,  0, 11,  6, 16], dtype=int32)
    """
    runs = lengths.reshape(-1, self.together).sum(1)
    kinds = jnp.broadcast_to(kinds, lengths.shape)[:: self.together]

    def place(batches: Any, run: jax.Array) -> Any:
      (used, owner), length, kind = batches, runs[run], kinds[run]
      fits = (used == 0) | ((owner == kind) & (used + length <= self.size))
      at = jnp.argmax(fits) * (length > 0)
      return (used.at[at].add(length), owner.at[at].max(kind * (length > 0))), at

    turns, zeros = jnp.lexsort((-runs, kinds)), jnp.zeros(len(runs), jnp.int32)
    (used, _), chosen = jax.lax.scan(place, (zeros, zeros), turns)
    batch = zeros.at[turns].set(chosen).repeat(self.together)
    # In a micro-batch the rows keep their order, so those of one prefix are neighbours.
    order = jnp.argsort(batch)
    unused = jnp.cumsum(self.size - used) - (self.size - used)
    end = lengths.at[order].set(jnp.cumsum(lengths[order])) + unused[batch]
    return Placement(end - lengths, end, order)

  def count(self, plan: Placement) -> jax.Array:
    """How many micro-batches the plan fills."""
    return -(-plan.end.max() // self.size)

  def slots(self, plan: Placement, index: jax.Array) -> Slots:
    """The contents of one micro-batch."""
    place = index * self.size + jnp.arange(self.size)
    rank = jnp.searchsorted(plan.end[plan.order], place, "right")
    row = plan.order[jnp.minimum(rank, len(plan.end) - 1)]
    live = (plan.start[row] <= place) & (place < plan.end[row])
    return Slots(row * live, (place - plan.start[row]) * live, live)

  def unpack(
    self, plan: Placement, index: jax.Array, packed: jax.Array, offsets: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """A micro-batch's `[size]` values at `[rows, n]` offsets, and which it has."""
    place = plan.start[:, None] + offsets
    here = (offsets >= 0) & (place < plan.end[:, None]) & (place // self.size == index)
    return jnp.where(here, packed[place % self.size], 0), here
