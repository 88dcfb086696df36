"""Starts a compiled episode's context afresh, as in MEM1 (arXiv:2506.15841)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.rollout.actor import ActorParams, ActorState
from arl_jax.rollout.extending import InputHook
from arl_jax.sampling.decoding import DecodeState, TokenBuffer, prefill
from arl_jax.sampling.generation import GenerateInputs
from arl_jax.trajectory import Source

_PREFILL_CHUNK = 8  # At the end of a context, mostly a few tokens await prefill.


class Forgetting(InputHook):
  """Begins a new row every `forget_every` turns, and when the environment asks.

  It carries the turn at which the row began, and `[N, latents, width]` latents: the
  last hidden states of the earlier rows, oldest first.
  """

  def init(self, count: int) -> Any:
    shape = count, self.config.memory.latents, self.policy.width
    return jnp.zeros(count, jnp.int32), jnp.zeros(shape)

  def __call__(
    self, params: ActorParams, state: ActorState, inputs: GenerateInputs
  ) -> tuple[ActorState, GenerateInputs]:
    policy = self.policy
    config = self.config.memory
    began, latents = state.carried["Forgetting"]
    full = (config.forget_every > 0) & (state.turn - began >= config.forget_every)
    closes = jax.vmap(self.env.scene)(state.env.world).closes
    due = inputs.active & (state.turn > began) & (closes | full)
    began, row = jnp.where(due, state.turn, began), state.row + due
    if config.latents:
      latents = self._pushed(params, state.decode, latents, due)
      ids = policy.actions.chat.vocabulary.encode("_")[:1] * config.latents
      tokens = self.repeated(ids, len(due), Source.LATENT)
      count = ((state.turn == began) & (row > 0)) * config.latents
      part = dataclasses.replace(tokens, vector=latents), count
      inputs = self.inserted(inputs, part)
    decode = _forget(state.decode, due, state.turn - config.kept_turns)
    carried = state.carried | {"Forgetting": (began, latents)}
    return state._replace(decode=decode, row=row, carried=carried), inputs

  def _pushed(
    self, params: ActorParams, decode: DecodeState, old: jax.Array, rows: jax.Array
  ) -> jax.Array:
    """The latents, with the marked rows' last hidden state in place of the oldest.

    That state is scaled to a root mean square of 1. No gradient flows back through it.
    """
    decode = decode.replace(prefixes=params.prefixes)
    decode = prefill(self.policy, params.weights, decode, rows, _PREFILL_CHUNK)
    hidden = decode.cache.hidden.astype(old.dtype)
    hidden *= jax.lax.rsqrt(jnp.mean(hidden**2, -1, keepdims=True) + 1e-6)
    new = jnp.concatenate([old[:, 1:], hidden[:, None]], 1)
    return jnp.where(rows[:, None, None], new, old)


def _forget(decode: DecodeState, rows: jax.Array, since: jax.Array) -> DecodeState:
  """The `[R]` marked rows, with only their opening and the turns from `since` on.

  The kept tokens are those that were written, now marked as observed. A reply
  takes the number of the turn after it, as the observation that follows it has.
  """
  tokens, length = decode.buffer.tokens, decode.buffer.length
  place = jnp.arange(tokens.ids.shape[1])
  turn = tokens.turn + tokens.said
  kept = ((turn == 0) | (turn > since[:, None])) & (tokens.source != Source.LATENT)
  kept &= place < length[:, None]
  said = tokens.said & rows[:, None]
  tokens = dataclasses.replace(
    tokens.marked(said, Source.OBSERVATION),
    turn=tokens.turn + said,
    **{x: getattr(tokens, x) * ~said for x in ("log_prob", "value", "version")},
  )
  order = jnp.where(rows[:, None], jnp.argsort(~kept), place)
  tokens = jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], order], tokens)
  return decode.replace(
    buffer=TokenBuffer(tokens, jnp.where(rows, kept.sum(1), length)),
    cache=decode.cache.replace(length=decode.cache.length * ~rows),
  )
