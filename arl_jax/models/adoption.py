"""Moves weights between decoders that differ only in LoRA and frozen layers."""

import jax
import jax.numpy as jnp
from flax import traverse_util

from arl_jax.models import layout
from arl_jax.models.decoder import Decoder
from arl_jax.models.interface import Params


def adopt(source: Decoder, params: Params, target: Decoder, key: jax.Array) -> Params:
  """Float32 weights with which `target` computes what `source` does with `params`.

  The source's adapters are merged, and the target's are drawn from `key`.
  """
  given = {
    path: x.astype(jnp.float32)
    for path, x in traverse_util.flatten_dict(params).items()
  }

  def merged(path: layout.Path) -> jax.Array:
    down, up = (given.get((*path[:-1], name)) for name in ("lora_a", "lora_b"))
    if path[-1] != "kernel" or down is None:
      return given[path]
    product = jax.vmap(lambda b, a: jnp.tensordot(b, a, 1, precision="highest"))
    return given[path] + source.options.lora_scale * product(up, down)

  def weight(path: layout.Path, drawn: jax.Array) -> jax.Array:
    if layout.is_adapter(path):
      return drawn
    if path[0] == layout.VISION or not layout.is_stacked(path):
      return given[path]
    stacks = [(stack, *path[1:]) for stack in ("frozen", "layers")]
    layers = jnp.concatenate([merged(x) for x in stacks if x in given])
    frozen = target.options.frozen_layers // target.architecture.period
    return layers[:frozen] if path[0] == "frozen" else layers[frozen:]

  return traverse_util.path_aware_map(weight, target.init(key))
