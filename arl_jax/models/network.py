"""The decoder's arithmetic, as Flax modules."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from arl_jax.models import attention, checks, products, rope, segments
from arl_jax.models.architecture import Architecture
from arl_jax.models.interface import Attend, Embedded

_FIRST_LOGIT_SCALE = 0.1
"""The standard deviation of initial logits, so the first policy is nearly uniform."""

UNSTACKED = "unstacked"
"""An optional collection that holds each stacked kernel as a tuple of matrices."""

_PROJECTED = "projected"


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


def embedding_scale(architecture: Architecture) -> float:
  """The initial embedding's standard deviation, which is small if the head is tied."""
  small = _FIRST_LOGIT_SCALE / math.sqrt(architecture.width)
  return small if architecture.tied else 1.0


def recomputed(layer: type[nn.Module], options: Options) -> Any:
  """A layer with gradient checkpointing: full with `remat`, and otherwise partial."""
  # Even without `remat`, only projections' and attention's results are kept. The rest
  # is cheaper to compute again than to store and fetch, and is most of the memory.
  kept = jax.checkpoint_policies.save_only_these_names(_PROJECTED, segments.ATTENDED)
  return nn.remat(layer, prevent_cse=False, policy=None if options.remat else kept)


class Norm(nn.Module):
  """RMS norm over the last axis of `[B, T, ...]`, computed and returned in float32."""

  epsilon: float
  dtype: Any

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    scale = self.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
    # Tokens in one axis: with a first axis of 1, a CPU's backward pass is slow.
    rows = x.astype(jnp.float32).reshape(-1, *x.shape[2:])
    rows *= jax.lax.rsqrt(jnp.mean(rows * rows, -1, keepdims=True) + self.epsilon)
    return (rows * scale.astype(self.dtype)).reshape(x.shape)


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
    kept = checkpoint_name(attention.widened(y), _PROJECTED)
    return kept.astype(x.dtype).reshape(*rows, *self.outputs)


class Layer(nn.Module):
  """Attention, then a gated MLP, each added to a float32 residual stream."""

  architecture: Architecture
  options: Options
  attend: Attend
  dtype: Any

  @nn.compact
  def __call__(
    self,
    stream: jax.Array,
    number: jax.Array,
    cache: Any,
    rotation: tuple[jax.Array, jax.Array],
  ) -> tuple[jax.Array, Any]:
    a = self.architecture

    def norm(name: str, x: jax.Array) -> jax.Array:
      return Norm(a.norm_epsilon, self.dtype, name=name)(x)

    def project(name: str, x: jax.Array, bias: bool, *outputs: int) -> jax.Array:
      # Left to itself, XLA may gather the batch's activations in place of the weights.
      split = getattr(self.attend, "by_batch", lambda x: x)
      projection = Projection(outputs, bias, self.options, self.dtype, name=name)
      return split(projection(split(x), number))

    x = norm("attention_norm", stream)
    queries = project("query", x, a.qkv_bias, a.heads, a.head_dim)
    keys = project("key", x, a.qkv_bias, a.kv_heads, a.head_dim)
    values = project("value", x, a.qkv_bias, a.kv_heads, a.head_dim)
    if a.qk_norm:
      queries, keys = norm("query_norm", queries), norm("key_norm", keys)
    queries = rope.rotate(queries, rotation).astype(values.dtype)
    keys = rope.rotate(keys, rotation).astype(values.dtype)
    attended, entry = self.attend(queries, keys, values, cache)
    stream += project("output", attended, a.output_bias, a.width)

    x = norm("mlp_norm", stream)
    gate = project("gate", x, a.mlp_bias, a.mlp_width)
    up = project("up", x, a.mlp_bias, a.mlp_width)
    stream += project("down", nn.silu(gate) * up, a.mlp_bias, a.width)
    return stream, entry


class Network(nn.Module):
  """Tokens to final hidden states: `Model.hidden` describes the call.

  Layers are stacked on a leading axis and run by `scan`, so compile time does not grow
  with depth. Frozen layers are a stack of their own, below the trained one.
  """

  architecture: Architecture
  options: Options
  attend: Attend

  @nn.compact
  def __call__(
    self,
    tokens: jax.Array,
    positions: jax.Array,
    cache: Any,
    embedded: Embedded | None = None,
  ) -> tuple[jax.Array, Any]:
    a, frozen = self.architecture, self.options.frozen_layers
    shape = (a.vocab_size, a.width)
    small = nn.initializers.normal(_FIRST_LOGIT_SCALE / math.sqrt(a.width))
    init = nn.initializers.normal(embedding_scale(a))
    embedding = self.param("embedding", init, shape, jnp.float32)
    if not a.tied:
      self.param("head", small, shape, jnp.float32)

    stream = products.look_up(jnp.asarray(embedding), tokens)
    if embedded is not None:
      vectors, mask = embedded
      stream = jnp.where(mask[..., None], vectors.astype(jnp.float32), stream)
    rotation, dtype = a.rope.rotation(positions, a.head_dim), embedding.dtype
    if frozen:
      lower = jax.lax.stop_gradient(jax.tree.map(lambda x: x[:frozen], cache))
      cache = jax.tree.map(lambda x: x[frozen:], cache)
      stack = self._stack("frozen", frozen, Options(), dtype)
      outputs = stack(stream, jnp.arange(frozen), lower, rotation)
      stream, lower_entries = jax.lax.stop_gradient(outputs)
    trained = self._stack("layers", a.layers - frozen, self.options, dtype)
    stream, entries = trained(stream, jnp.arange(a.layers - frozen), cache, rotation)
    if frozen:
      entries = jax.tree.map(lambda *x: jnp.concatenate(x), lower_entries, entries)
    return Norm(a.norm_epsilon, dtype, name="norm")(stream).astype(dtype), entries

  @nn.nowrap
  def _stack(self, name: str, length: int, options: Options, dtype: Any) -> nn.Module:
    return nn.scan(
      recomputed(Layer, options),
      variable_axes={"params": 0},
      split_rngs={"params": True},
      variable_broadcast=UNSTACKED,
      in_axes=(0, 0, nn.broadcast),
      length=length,
      check_constancy_invariants=False,  # It would trace each layer a second time.
    )(self.architecture, options, self.attend, dtype, name=name)
