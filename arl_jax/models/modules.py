"""The Flax modules that layers are built from, and how they are trained."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from arl_jax.models import attention, checks, products, segments

UNSTACKED = "unstacked"
"""An optional collection that holds each stacked kernel as a tuple of matrices."""

_PROJECTED, ROUTED = "projected", "routed"


@dataclasses.dataclass(frozen=True)
class Options:
  """Gradient checkpointing, LoRA and frozen layers.

  Attributes:
    remat: Gradient checkpointing: keep only each layer's input for the backward pass.
    lora_rank: Above 0, only adapters of this rank are trained (arXiv:2106.09685).
    lora_alpha: An adapter's output is multiplied by `lora_alpha / lora_rank`.
    frozen_layers: Above 0, the embedding, any image encoder and this many of the
      lowest layers are not trained, and the backward pass ends above them.
  """

  remat: bool = False
  lora_rank: int = 0
  lora_alpha: float = 16.0
  frozen_layers: int = 0

  def __post_init__(self) -> None:
    checks.boolean("model.remat", self.remat)
    checks.whole("model.lora_rank", self.lora_rank, 0)
    checks.positive("model.lora_alpha", self.lora_alpha)
    checks.whole("model.frozen_layers", self.frozen_layers, 0)

  @property
  def lora_scale(self) -> float:
    """The factor on an adapter's output."""
    return self.lora_alpha / self.lora_rank if self.lora_rank else 0.0


def kept(x: jax.Array, name: str = _PROJECTED) -> jax.Array:
  """Marks a result that `recomputed` keeps for the backward pass."""
  return checkpoint_name(x, name)


def recomputed(layer: type[nn.Module], options: Options, apart: bool = False) -> Any:
  """A layer with gradient checkpointing: full with `remat`, and otherwise partial.

  Layers that share a step of a scan need `apart`, or XLA recomputes them all at once.
  """
  # Even without `remat`, only projections' and attention's results are kept. The rest
  # is cheaper to compute again than to store and fetch, and is most of the memory.
  names = () if options.remat else (_PROJECTED, segments.ATTENDED)
  policy = jax.checkpoint_policies.save_only_these_names(ROUTED, *names)
  return nn.remat(layer, prevent_cse=apart, policy=policy)


class Norm(nn.Module):
  """RMS norm over the last axis of `[B, T, ...]`, computed and returned in float32."""

  epsilon: float
  dtype: Any
  offset: float = 0.0

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    init = nn.initializers.constant(1 - self.offset)
    scale = self.param("scale", init, x.shape[-1:], jnp.float32).astype(self.dtype)
    # Tokens in one axis: with a first axis of 1, a CPU's backward pass is slow.
    rows = x.astype(jnp.float32).reshape(-1, *x.shape[2:])
    rows *= jax.lax.rsqrt(jnp.mean(rows * rows, -1, keepdims=True) + self.epsilon)
    return (rows * (scale.astype(jnp.float32) + self.offset)).reshape(x.shape)


class Projection(nn.Module):
  """An affine map from `[B, T, *inputs]` to `[B, T, *outputs]`, perhaps with LoRA.

  A weight is `[*outputs, *inputs]`. It keeps its head axes, so that sharding never cuts
  a head, and is flattened for the product, since XLA's fast kernels want matrices.
  """

  outputs: tuple[int, ...]
  bias: bool
  options: Options
  dtype: Any = None  # By default, that of the weights.

  @nn.compact
  def __call__(self, x: jax.Array, layer: jax.Array) -> jax.Array:
    rows, inputs = x.shape[:2], x.shape[2:]
    fan_in, rank = math.prod(inputs), self.options.lora_rank
    normal, zeros = nn.initializers.normal(fan_in**-0.5), nn.initializers.zeros

    def weight(name: str, init: Any, *shape: int) -> jax.Array:
      value = self.param(name, init, shape, jnp.float32)
      return value if self.dtype is None else value.astype(self.dtype)

    kernel = weight("kernel", normal, *self.outputs, *inputs)
    x = x.reshape(-1, fan_in).astype(kernel.dtype)
    if self.has_variable(UNSTACKED, "kernel"):
      y = products.project_one_of(x, self.get_variable(UNSTACKED, "kernel"), layer)
    else:
      y = products.project(x, kernel.reshape(-1, fan_in), x.dtype)
    if self.bias:
      y += weight("bias", zeros, *self.outputs).reshape(-1)
    if rank:
      down = weight("lora_a", normal, rank, *inputs).reshape(rank, fan_in)
      up = weight("lora_b", zeros, *self.outputs, rank).reshape(-1, rank)
      y += (x @ down.T * self.options.lora_scale) @ up.T
    return kept(attention.widened(y)).astype(x.dtype).reshape(*rows, *self.outputs)


class Weight(nn.Module):
  """A weight that is no projection, and so has no adapter."""

  @nn.compact
  def __call__(self, init: Any, shape: tuple[int, ...]) -> jax.Array:
    return self.param("weight", init, shape, jnp.float32)
