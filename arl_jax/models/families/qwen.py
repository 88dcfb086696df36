"""Qwen2, Qwen3, and Qwen3 with experts (arXiv:2505.09388)."""

from typing import Any

from arl_jax.models.families.base import Family, Settings
from arl_jax.models.parts import Experts

_DEFAULTS = {
  "max_position_embeddings": 32768,
  "num_key_value_heads": 32,
  "sliding_window": 4096,
}


def _windows(config: Settings, first: int) -> dict[str, Any]:
  windows = config.windows(lambda layer: layer >= first)
  acts = 0 < max(windows, default=0) < config.size("max_position_embeddings")
  return {"windows": windows if acts and config.flag("use_sliding_window") else ()}


def _qwen2(config: Settings) -> dict[str, Any]:
  return {"qkv_bias": True, **_windows(config, config.size("max_window_layers", 28, 0))}


def _qwen3(config: Settings) -> dict[str, Any]:
  return _qwen2(config) | config.biases() | {"qk_norm": True}


def experts(config: Settings, normalized: bool, shared: bool = False) -> Experts:
  """The experts of a config in Qwen's spelling."""
  count = "num_local_experts" if config.get("num_local_experts") else "num_experts"
  keys = count, "num_experts_per_tok", "moe_intermediate_size"
  count_, chosen, width = map(config.size, keys)
  return Experts(count_, chosen, width, normalized, shared)


def _moe(config: Settings) -> dict[str, Any]:
  config.require("decoder_sparse_step", 1)
  config.require("mlp_only_layers", [], None)
  routed = experts(config, config.flag("norm_topk_prob"))
  return _qwen3(config) | _windows(config, 0) | {"experts": routed}


QWEN2 = Family("Qwen2ForCausalLM", _DEFAULTS, _qwen2)
QWEN3 = Family("Qwen3ForCausalLM", _DEFAULTS | {"head_dim": 128}, _qwen3)
QWEN3_MOE = Family(
  "Qwen3MoeForCausalLM",
  _DEFAULTS | {"num_key_value_heads": 4},
  _moe,
  splits_experts=True,
)
