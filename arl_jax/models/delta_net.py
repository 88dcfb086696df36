"""Layers with a gated delta net (arXiv:2412.06464), and the blocks that they form."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from arl_jax.models import modules, recurrence
from arl_jax.models.architecture import Architecture
from arl_jax.models.interface import Attend, Cache
from arl_jax.models.modules import Options, recomputed
from arl_jax.models.parts import DeltaNet
from arl_jax.models.recurrence import Inputs, State


def state(delta: DeltaNet, blocks: int, period: int) -> tuple[State, ...]:
  """The shapes of one sequence's states, for each recurrent layer of the blocks."""
  matrix = delta.value_heads, delta.key_dim, delta.value_dim
  shapes = matrix, (delta.taps - 1, delta.channels)
  one: Any = (jax.ShapeDtypeStruct((blocks, *x), jnp.float32) for x in shapes)
  return (State(*one),) * (period - 1)


def mix(layer: Any, x: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
  """The output for `[B, T, width]` inputs, and the recurrence's entry for a cache."""
  a, delta = layer.architecture, layer.architecture.delta
  heads, taps = delta.value_heads, nn.initializers.normal(delta.taps**-0.5)
  rate = layer.weight("decay_rate", nn.initializers.normal(1.0), heads)
  bias = layer.weight("decay_bias", nn.initializers.constant(-3.0), heads)
  step = nn.softplus(layer.project("decay", x, False, heads).astype(jnp.float32) + bias)
  inputs = Inputs(
    layer.project("mixed", x, False, delta.channels),
    log_decay=-jnp.exp(rate.astype(jnp.float32)) * step,
    strength=nn.sigmoid(layer.project("strength", x, False, heads).astype(jnp.float32)),
  )
  kernel = layer.weight("convolution", taps, delta.channels, 1, delta.taps)[:, 0]
  whole = functools.partial(recurrence.packed, None, None)
  output, entry = getattr(layer.attend, "recur", whole)(delta, inputs, kernel, cache)
  gate = layer.project("delta_gate", x, False, heads, delta.value_dim)
  output = modules.Norm(a.norm_epsilon, layer.dtype, name="delta_norm")(output)
  output *= nn.silu(gate.astype(jnp.float32))
  return layer.project("delta_output", output, False, a.width), entry


class Block(nn.Module):
  """A few recurrent layers and then one with attention, named by their places."""

  layer: Any
  architecture: Architecture
  options: Options
  attend: Attend
  dtype: Any

  @nn.compact
  def __call__(self, stream: jax.Array, inputs: Any, rotations: Any) -> Any:
    (number, window, cache), period, outputs = inputs, self.architecture.period, []
    states = [*(cache.states or [None] * (period - 1)), None]
    fields = self.architecture, self.options, self.attend, self.dtype
    for i in range(period):
      layer = recomputed(self.layer, self.options, True)(
        *fields, i < period - 1, name=str(i)
      )
      own = Cache(
        cache.attention, states[i], jax.tree.map(lambda x, i=i: x[i], cache.routes)
      )
      stream, output = layer(stream, (number, window, own), rotations)
      outputs.append(output)
    *entries, entry = (x.attention for x in outputs)
    routes = jax.tree.map(lambda *x: jnp.stack(x), *(x.routes for x in outputs))
    return stream, Cache(entry, tuple(entries), routes)
