"""Qwen3.5, with and without experts. Most of its layers are gated delta nets."""

from typing import Any

from arl_jax.models import checks, rope_config
from arl_jax.models.families import qwen
from arl_jax.models.families.base import FULL, LINEAR, Family, Settings, Wrapper
from arl_jax.models.parts import DeltaNet

_DELTA = {
  "linear_num_key_heads": 16,
  "linear_num_value_heads": 32,
  "linear_key_head_dim": 128,
  "linear_value_head_dim": 128,
  "linear_conv_kernel_dim": 4,
}
_DEFAULTS = _DELTA | {
  "max_position_embeddings": 32768,
  "num_key_value_heads": 4,
  "head_dim": 256,
  "partial_rotary_factor": 0.25,
}
_UNREAD = r"^(model\.)?visual\.|^mtp\."  # The second predicts several tokens at once.


def _parts(config: Settings) -> dict[str, Any]:
  every = config.size("full_attention_interval", 4)
  kinds = config.kinds(lambda i: LINEAR if (i + 1) % every else FULL, FULL, LINEAR)
  period = [*kinds, FULL].index(FULL) + 1
  if kinds != ([LINEAR] * (period - 1) + [FULL]) * (len(kinds) // period):
    pattern = "blocks of equal length that each end in full_attention"
    raise checks.unsupported("layer_types", kinds, pattern)
  return config.biases() | {
    "period": period,
    "delta": DeltaNet(*map(config.size, _DELTA)) if period > 1 else None,
    # For text, the three axes of its multimodal RoPE all have the same position.
    "rope": rope_config.read(config, partial=True),
    "qk_norm": True,
    "gated_attention": True,
    "norm_offset": 1.0,
  }


def _with_experts(config: Settings) -> dict[str, Any]:
  return _parts(config) | {
    "experts": qwen.experts(config, normalized=True, shared=True),
    "mlp_width": config.size("shared_expert_intermediate_size"),
  }


DENSE = Family(
  "Qwen3_5ForCausalLM",
  _DEFAULTS,
  _parts,
  wrapper=Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", tied=False),
  unread=_UNREAD,
)
MOE = Family(
  "Qwen3_5MoeForCausalLM",
  _DEFAULTS | {"num_key_value_heads": 2},
  _with_experts,
  {x: f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
  Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", tied=False),
  _UNREAD,
)
