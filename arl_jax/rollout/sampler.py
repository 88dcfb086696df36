"""The device's part of a hosted rollout: the turn, compiled for a few sizes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax import sharding
from arl_jax.models.interface import Params
from arl_jax.policy import vectors
from arl_jax.policy.context import Context, Record, open_context, padding, tokens_of
from arl_jax.policy.menu import Menu
from arl_jax.policy.policy import Policy
from arl_jax.policy.turn import WIDEST_READ, Cue, take_turn
from arl_jax.rollout import keys as batch_keys
from arl_jax.text.binding import Span
from arl_jax.trajectory import Prefixes, Source, Tokens

_SMALLEST = 128


def bucket(size: int, smallest: int = _SMALLEST) -> int:
  """The power of two that holds so much.

  >>> bucket(3), bucket(128), bucket(129), bucket(3, 1)
  (128, 128, 256, 4)
  """
  return max(smallest, 1 << max(size - 1, 0).bit_length())


class Weights(NamedTuple):
  """One version of the policy, in the compute dtype and in buffers of its own."""

  params: Params
  version: int


class Orders(NamedTuple):
  """What the host asks of R rows for one turn.

  Attributes:
    observation: `[R, n]` tokens to append, with -1 at the positions of images.
    pixels: `[R, n, bytes]`, what those hold; `None` if the policy sees none.
    active: `[R]` bool, the rows that play.
    fresh: `[R]` bool, the rows that are emptied first.
    limit: `[R]` int32, the most tokens in each row.
    keys: `[R, 2]` uint32, each episode's key.
    turn: The turn's number.
    asked: `[R]` bool, the rows that are asked for a thought.
    menu: The legal commands, if the policy is held to any.
  """

  observation: Span
  pixels: np.ndarray | None
  active: np.ndarray
  fresh: np.ndarray
  limit: np.ndarray
  keys: np.ndarray
  turn: int
  asked: np.ndarray
  menu: Menu | None


class Written(NamedTuple):
  """What a turn left in R rows: their ids and lengths, and the rest as in `Reply`."""

  ids: Any
  length: Any
  command_start: Any
  command_length: Any
  exhausted: Any
  cut: Any
  bootstrap: Any


class Sampler:
  """Holds a policy's compiled programs. A context stays on the device between them."""

  def __init__(self, policy: Policy):
    self._policy, self._everywhere = policy, sharding.named(policy.mesh)
    self._copy = jax.jit(self._decoding_copy)
    self._open = jax.jit(self._opened, static_argnums=2)
    self._grow = jax.jit(self._grown, static_argnums=1)
    self._turn = jax.jit(self._taken, donate_argnums=1, static_argnums=4)
    self._fetch = jax.jit(lambda x: x, out_shardings=self._everywhere)

  def weights(self, params: Params, version: int) -> Weights:
    """A copy that an update leaves alone."""
    return Weights(self._copy(params), version)

  def open(self, weights: Weights, prefixes: Prefixes, rows_each: int) -> Context:
    """Reads the prefixes. The rows have no room until their first turn."""
    return self._open(weights.params, prefixes, rows_each)

  def turn(
    self, weights: Weights, context: Context, orders: Orders, size: int
  ) -> tuple[Context, Written]:
    """Plays a turn, with room for `size` tokens in a row. It uses up the context."""
    size = max(bucket(size), context.record.tokens.ids.shape[1])
    if size > context.record.tokens.ids.shape[1]:
      context = self._grow(context, size)
    ids, length = orders.observation
    room, images = [(0, 0), (0, size - ids.shape[1]), (0, 0)], 0
    orders = orders._replace(observation=Span(np.pad(ids, room[:2]), length))  # type: ignore[arg-type]
    if orders.pixels is not None:
      images = int((ids < 0).sum(1).max()) // vectors.positions(self._policy)
      orders = orders._replace(pixels=np.pad(orders.pixels, room))
    context, written = self._turn(
      weights.params, context, orders, weights.version, images
    )
    return context, jax.device_get(written)

  def tokens(self, context: Context) -> Tokens:
    """The rows as they stand, on the host."""
    return jax.tree.map(np.array, self._fetch(context.record.tokens))

  def _decoding_copy(self, params: Params) -> Params:
    return self._policy.for_decoding(jax.tree.map(jnp.copy, self._policy.cast(params)))

  def _opened(self, params: Params, prefixes: Prefixes, rows_each: int) -> Context:
    with self._policy.precision():
      return self._placed(open_context(self._policy, params, prefixes, rows_each, 1))

  def _grown(self, context: Context, size: int) -> Context:
    old, cache = context.record.tokens, context.cache
    rows, had = old.ids.shape
    more = padding(self._policy, rows, size - had)
    tokens = jax.tree.map(lambda *x: jnp.concatenate(x, 1), old, more)
    room = [(0, 0)] * 3 + [(0, size - had), (0, 0)]
    cache = cache.replace(rows=jax.tree.map(lambda x: jnp.pad(x, room), cache.rows))
    record = context.record.replace(tokens=tokens)
    return self._placed(context.replace(cache=cache, record=record))

  def _taken(
    self,
    params: Params,
    context: Context,
    orders: Orders,
    version: jax.Array,
    images: int,
  ) -> tuple[Context, Written]:
    cache, record = context.cache, context.record
    context = context.replace(
      cache=cache.replace(length=jnp.where(orders.fresh, 0, cache.length)),
      record=Record(record.tokens, jnp.where(orders.fresh, 0, record.length)),
    )
    keys = jax.random.wrap_key_data(jnp.asarray(orders.keys))
    keys = batch_keys.fold(keys, batch_keys.SAMPLING)
    active, turn = jnp.asarray(orders.active), jnp.asarray(orders.turn)
    with self._policy.precision():
      heard = self._heard(params, orders, images)
      cue = Cue(heard, active, keys, turn, version, orders.menu, orders.asked)
      context, reply = take_turn(
        self._policy, params, context, cue, unread=WIDEST_READ, limit=orders.limit
      )
    written = Written(
      context.record.tokens.ids,
      context.record.length,
      *(getattr(reply, name) for name in Written._fields[2:]),
    )
    written = jax.lax.with_sharding_constraint(written, self._everywhere)
    return self._placed(context), written

  def _heard(self, params: Params, orders: Orders, images: int) -> Record:
    policy, (ids, length) = self._policy, orders.observation
    tokens = tokens_of(policy, ids, Source.OBSERVATION)
    if images:
      tokens = dataclasses.replace(
        tokens.marked(ids < 0, Source.IMAGE),
        ids=jnp.where(ids < 0, vectors.frame(policy)[1], ids),
        pixels=jnp.asarray(orders.pixels),
      )
    return Record(vectors.with_images(policy, params, tokens, images), length)

  def _placed(self, context: Context) -> Context:
    """In one layout, whichever program made it, so that none is compiled twice."""
    constrain = functools.partial(sharding.constrain, self._policy.mesh)
    prefixes, rows = constrain(
      (context.prefixes, context.cache.rows), None, "batch", "heads"
    )
    rest = constrain(
      context.replace(prefixes=None, cache=context.cache.replace(rows=None)), "batch"
    )
    return rest.replace(prefixes=prefixes, cache=rest.cache.replace(rows=rows))
