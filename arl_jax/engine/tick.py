"""The device's part of the engine, for one data shard: read tokens, and then sample.

A tick runs the model once on a flat batch of tokens from many sequences, and samples
for those that have caught up. While they only decode, one call runs several ticks.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from arl_jax.engine.paged import Ragged
from arl_jax.models.interface import Params
from arl_jax.sampling.actions import Phase, Progress
from arl_jax.sampling.decoding import TokenBuffer, padding
from arl_jax.sampling.generation import GenerateInputs, NextToken, TurnWriter
from arl_jax.sampling.policy import Policy

WINDOW = 16
"""The most tokens that one call writes to a sequence."""

Attention = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, Ragged], Any]
"""`(queries, keys, values, pool, ragged) -> (output, pool)`, for one layer."""

Choose = Callable[[jax.Array, NextToken], tuple[jax.Array, jax.Array, Any]]
"""As `GenerateInputs.choose`, but first given `Rows.given`, which `place` indexes."""


class Rows(NamedTuple):
  """The R sequences of a tick. `keys` to `given` are as in `Request`.

  Attributes:
    caught_up: `[R]` bool, whether the tick reads the sequence's last token.
    room: `[R]` int32, how many more tokens may be sampled.
    progress: `[R]`, of the reply; all zeros before its first token.
  """

  caught_up: jax.Array
  room: jax.Array
  progress: Progress
  keys: jax.Array
  turn: jax.Array
  asked: jax.Array
  legal: Any
  given: jax.Array


class Batch(NamedTuple):
  """What a call reads.

  Attributes:
    ids: `[N]` int32, the new tokens of all rows, end to end.
    embedded: `[N, width]` vectors and an `[N]` mask, if the policy reads any.
    ragged: Where those tokens belong.
    rows: The replies that are being written.
    ticks: `[1]` int32, the most ticks. Above 1, each row must be decoding.
    version: `[1]` int32, the policy's version.
  """

  ids: jax.Array
  embedded: Any
  ragged: Ragged
  rows: Rows
  ticks: jax.Array
  version: jax.Array


class Written(NamedTuple):
  """What a call did.

  Attributes:
    buffer: `[R, WINDOW]`, the new tokens, without vectors or pixels.
    progress: `[R]`, of the replies.
    read: `[R]` int32, the tokens that are now cached.
    cut, bootstrap: `[R]`, as in `Generation`.
    ticks: `[1]` int32, how many ran.
  """

  buffer: TokenBuffer
  progress: Progress
  read: jax.Array
  cut: jax.Array
  bootstrap: jax.Array
  ticks: jax.Array


class _Writer(TurnWriter):
  """Writes to a window. Forced tokens that do not fit are left to a later call."""

  def forced(self, buffer: TokenBuffer, progress: Progress) -> jax.Array:
    return super().forced(buffer, progress) & (buffer.length < WINDOW)


@dataclasses.dataclass(frozen=True)
class Tick:
  """`tick(weights, pool, batch) -> (pool, written)`, a pure function."""

  policy: Policy
  layers: int
  attention: Attention
  choose: Choose | None = None

  def __call__(
    self, params: Params, pool: jax.Array, batch: Batch
  ) -> tuple[jax.Array, Written]:
    policy, rows, count = self.policy, batch.rows, len(batch.ragged.new)
    plain = dataclasses.replace(policy, reads_vectors=False, image_size=0)
    zeros, head = jnp.zeros(count, jnp.int32), policy.head(params)
    empty = TokenBuffer(padding(plain, count, WINDOW), zeros)
    keys = jax.random.wrap_key_data(rows.keys)
    inputs = GenerateInputs(
      empty, rows.caught_up, keys, rows.turn, batch.version[0], rows.legal, rows.asked
    )
    if self.choose:
      inputs = inputs._replace(choose=functools.partial(self._chosen, rows))
    writer = _Writer(plain, inputs, empty, rows.room)
    start = jax.vmap(policy.actions.start)(rows.caught_up, rows.asked)
    begun = rows.caught_up & (rows.progress.written > 0)
    progress = optax.tree.where(begun, rows.progress, start)

    def tick(carry: Any) -> Any:
      pool, ids, ragged, going, before = carry
      hidden, pool = self._forward(params, pool, ids, batch.embedded, ragged)
      buffer, progress = before.buffer, before.progress
      acting = going & ~writer.forced(buffer, progress)
      buffer, progress, new, full = writer.sample(
        params, head, hidden, buffer, progress, acting
      )
      after = Written(
        buffer,
        progress,
        read=ragged.start + ragged.new,
        cut=before.cut | full,
        bootstrap=jnp.where(full, new.value[:, 0], before.bootstrap),
        ticks=before.ticks + 1,
      )
      # A row that has ended, or has forced tokens to read, repeats its last token.
      going = acting & (progress.phase != Phase.DONE)
      going &= buffer.length == before.buffer.length + 1
      ids = ids.at[:count].set(jnp.where(going, new.ids[:, 0], ids[:count]))
      return pool, ids, ragged._replace(start=ragged.start + going), going, after

    def goes_on(carry: Any) -> jax.Array:
      """Until an eighth of the rows wait for the host."""
      going, done = carry[3].sum(), carry[4].ticks[0]
      enough = 8 * going > 7 * rows.caught_up.sum()
      return (done < batch.ticks[0]) & ((done == 0) | enough)

    nothing = Written(empty, progress, zeros, zeros > 0, jnp.zeros(count), zeros[:1])
    carry = pool, batch.ids, batch.ragged, rows.caught_up, nothing
    with policy.precision():
      pool, *_, written = jax.lax.while_loop(goes_on, tick, carry)
    return pool, written

  def _chosen(self, rows: Rows, token: NextToken) -> Any:
    assert self.choose
    place = token.place - rows.progress.written
    return self.choose(rows.given, token._replace(place=place))

  def _forward(
    self, params: Params, pool: jax.Array, ids: jax.Array, embedded: Any, ragged: Ragged
  ) -> tuple[jax.Array, jax.Array]:
    """The hidden state at each row's last token, and the pool with the new keys."""
    # Passing the pool through `hidden` would copy each layer's part out and back.
    model, shared = self.policy.model, jax.new_ref(pool)

    def attend(
      queries: jax.Array, keys: jax.Array, values: jax.Array, layer: Any
    ) -> Any:
      own = ragged._replace(table=ragged.table + layer * (len(pool) // self.layers))
      scaled = queries[0] * queries.shape[-1] ** -0.5
      output, shared[...] = self.attention(scaled, keys[0], values[0], shared[...], own)
      return output[None], None

    positions = jnp.minimum(ragged.spread(len(ids))[1], model.max_positions - 1)
    more: dict[str, Any] = {}
    if embedded is not None:
      more["embedded"] = embedded[0][None].astype(self.policy.dtype), embedded[1][None]
    inputs = ids[None], positions[None], attend, jnp.arange(self.layers)
    hidden, _ = model.hidden(params["model"], *inputs, **more)
    return hidden[0, jnp.maximum(jnp.cumsum(ragged.new) - 1, 0)], jax.freeze(shared)
