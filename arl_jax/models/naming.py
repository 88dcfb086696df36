"""The names of a decoder's weights in a Hugging Face checkpoint."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from arl_jax.models import configs, layout
from arl_jax.models.architecture import Architecture
from arl_jax.models.families import FAMILIES
from arl_jax.models.layout import VISION, Path

MODULES = {
  "query": "self_attn.q_proj",
  "key": "self_attn.k_proj",
  "value": "self_attn.v_proj",
  "output": "self_attn.o_proj",
  "query_norm": "self_attn.q_norm",
  "key_norm": "self_attn.k_norm",
  "gate": "mlp.gate_proj",
  "up": "mlp.up_proj",
  "down": "mlp.down_proj",
  "attention_norm": "input_layernorm",
  "mlp_norm": "post_attention_layernorm",
  "router": "mlp.gate.weight",
  "experts_gate_up": "mlp.experts.gate_up_proj",
  "experts_down": "mlp.experts.down_proj",
  "shared_gate": "mlp.shared_expert_gate.weight",
  "mixed": "linear_attn.in_proj_qkv",
  "delta_gate": "linear_attn.in_proj_z",
  "strength": "linear_attn.in_proj_b",
  "decay": "linear_attn.in_proj_a",
  "decay_rate": "linear_attn.A_log",
  "decay_bias": "linear_attn.dt_bias",
  "convolution": "linear_attn.conv1d.weight",
  "delta_norm": "linear_attn.norm",
  "delta_output": "linear_attn.out_proj",
}
"""The usual name of each module within a layer. A family may have others."""

_VISION_MODULES = MODULES | {
  "output": "self_attn.out_proj",
  "up": "mlp.fc1",
  "down": "mlp.fc2",
  "attention_norm": "layer_norm1",
  "mlp_norm": "layer_norm2",
}
_ENCODER, _EMBEDDING, _HEAD = (
  "model.vision_model",
  ".embed_tokens.weight",
  "lm_head.weight",
)
_VISION = {
  ("patches",): f"{_ENCODER}.embeddings.patch_embedding.weight",
  ("patch_bias",): f"{_ENCODER}.embeddings.patch_embedding.bias",
  ("positions",): f"{_ENCODER}.embeddings.position_embedding.weight",
  ("norm", "scale"): f"{_ENCODER}.post_layernorm.weight",
  ("norm", "bias"): f"{_ENCODER}.post_layernorm.bias",
  ("connector",): "model.connector.modality_projection.proj.weight",
}
_SUFFIXES = {
  "kernel": ".weight",
  "scale": ".weight",
  "bias": ".bias",
  "lora_a": ".lora_A.weight",
  "lora_b": ".lora_B.weight",
  "weight": "",
}


def is_wrapped(architecture: Architecture) -> bool:
  """Whether this is the text model of a checkpoint that has more."""
  return json.loads(architecture.config or "{}").get("model_type") in configs.WRAPPED


class Naming(NamedTuple):
  """One checkpoint's names: `text` is the decoder's module, and `head` a tensor."""

  architecture: Architecture
  text: str
  head: str = _HEAD

  @classmethod
  def of(cls, architecture: Architecture, stored: Collection[str] = ()) -> "Naming":
    """The names among those `stored`, or else those of transformers' modules."""
    text = "model.text_model" if architecture.vision else "model"
    text = "model.language_model" if is_wrapped(architecture) else text
    if FAMILIES[architecture.family].wrapper:  # Its releases have had several layouts.
      for known in "model.language_model", "language_model.model", "model":
        if known + _EMBEDDING in stored:
          outer = "language_model." * known.startswith("language_model")
          return cls(architecture, known, outer + _HEAD)
    return cls(architecture, text)

  @property
  def embedding(self) -> str:
    return self.text + _EMBEDDING

  def module(self, path: Path) -> str:
    """The name of a stacked weight's module, within its layer."""
    if path[0] == VISION:
      return _VISION_MODULES[path[-2]]
    return FAMILIES[self.architecture.family].tensors.get(path[-2]) or MODULES[path[-2]]

  def tensors(self, weights: Mapping[Path, Any], frozen: int) -> dict[Path, list[str]]:
    """The tensors that store each weight: one for each layer, if it is stacked."""
    outside = {(VISION, *path): name for path, name in _VISION.items()} | {
      ("embedding",): self.embedding,
      ("head",): self.head,
      ("norm", "scale"): f"{self.text}.norm.weight",
    }

    def names(path: Path, count: int) -> list[str]:
      if not layout.is_stacked(path):
        return [outside[path]]
      stack = f"{_ENCODER}.encoder" if path[0] == VISION else self.text
      first, step = frozen * (path[0] == "layers"), 1
      if path[1].isdigit():  # Its place in a block.
        first, step = first + int(path[1]), self.architecture.period
      name = self.module(path) + _SUFFIXES[path[-1]]
      return [f"{stack}.layers.{first + step * i}.{name}" for i in range(count)]

    return {path: names(path, x.shape[0]) for path, x in weights.items()}


def expert_tensors(name: str, count: int) -> list[list[str]]:
  """For a tensor of all experts, the tensors of each that it joins; else nothing.

  >>> expert_tensors("mlp.experts.gate_up_proj", 1)
  [['mlp.experts.0.gate_proj.weight', 'mlp.experts.0.up_proj.weight']]
  """
  start, found, joined = name.partition(".experts.")
  parts = joined.split("_")[:-1]
  return [
    [f"{start}{found}{i}.{x}_proj.weight" for x in parts]
    for i in range(count * bool(found))
  ]
