"""Reads a Hugging Face config as the fields of an `Architecture`, and writes one."""

import json
from collections.abc import Mapping
from typing import Any

from arl_jax.errors import UsageError
from arl_jax.models import checks, rope_config, vision
from arl_jax.models.families import FAMILIES
from arl_jax.models.families.base import Settings
from arl_jax.models.vision import Vision

_WRITABLE = ["llama", "qwen2", "qwen3"]
WRAPPED = {x.wrapper.model_type: name for name, x in FAMILIES.items() if x.wrapper}
"""The family of each model whose image encoder is neither run nor trained."""


def read(config: Mapping[str, Any]) -> dict[str, Any]:
  """The fields. It refuses what the decoder would not compute as transformers does."""
  kind: Any = config.get("model_type")
  checks.among("model_type", kind, [*FAMILIES, *WRAPPED, vision.FAMILY])
  fields = _decoder(text_config(config)) | {"config": json.dumps(config)}
  if kind == vision.FAMILY:
    fields["vision"] = Vision.from_config(config)
  return fields


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
  """The text model's part of a config, as a config of its own."""
  if (kind := config["model_type"]) in FAMILIES:
    return dict(config)
  wrapper = FAMILIES[family := WRAPPED.get(kind, "llama")].wrapper
  _check_class(config, wrapper.name if wrapper else vision.CLASS)
  text = {
    "model_type": family,
    **checks.section("text_config", config.get("text_config")),
  }
  allowed = [family] if wrapper else _WRITABLE
  checks.among("text_config.model_type", text["model_type"], allowed)
  # Transformers takes these from the outer config alone.
  tied = config.get("tie_word_embeddings", bool(wrapper and wrapper.tied))
  quantized = {x: config[x] for x in config.keys() & {"quantization_config"}}
  classes = [FAMILIES[text["model_type"]].name]
  return text | quantized | {"tie_word_embeddings": tied, "architectures": classes}


def _decoder(given: Mapping[str, Any]) -> dict[str, Any]:
  family = FAMILIES[given["model_type"]]
  config = Settings({**family.defaults, **given})
  # Transformers loads a Mistral that has `layer_types` as a Ministral.
  _check_class(config, family.name, family.name.replace("Ministral", "Mistral"))
  if config.get("quantization_config"):
    raise UsageError(
      "A quantised model (quantization_config) is not supported. Use its float32, "
      "float16 or bfloat16 release."
    )
  if config.get("is_causal") is False:
    raise checks.unsupported("is_causal", False, "causal attention")
  if overrides := config.get("per_layer_config"):
    raise checks.unsupported("per_layer_config", overrides, "layers that are all alike")
  width, heads = config.size("hidden_size"), config.size("num_attention_heads")
  parts = family.parts(config)
  if "activation" not in parts:
    config.require("hidden_act", "silu", "swish")
  return {
    "family": config["model_type"],
    "vocab_size": config.size("vocab_size"),
    "width": width,
    "mlp_width": parts.get("mlp_width") or config.size("intermediate_size"),
    "layers": config.size("num_hidden_layers"),
    "heads": heads,
    "kv_heads": config.size("num_key_value_heads", heads),
    "head_dim": config.size("head_dim", width // heads),
    "max_positions": config.size("max_position_embeddings"),
    "norm_epsilon": config.number("rms_norm_eps", 1e-6),
    "tied": config.flag("tie_word_embeddings"),
    "rope": parts.get("rope") or rope_config.read(config),
  } | parts


def _check_class(config: Mapping[str, Any], *names: str) -> None:
  if (classes := config.get("architectures")) and classes not in ([x] for x in names):
    raise checks.unsupported("architectures", classes, names[0])


def write(a: Any) -> dict[str, Any]:
  """An `Architecture`'s config. For most families, that is the one it was read from."""
  if a.family not in _WRITABLE or a.windows:
    if not a.config or type(a).from_config(kept := json.loads(a.config)) != a:
      raise UsageError(f"Make a {a.family} architecture with from_config, to save it.")
    return {key: x for key, x in kept.items() if key not in ("torch_dtype", "auto_map")}
  config = {
    "architectures": [FAMILIES[a.family].name],
    "model_type": a.family,
    "vocab_size": a.vocab_size,
    "hidden_size": a.width,
    "intermediate_size": a.mlp_width,
    "num_hidden_layers": a.layers,
    "num_attention_heads": a.heads,
    "num_key_value_heads": a.kv_heads,
    "head_dim": a.head_dim,
    "max_position_embeddings": a.max_positions,
    "hidden_act": "silu",
    "rms_norm_eps": a.norm_epsilon,
    "tie_word_embeddings": a.tied,
    **rope_config.write(a.rope),
  }
  if a.family != "qwen2":
    config["attention_bias"] = a.qkv_bias
  if a.family == "llama":
    config["mlp_bias"] = a.mlp_bias
  if a.vision is None:
    return config
  return a.vision.to_config() | {"text_config": config, "tie_word_embeddings": a.tied}
