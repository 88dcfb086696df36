"""The model families, by the `model_type` of their configs."""

from arl_jax.models.families import gemma3, granite, llama, mistral, qwen, qwen3_5
from arl_jax.models.families.base import Family

FAMILIES: dict[str, Family] = {
  "llama": llama.LLAMA,
  "qwen2": qwen.QWEN2,
  "qwen3": qwen.QWEN3,
  "qwen3_moe": qwen.QWEN3_MOE,
  "qwen3_5_text": qwen3_5.DENSE,
  "qwen3_5_moe_text": qwen3_5.MOE,
  "gemma3_text": gemma3.GEMMA3,
  "granite": granite.GRANITE,
  "granitemoehybrid": granite.GRANITE4,
  "mistral": mistral.MISTRAL,
  "ministral": mistral.MINISTRAL,
}
