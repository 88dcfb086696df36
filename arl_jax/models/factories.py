"""Makes a decoder: a tiny one from sizes, or a pretrained one from its configs."""

import os
from collections.abc import Mapping
from typing import Any

from arl_jax.errors import UsageError, located
from arl_jax.models import checks, hub, naming, vision
from arl_jax.models.architecture import Architecture
from arl_jax.models.decoder import TRAIN_ALL, Decoder
from arl_jax.models.modules import Options


def tiny(
  vocab_size: int,
  *,
  width: int,
  layers: int,
  heads: int,
  kv_heads: int,
  max_positions: int,
  options: Options = TRAIN_ALL,
  stop_ids: tuple[int, ...] = (),
  image_size: int = 0,
  patch_size: int = 4,
  image_tokens: int = 1,
  vision_layers: int = 1,
  image_token_id: int = 0,
) -> Decoder:
  """A small Qwen3 model with random weights and an untied head, to train from scratch.

  The sizes are those of the `--model` flags with the same names. The MLP is three
  times `width`, and any image encoder is as wide as the decoder.

  Args:
    stop_ids: The tokens at which the exported model stops generating.
    image_token_id: The token that is recorded at each of an image's positions.

  Example:
    >>> import jax
    >>> model = tiny(50, width=32, layers=2, heads=4, kv_heads=2, max_positions=64)
    >>> jax.eval_shape(model.init, jax.random.key(0))["layers"]["key"]["kernel"].shape
    (2, 2, 8, 32)
  """
  width, heads = checks.whole("model.width", width), checks.whole("model.heads", heads)
  if width % heads:
    raise UsageError(
      f"model.width ({width}) must be a multiple of model.heads ({heads})."
    )
  sizes = image_size, patch_size, image_tokens, vision_layers, width, heads
  architecture = Architecture(
    family="qwen3",
    vocab_size=checks.whole("vocab_size", vocab_size),
    width=width,
    mlp_width=3 * width,
    layers=checks.whole("model.layers", layers),
    heads=heads,
    kv_heads=checks.whole("model.kv_heads", kv_heads),
    head_dim=width // heads,
    max_positions=checks.whole("max_positions", max_positions),
    qk_norm=True,
    vision=vision.tiny(*sizes, image_token_id) if image_size else None,
  )
  return Decoder(architecture, options, stop_ids=stop_ids)


def pretrained(
  name_or_folder: str | os.PathLike[str],
  options: Options = TRAIN_ALL,
  *,
  random_weights: bool = False,
) -> Decoder:
  """The decoder that a Hugging Face model's configs describe. No weights are read yet.

  Args:
    name_or_folder: A folder, or failing that a name on the hub.
    random_weights: Whether `load` draws the weights instead of reading them.

  Raises:
    UsageError: There is no such model, or its architecture is not supported.
  """
  source = os.path.expanduser(name_or_folder)
  config = hub.read_json(source, hub.CONFIG)
  if config is None:
    if hub.find(source, hub.ADAPTER_CONFIG):
      raise UsageError(f"{source} is only a LoRA adapter. Give the merged model.")
    raise hub.missing(source, hub.CONFIG)
  generation = hub.read_json(source, hub.GENERATION_CONFIG) or {}
  with located(source):
    architecture = Architecture.from_config(config)
    if architecture.vision:
      vision.check_preprocessor(hub.read_json(source, hub.PREPROCESSOR_CONFIG) or {})
    text = config["text_config"] if naming.is_wrapped(architecture) else {}
    stop_ids = dict.fromkeys(
      y for x in (config, text, generation) for y in _stop_ids(x)
    )
  return Decoder(
    architecture,
    options,
    source=None if random_weights else source,
    stop_ids=tuple(stop_ids),
    other_ids={
      name: generation.get(name) if config.get(name) is None else config[name]
      for name in ("bos_token_id", "pad_token_id")
    },
  )


def _stop_ids(config: Mapping[str, Any]) -> list[int]:
  given = config.get("eos_token_id")
  ids = given if isinstance(given, list) else [given]
  return [checks.whole("eos_token_id", i, 0) for i in ids if i is not None]
