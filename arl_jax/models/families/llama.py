"""Llama, which SmolLM2 and many others share."""

from typing import Any

from arl_jax.models.families.base import FULL, Family, Settings


def parts(config: Settings) -> dict[str, Any]:
  """Optional biases, and full attention in every layer."""
  config.kinds(lambda _: FULL, FULL)
  return config.biases() | {"mlp_bias": config.flag("mlp_bias")}


LLAMA = Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, parts)
