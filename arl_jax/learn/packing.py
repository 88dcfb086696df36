"""Packs the real tokens of rows end to end into micro-batches of a fixed size.

A micro-batch is cut into lanes. A row runs on from one lane into the next, so attention
needs only the prefix, a token's own lane, and as many before it as a row can span,
however large the micro-batch. A row lies within one micro-batch. Everything here is for
one shard of the batch.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Placement(NamedTuple):
  """Where each row lies in the stream of all micro-batches.

  Attributes:
    start: `[rows]` int32.
    end: `[rows]` int32.
  """

  start: jax.Array
  end: jax.Array


class Slots(NamedTuple):
  """What one micro-batch holds.

  Attributes:
    row: `[lanes, width]` int32, the row of each slot's token.
    offset: `[lanes, width]` int32, the token's place in that row.
    live: `[lanes, width]` bool; where false, the other two are 0.
  """

  row: jax.Array
  offset: jax.Array
  live: jax.Array


@dataclasses.dataclass(frozen=True)
class Packing:
  """The shape of the micro-batches.

  Attributes:
    lanes: In a micro-batch.
    width: The slots in a lane.
    longest: The most tokens in a row; a micro-batch holds `together` such rows.
    together: Each run of so many rows lies within one micro-batch.
    whole: Whether each row lies within one lane, too.
  """

  lanes: int
  width: int
  longest: int
  together: int = 1
  whole: bool = False

  @classmethod
  def fit(
    cls, tokens: int, rows: int, longest: int, together: int = 1, whole: bool = False
  ) -> "Packing":
    """Micro-batches of about `tokens` slots, evenly full if no row is short."""
    # Narrower lanes waste less attention, but make smaller products and more copies.
    spanned = 1 if whole else min(max(longest // 64, 1), 8)
    runs = rows // together
    batches = math.ceil(runs / max(1, tokens // (together * longest)))
    lanes = spanned * together * math.ceil(runs / batches)
    return cls(lanes, math.ceil(longest / spanned), longest, together, whole)

  @property
  def reach(self) -> int:
    """How many lanes before its own a token's row can lie in."""
    return min(math.ceil((self.longest - 1) / self.width), self.lanes - 1)

  @property
  def size(self) -> int:
    """The slots in a micro-batch."""
    return self.lanes * self.width

  def plan(self, lengths: jax.Array, align: jax.typing.ArrayLike = 1) -> Placement:
    """Lays out rows of these lengths in order, each at a multiple of its `align`.

    >>> packing = Packing(lanes=2, width=4, longest=4)
    >>> packing.plan(jnp.array([3, 3, 3, 1, 0, 2]), jnp.array([1, 1, 1, 4, 1, 1])).start
    Array([ 0,  3,  8, 12, 13, 13], dtype=int32)
    """
    unit = self.width if self.whole else self.size

    def place(
      cursor: jax.Array, row: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
      length, room, align = row
      cursor = _round_up(cursor, align)
      start = jnp.where(cursor % unit + room > unit, _round_up(cursor, unit), cursor)
      return start + length, start

    runs = lengths.reshape(-1, self.together)
    room = jax.lax.cumsum(runs, 1, reverse=True).ravel()  # For the rest of its run.
    rows = lengths, room, jnp.broadcast_to(align, lengths.shape)
    _, start = jax.lax.scan(place, jnp.zeros((), jnp.int32), rows)
    return Placement(start, start + lengths)

  def count(self, plan: Placement) -> jax.Array:
    """How many micro-batches the plan fills."""
    return _round_up(plan.end.max(), self.size) // self.size

  def slots(self, plan: Placement, index: jax.Array) -> Slots:
    """The contents of one micro-batch."""
    place = index * self.size + jnp.arange(self.size).reshape(self.lanes, self.width)
    row = jnp.minimum(jnp.searchsorted(plan.end, place, "right"), len(plan.end) - 1)
    live = (plan.start[row] <= place) & (place < plan.end[row])
    return Slots(row * live, (place - plan.start[row]) * live, live)

  def unpack(
    self, plan: Placement, index: jax.Array, packed: jax.Array, offsets: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """A micro-batch's `[size]` values at `[rows, n]` offsets, and which it has."""
    place = plan.start[:, None] + offsets
    here = (offsets >= 0) & (place < plan.end[:, None]) & (place // self.size == index)
    return jnp.where(here, packed[place % self.size], 0), here


def _round_up(x: jax.Array, unit: jax.typing.ArrayLike) -> jax.Array:
  return -(-x // unit) * unit
