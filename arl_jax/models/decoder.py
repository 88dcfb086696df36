"""The built-in decoder, either tiny and random or pretrained."""

import os
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import traverse_util

from arl_jax.errors import UsageError
from arl_jax.models import (
  attention,
  delta_net,
  encoder,
  experts,
  hub,
  layout,
  loading,
  products,
)
from arl_jax.models.architecture import Architecture
from arl_jax.models.interface import Attend, Cache, Embedded, Model, Params, no_encoder
from arl_jax.models.modules import UNSTACKED, Options
from arl_jax.models.network import Network
from arl_jax.models.vision import Vision

TRAIN_ALL = Options()


class Decoder(Model):
  """A decoder of any supported family, with any image encoder. It holds no weights.

  The weights are `embedding`, `head` (unless tied), `norm`, `layers`, and `frozen` (if
  there are frozen layers). The last two have a leading axis of layers. An image
  encoder's are under `vision`.

  Attributes:
    source: The hub name or folder that `load` reads; None for random weights.
    stop_ids: The tokens that end a reply, according to the model's configs.
    other_ids: The configs' `bos_token_id` and `pad_token_id`, kept for export.
  """

  reads_vectors = True
  _casts = ("layers",)
  vision: Vision | None

  def __init__(
    self,
    architecture: Architecture,
    options: Options = TRAIN_ALL,
    *,
    source: str | None = None,
    stop_ids: tuple[int, ...] = (),
    other_ids: Mapping[str, int | None] | None = None,
  ) -> None:
    if options.frozen_layers >= architecture.layers:
      raise UsageError(
        f"model.frozen_layers is {options.frozen_layers}, which leaves none of the "
        f"model's {architecture.layers} layers to train. Use at most "
        f"{architecture.layers - 1}."
      )
    if options.frozen_layers % (period := architecture.period):
      raise UsageError(
        f"This model's recurrent layers come in blocks of {period} layers. Make "
        f"model.frozen_layers a multiple of {period}."
      )
    if architecture.delta:
      blocks = architecture.layers // period
      self._states = delta_net.state(architecture.delta, blocks, period)
    if architecture.experts:
      self._routes = experts.routes(architecture.experts, architecture.layers)
    self.architecture = architecture
    self.options = options
    self.source = source
    self.stop_ids = tuple(stop_ids)
    self.other_ids = {"bos_token_id": None, "pad_token_id": None, **(other_ids or {})}
    self.max_positions = architecture.max_positions
    self.vision = architecture.vision

  def init(self, key: jax.Array) -> Params:
    """Random float32 weights, whose first policy is close to uniform."""
    network = Network(self.architecture, self.options, attention.causal(1))
    zeros = jnp.zeros((1, 1), jnp.int32)
    params = dict(network.init(key, zeros, zeros, Cache())["params"])
    if self.vision:
      image = jnp.zeros((1, self.vision.size, self.vision.size, 3))
      drawn = self._encoder().init(jax.random.fold_in(key, 1), image)
      params[layout.VISION] = drawn["params"]
    return params

  def hidden(
    self,
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any,
    embedded: Embedded | None = None,
  ) -> tuple[jax.Array, Any]:
    """Runs the layers. Products and the result have the dtype of `params`."""
    network = Network(self.architecture, self.options, attend)
    variables = {
      "params": self._stop_frozen(params),
      UNSTACKED: params.get(UNSTACKED, {}),
    }
    given = cache if isinstance(cache, Cache) else Cache(cache)
    hidden, new = cast(
      Any, network.apply(variables, tokens, positions, given, embedded)
    )
    return hidden, new if given is cache else new.attention

  def see(self, params: Params, images: jax.Array) -> jax.Array:
    network = self._encoder()
    if images.ndim != 4 or images.shape[-1] != 3 or images.dtype != jnp.uint8:
      raise UsageError(
        f"Images must be uint8 [batch, height, width, 3]; got {images.dtype} "
        f"{list(images.shape)}."
      )
    variables = {"params": self._stop_frozen(params)[layout.VISION]}
    pixels = encoder.pixels(images, network.vision.size)
    return cast(jax.Array, network.apply(variables, pixels))

  def image_frame(self, vocabulary: Any) -> tuple[list[int], int, list[int]]:
    if not self.vision:
      raise no_encoder()
    return self.vision.frame(vocabulary)

  def output_matrix(self, params: Params) -> jax.Array:
    return self._stop_frozen(params)["embedding" if self.architecture.tied else "head"]

  def for_decoding(self, params: Params) -> Params:
    """The weights, plus unstacked copies of the layers' matrices if that is faster."""
    stacks = {
      path: x
      for path, x in traverse_util.flatten_dict(params).items()
      if path[-1] == "kernel" and path[0] != layout.VISION
    }
    if not products.worth_unstacking(list(stacks.values())):
      return params
    matrices = {
      path: tuple(x.reshape(len(x), *layout.stored_shape(path, x.shape)))
      for path, x in stacks.items()
    }
    return params | {UNSTACKED: traverse_util.unflatten_dict(matrices)}

  def load(self, key: jax.Array, shardings: Any) -> Params:
    """Float32 weights from `source`, if any. Whatever it lacks is drawn from `key`.

    `shardings` has a sharding for each weight, or one for all.
    """
    if self.source is None:
      return super().load(key, shardings)
    return loading.load(self, key, shardings)

  def axes(self, params: Params) -> Any:
    return traverse_util.path_aware_map(lambda path, _: layout.axes(path), params)

  def trainable(self, params: Params) -> Any:
    return traverse_util.path_aware_map(lambda path, _: self._trains(path), params)

  def save_config(self, folder: str | os.PathLike[str]) -> None:
    """Writes the configs from which `pretrained` and transformers rebuild the model."""
    ids = self.stop_ids, self.other_ids
    hub.write_configs(folder, self.architecture.to_config(), *ids)

  def _encoder(self) -> encoder.Encoder:
    if not self.vision:
      raise no_encoder()
    return encoder.Encoder(self.vision, self.architecture, self.options)

  def _trains(self, path: layout.Path) -> bool:
    if self.options.lora_rank:
      return layout.is_adapter(path)
    below = path[0] in ("embedding", "frozen", layout.VISION)
    return not (self.options.frozen_layers and below)

  def _stop_frozen(self, params: Params) -> Params:
    """The weights, with `stop_gradient` on the frozen weights."""
    own = {name: part for name, part in params.items() if name != UNSTACKED}
    return traverse_util.path_aware_map(
      lambda path, x: x if self._trains(path) else jax.lax.stop_gradient(x), own
    )
