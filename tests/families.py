"""A small config of each model family, with all of its parts in use."""

import atexit
import functools
import json
import pathlib
import shutil
import tempfile

SIZES = {
  "vocab_size": 384,
  "hidden_size": 32,
  "intermediate_size": 48,
  "num_hidden_layers": 2,
  "num_attention_heads": 4,
  "num_key_value_heads": 2,
  "head_dim": 8,
  "max_position_embeddings": 512,
  "pad_token_id": None,
}
_GRANITE = {
  "embedding_multiplier": 3,
  "residual_multiplier": 0.6,
  "attention_multiplier": 0.2,
  "logits_scaling": 1.5,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_DELTA = {
  "num_hidden_layers": 6,
  "full_attention_interval": 3,
  "head_dim": 16,
  "linear_num_key_heads": 2,
  "linear_num_value_heads": 4,
  "linear_key_head_dim": 8,
  "linear_value_head_dim": 6,
  "rope_parameters": {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
  },
}
_SLIDES = {"sliding_window": 9}
_PARTS = {
  "granite": {"model_type": "granite", **_GRANITE, "mlp_bias": True},
  "granite4": {
    "model_type": "granitemoehybrid",
    **_GRANITE,
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 40,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
    "tie_word_embeddings": True,
  },
  "mistral": {"model_type": "mistral", **_SLIDES},
  "ministral": {
    "model_type": "ministral",
    "layer_types": ["full_attention", "sliding_attention"],
    **_SLIDES,
  },
  "qwen2": {
    "model_type": "qwen2",
    "use_sliding_window": True,
    "max_window_layers": 1,
    **_SLIDES,
  },
  "gemma3": {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 12,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 100.0,
    **_SLIDES,
  },
  "qwen3_moe": {"model_type": "qwen3_moe", **_EXPERTS},
  "qwen3_5": {"model_type": "qwen3_5_text", **_DELTA, "tie_word_embeddings": True},
  "qwen3_5_moe": {
    "model_type": "qwen3_5_moe_text",
    **_DELTA,
    **_EXPERTS,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "shared_expert_intermediate_size": 16,
  },
}
CONFIGS = {name: SIZES | parts for name, parts in _PARTS.items()}


@functools.cache
def settings(name):
  """For `agents.learner`: that family, with random weights."""
  folder = pathlib.Path(tempfile.mkdtemp())
  atexit.register(shutil.rmtree, folder)
  (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
  model = {"name": str(folder), "random_weights": True, "tokenizer": "builtin"}
  return {f"model__{x}": y for x, y in model.items()}
