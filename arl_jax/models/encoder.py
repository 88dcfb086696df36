"""The image encoder's arithmetic, as Flax modules."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from arl_jax.models import attention, modules, network, products
from arl_jax.models.architecture import Architecture
from arl_jax.models.modules import Options, Projection
from arl_jax.models.vision import Vision


def pixels(images: jax.Array, size: int) -> jax.Array:
  """`[B, size, size, 3]` float32 in [-1, 1], from `[B, H, W, 3]` uint8."""
  x = jnp.asarray(images, jnp.float32)
  if x.shape[1:3] != (size, size):
    x = jax.image.resize(x, (len(x), size, size, 3), "lanczos3").clip(0, 255)
  return x / 127.5 - 1


def _tiles(grid: jax.Array, side: int) -> jax.Array:
  """`[B, H, W, C]` as `[B, H / side * W / side, side, side, C]`, row by row."""
  batch, height, width, channels = grid.shape
  x = grid.reshape(batch, height // side, side, width // side, side, channels)
  return x.swapaxes(2, 3).reshape(batch, -1, side, side, channels)


def _norm(vision: Vision, name: str, x: jax.Array) -> jax.Array:
  return nn.LayerNorm(
    vision.norm_epsilon, dtype=jnp.float32, use_fast_variance=False, name=name
  )(x)


def _project(name: str, x: jax.Array, *outputs: int) -> jax.Array:
  return Projection(outputs, True, Options(), name=name)(x, jnp.int32(0))


class Layer(nn.Module):
  """Attention among all patches, then an MLP, each added to a float32 stream."""

  vision: Vision

  @nn.compact
  def __call__(self, stream: jax.Array) -> tuple[jax.Array, None]:
    v = self.vision
    x = _norm(v, "attention_norm", stream)
    queries, keys, values = (
      _project(name, x, v.heads, v.width // v.heads)
      for name in ("query", "key", "value")
    )
    everything = attention.entry(keys, values), jnp.ones((1, 1, 1), bool)
    stream += _project("output", attention.attention(queries, [everything]), v.width)

    x = _project("up", _norm(v, "mlp_norm", stream), v.mlp_width)
    return stream + _project("down", nn.gelu(x, approximate=True), v.width), None


class Encoder(nn.Module):
  """`[B, size, size, 3]` pixels to `[B, tokens, width]` vectors for the decoder."""

  vision: Vision
  decoder: Architecture
  options: Options

  @nn.compact
  def __call__(self, image: jax.Array) -> jax.Array:
    v, side = self.vision, self.vision.size // self.vision.patch
    patches = jnp.moveaxis(_tiles(image, v.patch), -1, 2)  # As in a convolution.
    stream = self._embed("patches", patches, v.width, 1.0).astype(jnp.float32)
    stream += self.param("patch_bias", nn.initializers.zeros, (v.width,), jnp.float32)
    small = nn.initializers.normal(v.width**-0.5)
    stream += self.param("positions", small, (side**2, v.width), jnp.float32)
    if v.layers:
      stream, _ = nn.scan(
        modules.recomputed(Layer, self.options),
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=v.layers,
        check_constancy_invariants=False,
      )(v, name="layers")(stream)

    grid = _norm(v, "norm", stream).reshape(len(image), side, side, v.width)
    merged = _tiles(grid, v.merge).reshape(len(image), v.tokens, -1)
    scale = network.embedding_scale(self.decoder)
    return self._embed("connector", merged, self.decoder.width, scale)

  @nn.nowrap
  def _embed(self, name: str, x: jax.Array, width: int, scale: float) -> jax.Array:
    """A linear map from `[B, T, *inputs]`, initialised with a gain of `scale`."""
    init = nn.initializers.normal(scale / math.sqrt(math.prod(x.shape[2:])))
    weight = self.param(name, init, (width, *x.shape[2:]), jnp.float32)
    x = x.reshape(*x.shape[:2], -1).astype(weight.dtype)
    return products.project(x, weight.reshape(width, -1), weight.dtype)
