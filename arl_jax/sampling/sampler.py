"""The device's part of a hosted rollout: the turn, compiled for a few sizes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax import sharding
from arl_jax.models.interface import Params
from arl_jax.sampling import decoding, vectors
from arl_jax.sampling import keys as batch_keys
from arl_jax.sampling.decoding import DecodeState, TokenBuffer, open_rows, tokens_of
from arl_jax.sampling.generation import MAX_PREFILL_CHUNK, GenerateInputs, generate
from arl_jax.sampling.policy import Policy
from arl_jax.sampling.trie import TokenTrie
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


class TurnRequest(NamedTuple):
  """What the host asks of R rows for one turn.

  Attributes:
    observation: `[R, n]` tokens to append, with -1 at the positions of images.
    pixels: `[R, n, bytes]`, what those hold; `None` if the policy sees none.
    active: `[R]` bool, the rows that play.
    fresh: `[R]` bool, the rows that are emptied first.
    limit: `[R]` int32, the most tokens in each row.
    keys: `[R, 2]` uint32, each episode's key.
    turn, asked: As in `GenerateInputs`.
    trie: The legal commands, if the policy is held to any.
    choose: As in `GenerateInputs`, but a `jax.tree_util.Partial`.
  """

  observation: Span
  pixels: np.ndarray | None
  active: np.ndarray
  fresh: np.ndarray
  limit: np.ndarray
  keys: np.ndarray
  turn: int
  asked: np.ndarray
  trie: TokenTrie | None
  choose: Any = None


class TurnResult(NamedTuple):
  """R rows' ids and lengths after a turn, and the rest as in `Generation`."""

  ids: Any
  length: Any
  command_start: Any
  command_length: Any
  exhausted: Any
  cut: Any
  bootstrap: Any


class Sampler:
  """A policy's jitted programs. The decode state stays on the device between calls."""

  def __init__(self, policy: Policy):
    self._policy, self._everywhere = policy, sharding.named(policy.mesh)
    self._copy = jax.jit(self._decoding_copy)
    self._open = jax.jit(self._opened, static_argnums=2)
    self._grow = jax.jit(self._grown, static_argnums=1)
    self._turn = jax.jit(self._generated, donate_argnums=1, static_argnums=4)
    self._fetch = jax.jit(lambda x: x, out_shardings=self._everywhere)

  def weights(self, params: Params, version: int) -> Weights:
    """A copy of the weights, which an update that donates them leaves alone."""
    return Weights(self._copy(params), version)

  def open(self, weights: Weights, prefixes: Prefixes, rows_each: int) -> DecodeState:
    """Prefills the prefixes. The rows have no room until their first turn."""
    return self._open(weights.params, prefixes, rows_each)

  def turn(
    self, weights: Weights, state: DecodeState, request: TurnRequest, size: int
  ) -> tuple[DecodeState, TurnResult]:
    """Plays a turn, with room for `size` tokens in a row. It donates the state."""
    size = max(bucket(size), state.buffer.tokens.ids.shape[1])
    if size > state.buffer.tokens.ids.shape[1]:
      state = self._grow(state, size)
    ids, length = request.observation
    room, images = [(0, 0), (0, size - ids.shape[1]), (0, 0)], 0
    request = request._replace(observation=Span(np.pad(ids, room[:2]), length))  # type: ignore[arg-type]
    if request.pixels is not None:
      images = int((ids < 0).sum(1).max()) // vectors.positions(self._policy)
      request = request._replace(pixels=np.pad(request.pixels, room))
    state, result = self._turn(weights.params, state, request, weights.version, images)
    return state, jax.device_get(result)

  def tokens(self, state: DecodeState) -> Tokens:
    """The rows as they stand, on the host."""
    return jax.tree.map(np.array, self._fetch(state.buffer.tokens))

  def _decoding_copy(self, params: Params) -> Params:
    return self._policy.for_decoding(jax.tree.map(jnp.copy, self._policy.cast(params)))

  def _opened(self, params: Params, prefixes: Prefixes, rows_each: int) -> DecodeState:
    with self._policy.precision():
      return self._placed(open_rows(self._policy, params, prefixes, rows_each, 1))

  def _grown(self, state: DecodeState, size: int) -> DecodeState:
    old, cache = state.buffer.tokens, state.cache
    rows, had = old.ids.shape
    more = decoding.padding(self._policy, rows, size - had)
    tokens = jax.tree.map(lambda *x: jnp.concatenate(x, 1), old, more)
    room = [(0, 0)] * 3 + [(0, size - had), (0, 0)]
    cache = cache.replace(rows=jax.tree.map(lambda x: jnp.pad(x, room), cache.rows))
    buffer = state.buffer.replace(tokens=tokens)
    return self._placed(state.replace(cache=cache, buffer=buffer))

  def _generated(
    self,
    params: Params,
    state: DecodeState,
    request: TurnRequest,
    version: jax.Array,
    images: int,
  ) -> tuple[DecodeState, TurnResult]:
    cache, buffer = state.cache, state.buffer
    state = state.replace(
      cache=cache.replace(length=jnp.where(request.fresh, 0, cache.length)),
      buffer=TokenBuffer(buffer.tokens, jnp.where(request.fresh, 0, buffer.length)),
    )
    keys = jax.random.wrap_key_data(jnp.asarray(request.keys))
    keys = batch_keys.fold(keys, batch_keys.SAMPLING)
    rows = jnp.asarray(request.active), keys, jnp.asarray(request.turn), version
    with self._policy.precision():
      observation = self._observation(params, request, images)
      inputs = GenerateInputs(
        observation, *rows, request.trie, request.asked, request.choose
      )
      state, reply = generate(
        self._policy, params, state, inputs, MAX_PREFILL_CHUNK, request.limit
      )
    result = TurnResult(
      state.buffer.tokens.ids,
      state.buffer.length,
      *(getattr(reply, name) for name in TurnResult._fields[2:]),
    )
    result = jax.lax.with_sharding_constraint(result, self._everywhere)
    return self._placed(state), result

  def _observation(
    self, params: Params, request: TurnRequest, images: int
  ) -> TokenBuffer:
    policy, (ids, length) = self._policy, request.observation
    tokens = tokens_of(policy, ids, Source.OBSERVATION)
    if images:
      tokens = dataclasses.replace(
        tokens.marked(ids < 0, Source.IMAGE),
        ids=jnp.where(ids < 0, vectors.frame(policy)[1], ids),
        pixels=jnp.asarray(request.pixels),
      )
    return TokenBuffer(vectors.with_images(policy, params, tokens, images), length)

  def _placed(self, state: DecodeState) -> DecodeState:
    """In one layout, whichever program made it, so that none is compiled twice."""
    constrain = functools.partial(sharding.constrain, self._policy.mesh)
    prefixes, rows = constrain(
      (state.prefixes, state.cache.rows), None, "batch", "heads"
    )
    rest = constrain(
      state.replace(prefixes=None, cache=state.cache.replace(rows=None)), "batch"
    )
    return rest.replace(prefixes=prefixes, cache=rest.cache.replace(rows=rows))
