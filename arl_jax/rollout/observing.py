"""Puts an image, and latents, at the end of a message."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.models.interface import Params
from arl_jax.policy import vectors
from arl_jax.policy.context import Record, padding, tokens_of
from arl_jax.policy.policy import Policy
from arl_jax.text.binding import Span
from arl_jax.trajectory import Source, Tokens


def observed(
  policy: Policy,
  params: Params,
  span: Span,
  close: Sequence[int],
  images: jax.Array | None,
  latents: jax.Array,
  carried: jax.Array,
) -> Record:
  """What R rows read next.

  Args:
    policy: The agent.
    params: Its weights.
    span: The message, which ends with `close`.
    close: The tokens between a message and the reply.
    images: `[R, side, side, 3]`, if the policy sees any.
    latents: `[R, latents, width]`.
    carried: `[R]` bool, the rows that get those.
  """
  rows, size = span.ids.shape
  message = tokens_of(policy, span.ids, Source.OBSERVATION)
  if message.vector is None:
    return Record(message, span.length)

  def fixed(ids: Sequence[int], source: Source = Source.OBSERVATION) -> Tokens:
    return tokens_of(policy, jnp.tile(jnp.array(ids, jnp.int32), (rows, 1)), source)

  parts: list[tuple[Tokens, Any]] = [(message, span.length - len(close))]
  if images is not None:
    before, placeholder, after = vectors.frame(policy)
    image = fixed([placeholder] * vectors.positions(policy), Source.IMAGE)
    image = dataclasses.replace(image, pixels=vectors.dealt(policy, images))
    image = vectors.with_images(policy, params, image, 1)
    parts += [(x, x.ids.shape[1]) for x in (fixed(before), image, fixed(after))]
  if policy.latents:
    places = policy.actions.chat.vocabulary.encode("_")[:1] * policy.latents
    latent = dataclasses.replace(fixed(places, Source.LATENT), vector=latents)
    parts.append((latent, carried * policy.latents))
  size += vectors.image_length(policy) + policy.latents
  record = Record(padding(policy, rows, size), jnp.zeros(rows, jnp.int32))
  for tokens, count in [*parts, (fixed(close), len(close))]:
    record = record.append(tokens, jnp.broadcast_to(count, rows))
  return record
