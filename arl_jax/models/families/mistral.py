"""Mistral (arXiv:2310.06825), and Ministral, where only some layers have the window."""

from typing import Any

from arl_jax.models.families.base import Family, Settings

_DEFAULTS = {
  "max_position_embeddings": 131072,
  "num_key_value_heads": 8,
  "sliding_window": 4096,
}


def _parts(config: Settings) -> dict[str, Any]:
  return {"windows": config.windows(lambda _: True)}


MISTRAL = Family("MistralForCausalLM", _DEFAULTS, _parts)
MINISTRAL = Family("MinistralForCausalLM", _DEFAULTS, _parts)
