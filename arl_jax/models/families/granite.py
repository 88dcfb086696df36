"""Granite 3, and those Granite 4 models that have neither Mamba layers nor experts."""

from typing import Any

from arl_jax.models.families import llama
from arl_jax.models.families.base import FULL, Family, Settings

_DEFAULTS = {"max_position_embeddings": 2048}


def _multipliers(config: Settings) -> dict[str, Any]:
  return {
    "embedding_multiplier": config.number("embedding_multiplier"),
    "residual_multiplier": config.number("residual_multiplier"),
    "attention_scale": config.number("attention_multiplier"),
    "logits_divisor": config.number("logits_scaling"),
  }


def _granite4(config: Settings) -> dict[str, Any]:
  config.kinds(lambda _: "mamba", FULL, "attention")
  config.require("num_local_experts", 0)
  config.require("position_embedding_type", "rope")
  mlp = {"mlp_width": config.size("shared_intermediate_size", 1024), "fused_mlp": True}
  return config.biases() | _multipliers(config) | mlp


GRANITE = Family(
  "GraniteForCausalLM", _DEFAULTS, lambda x: llama.parts(x) | _multipliers(x)
)
GRANITE4 = Family(
  "GraniteMoeHybridForCausalLM",
  _DEFAULTS | {"num_local_experts": 8, "position_embedding_type": None},
  _granite4,
  {"gate_up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"},
)
