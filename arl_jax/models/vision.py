"""An image encoder's shape, read from and written to an Idefics3 config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from arl_jax.errors import UsageError
from arl_jax.models import checks

FAMILY, CLASS = "idefics3", "Idefics3ForConditionalGeneration"
# How Idefics3's processor writes an image that it does not split.
_IMAGE, _BORDER, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"

# What transformers assumes for a key that a config leaves out.
_DEFAULTS = {
  "hidden_size": 1152,
  "intermediate_size": 3072,
  "num_hidden_layers": 12,
  "num_attention_heads": 16,
  "num_channels": 3,
  "image_size": 224,
  "patch_size": 32,
  "hidden_act": "gelu_pytorch_tanh",
  "layer_norm_eps": 1e-6,
}
_PIXELS = {
  "do_rescale": True,
  "rescale_factor": 1 / 255,
  "do_normalize": True,
  "image_mean": [0.5] * 3,
  "image_std": [0.5] * 3,
}


@dataclasses.dataclass(frozen=True)
class Vision:
  """A SigLIP encoder, a pixel shuffle and a linear connector (arXiv:2504.05299).

  Attributes:
    size: The side of the square image, in pixels.
    patch: The side of a patch, in pixels.
    merge: The side of the square of patches that makes one position, in patches.
    width: The encoder's hidden size. `mlp_width`, `heads` and `layers` are also the
      encoder's, which may have no layers.
    token_id: The token that is recorded at each of an image's positions.
    norm_epsilon: Added to the variance in each layer norm.
  """

  size: int
  patch: int
  merge: int
  width: int
  mlp_width: int
  layers: int
  heads: int
  token_id: int
  norm_epsilon: float = 1e-6

  def __post_init__(self) -> None:
    if self.size % (self.patch * self.merge):
      raise UsageError(
        f"image_size ({self.size}) must be a multiple of patch_size ({self.patch}) "
        f"times scale_factor ({self.merge})."
      )
    if self.width % self.heads:
      raise UsageError(
        f"The image encoder's width ({self.width}) must be a multiple of its number of "
        f"heads ({self.heads})."
      )

  @property
  def tokens(self) -> int:
    """The positions that an image takes in a context."""
    return (self.size // (self.patch * self.merge)) ** 2

  def frame(self, vocabulary: Any) -> tuple[list[int], int, list[int]]:
    """Idefics3's tokens around an image, or none for a model without `<image>`."""
    placeholder = self.token_id
    if placeholder >= vocabulary.size:
      raise UsageError(
        f"The model marks images with token {placeholder}, which the tokenizer lacks. "
        "Give the model's own tokenizer in --model.tokenizer."
      )
    if vocabulary.decode([placeholder]) != _IMAGE:
      return [], placeholder, []
    before, after = (
      vocabulary.encode(text, markup=True) for text in (_BORDER + _WHOLE, _BORDER)
    )
    return before, placeholder, after

  @classmethod
  def from_config(cls, config: Mapping[str, Any]) -> "Vision":
    """Reads the contents of an Idefics3 `config.json`."""
    own = {**_DEFAULTS, **checks.section("vision_config", config.get("vision_config"))}
    for key in ("hidden_act", "num_channels"):
      checks.among(f"vision_config.{key}", own[key], [_DEFAULTS[key]])

    def size(key: str, least: int = 1) -> int:
      return checks.whole(f"vision_config.{key}", own[key], least)

    return cls(
      size=size("image_size"),
      patch=size("patch_size"),
      merge=checks.whole("scale_factor", config.get("scale_factor", 2)),
      width=size("hidden_size"),
      mlp_width=size("intermediate_size"),
      layers=size("num_hidden_layers", 0),
      heads=size("num_attention_heads"),
      token_id=checks.whole("image_token_id", config.get("image_token_id", 128257), 0),
      norm_epsilon=checks.positive("layer_norm_eps", own["layer_norm_eps"]),
    )

  def to_config(self) -> dict[str, Any]:
    """An Idefics3 config, without the decoder's part."""
    return {
      "architectures": [CLASS],
      "model_type": FAMILY,
      "image_token_id": self.token_id,
      "scale_factor": self.merge,
      "vision_config": {
        **_DEFAULTS,
        "hidden_size": self.width,
        "intermediate_size": self.mlp_width,
        "num_hidden_layers": self.layers,
        "num_attention_heads": self.heads,
        "image_size": self.size,
        "patch_size": self.patch,
        "layer_norm_eps": self.norm_epsilon,
      },
    }

  def to_preprocessor_config(self) -> dict[str, Any]:
    """Settings with which transformers shows an image as one square, as `see` does."""
    return {
      "image_processor_type": "Idefics3ImageProcessor",
      "processor_class": "Idefics3Processor",
      "do_image_splitting": False,
      "size": {"longest_edge": self.size},
      "max_image_size": {"longest_edge": self.size},
      **_PIXELS,
    }


def tiny(
  size: int, patch: int, tokens: int, layers: int, width: int, heads: int, token_id: int
) -> Vision:
  """The tiny model's encoder, from the settings that `models.tiny` describes."""
  size = checks.whole("model.image_size", size)
  patch = checks.whole("model.patch_size", patch)
  side = math.isqrt(checks.whole("model.image_tokens", tokens))
  if side**2 != tokens:
    raise UsageError(
      f"model.image_tokens must be a square, as 1, 4 or 9; got {tokens}."
    )
  if size % (patch * side):
    raise UsageError(
      f"model.image_size ({size}) must be a multiple of {patch * side}: "
      "model.patch_size times the square root of model.image_tokens."
    )
  return Vision(
    size=size,
    patch=patch,
    merge=size // (patch * side),
    width=width,
    mlp_width=2 * width,
    layers=checks.whole("model.vision_layers", layers, 0),
    heads=heads,
    token_id=checks.whole("image_token_id", token_id, 0),
  )


def check_preprocessor(config: Mapping[str, Any]) -> None:
  """Refuses a `preprocessor_config.json` that does not scale pixels to [-1, 1]."""
  for key, expected in _PIXELS.items():
    checks.among(key, config.get(key, expected), [expected])
