"""The decoder's layers, which are put together from its architecture's parts."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from arl_jax.models import delta_net, experts, products, rope
from arl_jax.models.architecture import Architecture
from arl_jax.models.interface import Attend, Cache, Embedded
from arl_jax.models.modules import (
  UNSTACKED,
  Norm,
  Options,
  Projection,
  Weight,
  recomputed,
)

_ENDLESS = 2**30  # The window of a layer that has none.
_FIRST_LOGIT_SCALE = 0.1
"""The standard deviation of initial logits, so the first policy is nearly uniform."""


def embedding_scale(architecture: Architecture) -> float:
  """The initial embedding's standard deviation, which is small if the head is tied."""
  small = _FIRST_LOGIT_SCALE / math.sqrt(architecture.width)
  return small if architecture.tied else 1.0


class Layer(nn.Module):
  """Attention or a delta net, and then an MLP or experts, added to a float32 stream."""

  architecture: Architecture
  options: Options
  attend: Attend
  dtype: Any
  recurrent: bool = False

  @nn.compact
  def __call__(self, stream: jax.Array, inputs: Any, rotations: Any) -> Any:
    """`inputs` are the layer's place in its stack, its window and its `Cache`."""
    a, (number, window, cache) = self.architecture, inputs
    parts, routes = _Parts(self, number), None
    x = parts.norm("attention_norm", stream)
    if self.recurrent:
      output, entry = delta_net.mix(parts, x, cache.states)
    else:
      output, entry = parts.attention(x, window, rotations, cache.attention)
    stream += parts.residual("after_attention_norm", output)
    x = parts.norm("mlp_norm", stream)
    if a.experts:
      output, routes = experts.mixture(parts, x, cache.routes)
    else:
      output = parts.mlp(x)
    return stream + parts.residual("after_mlp_norm", output), Cache(entry, (), routes)


class _Parts:
  """Makes the modules of one call of a layer."""

  def __init__(self, layer: Layer, number: jax.Array):
    self.architecture, self.attend = layer.architecture, layer.attend
    self.dtype, self._options, self._number = layer.dtype, layer.options, number

  def weight(self, name: str, init: Any, *shape: int) -> jax.Array:
    return Weight(name=name)(init, shape).astype(self.dtype)

  def norm(self, name: str, x: jax.Array) -> jax.Array:
    a = self.architecture
    return Norm(a.norm_epsilon, self.dtype, a.norm_offset, name=name)(x)

  def project(self, name: str, x: jax.Array, bias: bool, *outputs: int) -> jax.Array:
    # Left to itself, XLA may gather the batch's activations in place of the weights.
    split = getattr(self.attend, "by_batch", lambda x: x)
    projection = Projection(outputs, bias, self._options, self.dtype, name=name)
    return split(projection(split(x), self._number))

  def residual(self, name: str, x: jax.Array) -> jax.Array:
    x = self.norm(name, x) if self.architecture.post_norms else x.astype(jnp.float32)
    return x * self.architecture.residual_multiplier

  def attention(self, x: jax.Array, window: Any, rotations: Any, cache: Any) -> Any:
    a, size = self.architecture, self.architecture.head_dim
    both = self.project("query", x, a.qkv_bias, a.heads, size * (1 + a.gated_attention))
    keys = self.project("key", x, a.qkv_bias, a.kv_heads, size)
    values = self.project("value", x, a.qkv_bias, a.kv_heads, size)
    queries, rotation = both[..., :size], rotations[0]
    if a.qk_norm:
      queries, keys = self.norm("query_norm", queries), self.norm("key_norm", keys)
    if a.windows and a.window_rope:
      rotation = jax.tree.map(
        lambda *x: jnp.where(window < _ENDLESS, x[1], x[0]), *rotations
      )
    scale = a.attention_scale * size**0.5 if a.attention_scale else 1.0
    queries = (rope.rotate(queries, rotation) * scale).astype(values.dtype)
    keys = rope.rotate(keys, rotation).astype(values.dtype)
    attend = jax.named_call(self.attend, name="attention")  # For profiles.
    output, entry = attend(queries, keys, values, cache, *[window] * bool(a.windows))
    if a.gated_attention:
      output *= nn.sigmoid(both[..., size:])
    return self.project("output", output, a.output_bias, a.width), entry

  def mlp(self, x: jax.Array) -> jax.Array:
    a = self.architecture
    if a.fused_mlp:
      gate, up = jnp.unstack(
        self.project("gate_up", x, a.mlp_bias, 2, a.mlp_width), axis=2
      )
    else:
      gate, up = (self.project(y, x, a.mlp_bias, a.mlp_width) for y in ("gate", "up"))
    inner = {"silu": nn.silu, "gelu": nn.gelu}[a.activation](gate) * up
    return self.project("down", inner, a.mlp_bias, a.width)


class Network(nn.Module):
  """Tokens to final hidden states: `Model.hidden` describes the call.

  Layers, or blocks of them, are stacked on a leading axis and run by `scan`, so compile
  time does not grow with depth. Frozen layers are a stack of their own.
  """

  architecture: Architecture
  options: Options
  attend: Attend

  @nn.compact
  def __call__(
    self,
    tokens: jax.Array,
    positions: jax.Array,
    cache: Cache,
    embedded: Embedded | None = None,
  ) -> tuple[jax.Array, Cache]:
    a = self.architecture
    blocks, frozen = a.layers // a.period, self.options.frozen_layers // a.period
    shape = (a.vocab_size, a.width)
    small = nn.initializers.normal(_FIRST_LOGIT_SCALE / math.sqrt(a.width))
    init = nn.initializers.normal(embedding_scale(a))
    embedding = self.param("embedding", init, shape, jnp.float32)
    if not a.tied:
      self.param("head", small, shape, jnp.float32)

    stream = products.look_up(jnp.asarray(embedding), tokens) * a.embedding_multiplier
    if embedded is not None:
      vectors, mask = embedded
      stream = jnp.where(mask[..., None], vectors.astype(jnp.float32), stream)
    ropes, dtype = (a.rope, a.window_rope), embedding.dtype
    rotations = [x.rotation(positions, a.head_dim) for x in ropes if x]
    windows = jnp.array([x or _ENDLESS for x in a.windows]) if a.windows else None
    if cache.routes is not None:
      routes = jnp.moveaxis(cache.routes, 2, 0)
      lead = (blocks, a.period) if a.delta else (blocks,)
      cache = cache._replace(routes=routes.reshape(*lead, *routes.shape[1:]))

    def run(name: str, options: Options, stream: Any, start: int, stop: int) -> Any:
      own = jax.tree.map(lambda x: x[start:stop], (windows, cache))
      inputs = stream, (jnp.arange(stop - start), *own), rotations
      inputs = jax.lax.stop_gradient(inputs) if name == "frozen" else inputs
      return self._stack(name, stop - start, options, dtype)(*inputs)

    if frozen:
      stream, lower = jax.lax.stop_gradient(run("frozen", Options(), stream, 0, frozen))
    stream, new = run("layers", self.options, stream, frozen, blocks)
    if frozen:
      new = jax.tree.map(lambda *x: jnp.concatenate(x), lower, new)
    if new.routes is not None:
      new = new._replace(
        routes=jnp.moveaxis(new.routes.reshape(-1, *new.routes.shape[-3:]), 0, 2)
      )
    hidden = Norm(a.norm_epsilon, dtype, a.norm_offset, name="norm")(stream)
    return (hidden / a.logits_divisor).astype(dtype), new

  @nn.nowrap
  def _stack(self, name: str, length: int, options: Options, dtype: Any) -> nn.Module:
    blocks = [Layer] * bool(self.architecture.delta)
    body: Any = delta_net.Block if blocks else recomputed(Layer, options)
    return nn.scan(
      body,
      variable_axes={"params": 0},
      split_rngs={"params": True},
      variable_broadcast=UNSTACKED,
      in_axes=(0, nn.broadcast),
      length=length,
      check_constancy_invariants=False,  # It would trace each layer a second time.
    )(*blocks, self.architecture, options, self.attend, dtype, name=name)
