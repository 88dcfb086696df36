"""Starts a compiled episode's context afresh, as in MEM1 (arXiv:2506.15841)."""

import dataclasses

import jax
import jax.numpy as jnp

from arl_jax.models.interface import Params
from arl_jax.policy.context import Context, Record, catch_up
from arl_jax.policy.policy import Policy
from arl_jax.trajectory import Source

_READ = 8  # What is left to read at the end of a context is mostly a few tokens.


def fresh(context: Context, rows: jax.Array, since: jax.Array) -> Context:
  """The `[R]` marked rows, with only their opening and the turns from `since` on.

  What stays is the very tokens that were written, now marked as observed. A reply
  takes the number of the turn after it, as the observation that follows it has.
  """
  tokens, length = context.record.tokens, context.record.length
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
  return context.replace(
    record=Record(tokens, jnp.where(rows, kept.sum(1), length)),
    cache=context.cache.replace(length=context.cache.length * ~rows),
  )


def latents(
  policy: Policy, params: Params, context: Context, old: jax.Array, rows: jax.Array
) -> jax.Array:
  """`[R, latents, width]`: the marked rows' last hidden state, in place of the oldest.

  It is scaled to a root mean square of 1. No gradient flows back through it.
  """
  if not policy.latents:
    return old
  hidden = catch_up(policy, params, context, rows, _READ).cache.hidden.astype(old.dtype)
  hidden *= jax.lax.rsqrt(jnp.mean(hidden**2, -1, keepdims=True) + 1e-6)
  new = jnp.concatenate([old[:, 1:], hidden[:, None]], 1)
  return jnp.where(rows[:, None, None], new, old)
