"""Gemma 3 (arXiv:2503.19786). Its local and global layers each have their own RoPE."""

from typing import Any

from arl_jax.models import checks, rope_config
from arl_jax.models.families.base import FULL, SLIDING, Family, Settings, Wrapper

_DEFAULTS = {
  "vocab_size": 262208,
  "hidden_size": 2304,
  "intermediate_size": 9216,
  "num_hidden_layers": 26,
  "num_attention_heads": 8,
  "num_key_value_heads": 4,
  "head_dim": 256,
  "max_position_embeddings": 131072,
  "tie_word_embeddings": True,
  "sliding_window": 4096,
}


def _parts(config: Settings) -> dict[str, Any]:
  config.require("hidden_activation", "gelu_pytorch_tanh")
  config.require("use_bidirectional_attention", False, None)
  config.require("final_logit_softcapping", None)
  config.require("attn_logit_softcapping", None)
  both = checks.section("rope_parameters", config.get("rope_parameters") or {})

  def rope(kind: str, theta: float, scaling: Any = None) -> Any:
    own = {"rope_theta": theta} | (both.get(kind) or {}) | (scaling or {})
    return rope_config.read(config | {"rope_scaling": own})

  every = config.size("sliding_window_pattern", 6)
  return config.biases() | {
    "windows": config.windows(lambda layer: (layer + 1) % every > 0),
    "rope": rope(FULL, config.number("rope_theta", 1e6), config.get("rope_scaling")),
    "window_rope": rope(SLIDING, config.number("rope_local_base_freq", 1e4)),
    "attention_scale": config.number("query_pre_attn_scalar", 256) ** -0.5,
    "embedding_multiplier": config.size("hidden_size") ** 0.5,
    "activation": "gelu",
    "qk_norm": True,
    "post_norms": True,
    "norm_offset": 1.0,
  }


GEMMA3 = Family(
  "Gemma3ForCausalLM",
  _DEFAULTS,
  _parts,
  {
    "after_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp_norm": "post_feedforward_layernorm",
  },
  Wrapper("gemma3", "Gemma3ForConditionalGeneration", tied=True),
  unread=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
)
