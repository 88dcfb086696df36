"""Configs are read exactly, or refused by name."""

import families
import pytest

from arl_jax.errors import UsageError
from arl_jax.models import Architecture

CONFIG = {
  "model_type": "qwen2",
  "vocab_size": 40,
  "hidden_size": 24,
  "intermediate_size": 32,
  "num_hidden_layers": 2,
  "num_attention_heads": 6,
  "num_key_value_heads": 3,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "high_freq_factor": 4}
SEEING = {
  "model_type": "idefics3",
  "text_config": CONFIG,
  "vision_config": {"patch_size": 16},
}


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"model_type": "gpt2"}, "'gpt2'.*llama, qwen2, qwen3"),
    ({"model_type": None}, "model_type"),
    ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequence"),
    ({"hidden_act": "gelu"}, "'gelu'.*silu"),
    ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
    ({"is_causal": False}, "is_causal"),
    ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
    ({"layer_types": ["full_attention"]}, "must list 2 layers"),
    ({"model_type": "granitemoehybrid"}, "'mamba'"),
    (families.CONFIGS["granite4"] | {"num_local_experts": 8}, "num_local_experts"),
    (families.CONFIGS["granite4"] | {"position_embedding_type": "nope"}, "'nope'"),
    (families.CONFIGS["gemma3"] | {"final_logit_softcapping": 30}, "softcapping"),
    (families.CONFIGS["qwen3_moe"] | {"mlp_only_layers": [0]}, "mlp_only_layers"),
    (families.CONFIGS["qwen3_moe"] | {"num_experts": 1}, "more than num_experts"),
    (families.CONFIGS["qwen3_5"] | {"num_hidden_layers": 5}, "blocks of equal length"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'.*llama3, yarn"),
    ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
    ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral'"),
    ({"rope_parameters": {"full_attention": {"rope_theta": 1}}}, "all layers"),
    ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
    ({"rope_scaling": LLAMA3}, "low_freq_factor"),
    ({"rope_scaling": {**LLAMA3, "low_freq_factor": 4}}, "above its low_freq_factor"),
    ({"hidden_size": None}, "hidden_size"),
    ({"vocab_size": "40"}, "vocab_size"),
    ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ({"num_key_value_heads": 4}, "key-value heads"),
    (SEEING | {"model_type": "smolvlm"}, "'smolvlm'.*idefics3"),
    (SEEING | {"architectures": ["Idefics3Model"]}, "Idefics3Model"),
    (SEEING | {"quantization_config": {"quant_method": "awq"}}, "quantised"),
    (SEEING | {"text_config": None}, "text_config must be"),
    (SEEING | {"text_config": {"model_type": "mistral"}}, "text_config.*'mistral'"),
    (SEEING | {"vision_config": {"hidden_act": "relu"}}, "'relu'.*gelu_pytorch_tanh"),
    (SEEING | {"vision_config": {"num_channels": 1}}, "num_channels"),
    (SEEING | {"vision_config": {"image_size": [8, 16]}}, "image_size"),
    (SEEING | {"scale_factor": 3}, "scale_factor"),
  ],
)
def test_refusals(change, message):
  with pytest.raises(UsageError, match=message):
    Architecture.from_config({**CONFIG, **change})


@pytest.mark.parametrize(
  "change",
  [{"use_sliding_window": False}, {"max_window_layers": 2}, {"sliding_window": 32768}],
)
def test_a_sliding_window_that_never_acts_is_accepted(change):
  found = Architecture.from_config({**CONFIG, **SLIDING, **change})
  assert found == Architecture.from_config(CONFIG)


@pytest.mark.parametrize(
  "change",
  [
    {"tie_word_embeddings": True, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "head_dim": 8},
    {"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4}},
    {"rope_parameters": {**LLAMA3, "low_freq_factor": 1, "rope_theta": 5e5}},
    SEEING | {"tie_word_embeddings": True, "scale_factor": 7, "image_token_id": 3},
    SLIDING,
    *families.CONFIGS.values(),
  ],
)
def test_a_written_config_reads_back(change):
  architecture = Architecture.from_config({**CONFIG, **change})
  assert Architecture.from_config(architecture.to_config()) == architecture
