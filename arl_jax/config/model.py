"""The `model` flags."""

import dataclasses

from arl_jax.config.base import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
  """The model, and what of it is trained."""

  prefix = "model."

  name: str = setting(
    "tiny",
    "A hub name, a model's folder, a run, 'tiny', or module:Class.",
  )
  tokenizer: str = setting(
    "",
    "A hub name, a folder, a run, or 'builtin', which is made from the environment's "
    "words. Empty means the model's own, or 'builtin' if it has none.",
  )
  dtype: str = setting(
    "auto",
    "For compute; trained weights are kept in float32. 'auto' takes the faster one.",
    choices=("auto", "float32", "bfloat16"),
  )
  random_weights: bool = setting(False, "Take only the architecture from model.name.")
  lora_rank: int = setting(0, "Train adapters of this rank; 0 for none.", least=0)
  lora_alpha: float = setting(16.0, "Adapters are scaled by alpha / rank.", above=0)
  frozen_layers: int = setting(0, "The lowest layers that are not trained.", least=0)
  remat: bool = setting(False, "Compute activations again in the backward pass.")
  fused_attention: bool = setting(
    True, "In bfloat16, use cuDNN's kernel on an NVIDIA GPU, and splash on a TPU."
  )
  width: int = setting(64, "The tiny model's width.", least=1)
  layers: int = setting(2, "The tiny model's layers.", least=1)
  heads: int = setting(4, "The tiny model's query heads.", least=1)
  kv_heads: int = setting(2, "The tiny model's key and value heads.", least=1)
  max_positions: int = setting(4096, "The tiny model's longest context.", least=1)
  image_size: int = setting(
    0,
    "The side of the images that the tiny model sees; 0 for none.",
    least=0,
    most=4096,
  )
  patch_size: int = setting(4, "The side of a patch of those images.", least=1)
  image_tokens: int = setting(1, "The positions that one takes, a square.", least=1)
  vision_layers: int = setting(1, "Of the tiny model's image encoder.", least=0)
