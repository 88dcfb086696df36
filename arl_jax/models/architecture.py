"""A decoder's shape, read from and written to a Hugging Face config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from arl_jax.errors import UsageError
from arl_jax.models import checks, vision
from arl_jax.models.rope import Rope
from arl_jax.models.vision import Vision

_CLASSES = {
  "llama": "LlamaForCausalLM",
  "qwen2": "Qwen2ForCausalLM",
  "qwen3": "Qwen3ForCausalLM",
}

# What transformers assumes for a key that a config leaves out.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
_DEFAULTS = {
  "llama": {"max_position_embeddings": 2048},
  "qwen2": _QWEN,
  "qwen3": {**_QWEN, "head_dim": 128},
}


@dataclasses.dataclass(frozen=True)
class Architecture:
  """Everything but the weights that decides what a decoder computes.

  Attributes:
    family: The config's `model_type`: "llama", "qwen2" or "qwen3".
    vocab_size: Rows of the embedding; may be more than the tokenizer has tokens.
    width: The hidden size.
    mlp_width: The size of the gated MLP's hidden layer.
    kv_heads: Key and value heads, each shared by `heads / kv_heads` query heads.
    max_positions: The longest context.
    norm_epsilon: Added to the mean square in each RMS norm.
    tied: Whether the embedding is also the output matrix.
    qkv_bias: Whether the query, key and value projections have biases.
    output_bias: Whether attention's output projection has a bias.
    mlp_bias: Whether the MLP's projections have biases.
    qk_norm: Whether each query and key head is normalised before it is rotated.
    vision: The image encoder, if there is one.
  """

  family: str
  vocab_size: int
  width: int
  mlp_width: int
  layers: int
  heads: int
  kv_heads: int
  head_dim: int
  max_positions: int
  norm_epsilon: float = 1e-6
  tied: bool = False
  qkv_bias: bool = False
  output_bias: bool = False
  mlp_bias: bool = False
  qk_norm: bool = False
  rope: Rope = dataclasses.field(default_factory=Rope)
  vision: Vision | None = None

  def __post_init__(self) -> None:
    if self.heads % self.kv_heads:
      raise UsageError(
        f"The number of heads ({self.heads}) must be a multiple of the number of "
        f"key-value heads ({self.kv_heads})."
      )
    if self.head_dim % 2:
      raise UsageError(
        f"RoPE turns pairs, so a head's size must be even; got {self.head_dim} "
        f"(width {self.width}, {self.heads} heads)."
      )

  @classmethod
  def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
    """Reads the contents of a `config.json`.

    Raises:
      UsageError: The config is malformed, or asks for something that the decoder would
        not compute exactly as transformers does.
    """
    family: Any = config.get("model_type")
    if family == vision.FAMILY:
      decoder = cls.from_config(_text_config(config))
      return dataclasses.replace(decoder, vision=Vision.from_config(config))
    checks.among("model_type", family, [*_CLASSES, vision.FAMILY])
    config = {**_DEFAULTS[family], **config}

    def size(key: str, default: int | None = None) -> int:
      return checks.whole(key, default if config.get(key) is None else config[key])

    def flag(key: str) -> bool:
      return checks.boolean(key, config.get(key) or False)

    width, heads = size("hidden_size"), size("num_attention_heads")
    layers, max_positions = size("num_hidden_layers"), size("max_position_embeddings")
    _refuse_extras(config, layers, max_positions)
    return cls(
      family=family,
      vocab_size=size("vocab_size"),
      width=width,
      mlp_width=size("intermediate_size"),
      layers=layers,
      heads=heads,
      kv_heads=size("num_key_value_heads", heads),
      head_dim=size("head_dim", width // heads),
      max_positions=max_positions,
      norm_epsilon=checks.positive("rms_norm_eps", config.get("rms_norm_eps", 1e-6)),
      tied=flag("tie_word_embeddings"),
      qkv_bias=family == "qwen2" or flag("attention_bias"),
      output_bias=family != "qwen2" and flag("attention_bias"),
      mlp_bias=family == "llama" and flag("mlp_bias"),
      qk_norm=family == "qwen3",
      rope=Rope.from_config(config, max_positions),
    )

  def to_config(self) -> dict[str, Any]:
    """A config from which transformers and `from_config` build this architecture."""
    config = {
      "architectures": [_CLASSES[self.family]],
      "model_type": self.family,
      "vocab_size": self.vocab_size,
      "hidden_size": self.width,
      "intermediate_size": self.mlp_width,
      "num_hidden_layers": self.layers,
      "num_attention_heads": self.heads,
      "num_key_value_heads": self.kv_heads,
      "head_dim": self.head_dim,
      "max_position_embeddings": self.max_positions,
      "hidden_act": "silu",
      "rms_norm_eps": self.norm_epsilon,
      "tie_word_embeddings": self.tied,
      **self.rope.to_config(),
    }
    if self.family != "qwen2":
      config["attention_bias"] = self.qkv_bias
    if self.family == "llama":
      config["mlp_bias"] = self.mlp_bias
    if self.vision is None:
      return config
    decoder = {"text_config": config, "tie_word_embeddings": self.tied}
    return self.vision.to_config() | decoder


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
  """The decoder's part of an Idefics3 config, as a config of its own."""
  if (classes := config.get("architectures")) and classes != [vision.CLASS]:
    raise checks.unsupported("architectures", classes, vision.CLASS)
  given = checks.section("text_config", config.get("text_config"))
  text = {"model_type": "llama", **given}
  checks.among("text_config.model_type", text["model_type"], [*_CLASSES])
  # Transformers takes these from the outer config alone.
  outer = "tie_word_embeddings", "quantization_config"
  return text | {key: config.get(key) for key in outer} | {"architectures": None}


def _refuse_extras(config: Mapping[str, Any], layers: int, max_positions: int) -> None:
  causal = _CLASSES[config["model_type"]]
  if (classes := config.get("architectures")) and classes != [causal]:
    raise checks.unsupported("architectures", classes, causal)
  if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
    raise checks.unsupported("hidden_act", activation, "silu")
  if config.get("quantization_config"):
    raise UsageError(
      "A quantised model (quantization_config) is not supported. Use its float32, "
      "float16 or bfloat16 release."
    )
  if config.get("is_causal") is False:
    raise checks.unsupported("is_causal", False, "causal attention")
  if overrides := config.get("per_layer_config"):
    raise checks.unsupported("per_layer_config", overrides, "layers that are all alike")

  kinds = config.get("layer_types")
  window = config.get("sliding_window", 4096)
  if kinds is not None:
    for kind in kinds:
      checks.among("Layer type", kind, ["full_attention"])
  elif (
    config.get("use_sliding_window")
    and window is not None
    and checks.whole("sliding_window", window) < max_positions
    and checks.whole("max_window_layers", config.get("max_window_layers", 28), 0)
    < layers
  ):
    raise checks.unsupported("sliding_window", window, "full attention in every layer")
