"""Positions at which the model reads a vector in place of a token: images and latents.

An image's bytes are split over its positions, so they follow its tokens into a new
context, a minibatch or a replay buffer, and need no table of their own.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.models.interface import Embedded, Params
from arl_jax.sampling.policy import Policy
from arl_jax.trajectory import Source, Tokens


def is_vector(source: jax.Array) -> jax.Array:
  """Where the model reads a vector."""
  return (source == Source.IMAGE) | (source == Source.LATENT)


def positions(policy: Policy) -> int:
  """How many positions an image takes."""
  assert policy.model.vision is not None
  return policy.model.vision.tokens


def frame(policy: Policy) -> tuple[list[int], int, list[int]]:
  """The ids before an image, the id at each of its positions, and the ids after it."""
  return policy.model.image_frame(policy.actions.chat.vocabulary)


def image_length(policy: Policy) -> int:
  """The positions that an image takes with its frame; 0 if the policy sees none."""
  if not policy.image_size:
    return 0
  before, _, after = frame(policy)
  return len(before) + positions(policy) + len(after)


def blank(policy: Policy, shape: tuple[int, ...], numpy: Any = jnp) -> Any:
  """Zeros for the optional fields of `Tokens` that a policy's rows have, by name."""
  fields = {}
  if policy.reads_vectors:
    fields["vector"] = numpy.zeros((*shape, policy.width), jnp.float32)
  if policy.image_size:
    fields["pixels"] = numpy.zeros((*shape, _bytes_each(policy)), jnp.uint8)
  return fields


def split_pixels(policy: Policy, images: Any) -> Any:
  """`[..., positions, n]` from `[..., side, side, 3]` images, in NumPy or JAX."""
  numpy, lead = images.__array_namespace__(), images.shape[:-3]
  flat, size = images.reshape(*lead, -1), positions(policy) * _bytes_each(policy)
  flat = numpy.pad(flat, [(0, 0)] * len(lead) + [(0, size - flat.shape[-1])])
  return flat.reshape(*lead, positions(policy), -1)


def with_images(policy: Policy, params: Params, tokens: Tokens, most: int) -> Tokens:
  """`[B, T]` tokens, with the vectors of their images computed from the pixels.

  Each of the B sequences must hold only whole images, and at most `most` of them.
  """
  if tokens.pixels is None or tokens.vector is None or not most:
    return tokens
  here, side, pixels = tokens.source == Source.IMAGE, policy.image_size, tokens.pixels
  order = jnp.argsort(~here)[:, : most * positions(policy)]
  flat = jnp.take_along_axis(pixels, order[..., None], 1).reshape(len(here) * most, -1)
  images = flat[:, : 3 * side**2].reshape(-1, side, side, 3)
  encoded = policy.model.see(params["model"], images).reshape(*order.shape, -1)
  rank = (jnp.cumsum(here, 1) - 1).clip(0)[..., None]
  encoded = jnp.take_along_axis(encoded, rank, 1, mode="clip")
  vector = jnp.where(here[..., None], encoded.astype(jnp.float32), tokens.vector)
  return dataclasses.replace(tokens, vector=vector)


def embedded(policy: Policy, params: Params, tokens: Tokens) -> Embedded:
  """The input embeddings of `[B, T]` packed tokens. Images are encoded again."""
  size, each = tokens.ids.shape[1], image_length(policy)
  # After each image come at least the end of its message and a token of a reply.
  most = min(size // (each + 2) + 1, size // max(each, 1))
  tokens = with_images(policy, params, tokens, most)
  assert tokens.vector is not None
  return tokens.vector, is_vector(tokens.source)


def _bytes_each(policy: Policy) -> int:
  return -(-3 * policy.image_size**2 // positions(policy))
