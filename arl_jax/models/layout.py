"""Each weight's named axes, and its place in a Hugging Face checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

Path = tuple[Any, ...]
"""The keys that lead to a weight, such as `("layers", "query", "kernel")`."""

Names = tuple[str | None, ...]

HEAD = "lm_head.weight"
VISION = "vision"
"""The key of the image encoder's weights."""

_HEADS = ("heads", None)

# A module's name in a checkpoint, the axes that it reads, and those that it writes.
_LAYER: dict[str, tuple[str, Names, Names]] = {
  "query": ("self_attn.q_proj", ("embed",), _HEADS),
  "key": ("self_attn.k_proj", ("embed",), _HEADS),
  "value": ("self_attn.v_proj", ("embed",), _HEADS),
  "output": ("self_attn.o_proj", _HEADS, ("embed",)),
  "gate": ("mlp.gate_proj", ("embed",), ("mlp",)),
  "up": ("mlp.up_proj", ("embed",), ("mlp",)),
  "down": ("mlp.down_proj", ("mlp",), ("embed",)),
  "query_norm": ("self_attn.q_norm", (), (None,)),
  "key_norm": ("self_attn.k_norm", (), (None,)),
  "attention_norm": ("input_layernorm", (), (None,)),
  "mlp_norm": ("post_attention_layernorm", (), (None,)),
}
_VISION_LAYER = {name: _LAYER[name] for name in ("query", "key", "value")} | {
  "output": ("self_attn.out_proj", _HEADS, ("embed",)),
  "up": ("mlp.fc1", ("embed",), ("mlp",)),
  "down": ("mlp.fc2", ("mlp",), ("embed",)),
  "attention_norm": ("layer_norm1", (), (None,)),
  "mlp_norm": ("layer_norm2", (), (None,)),
}
_ENCODER = "model.vision_model"
_PATCHES = f"{_ENCODER}.embeddings.patch_embedding"
# The weights that belong to no layer. `{text}` is the decoder's module.
_OUTSIDE: dict[Path, tuple[str, Names]] = {
  ("embedding",): ("{text}.embed_tokens.weight", ("vocab", "embed")),
  ("head",): (HEAD, ("vocab", "embed")),
  ("norm", "scale"): ("{text}.norm.weight", (None,)),
  (VISION, "patches"): (f"{_PATCHES}.weight", ("embed", None, None, None)),
  (VISION, "patch_bias"): (f"{_PATCHES}.bias", (None,)),
  (VISION, "positions"): (
    f"{_ENCODER}.embeddings.position_embedding.weight",
    (None, "embed"),
  ),
  (VISION, "norm", "scale"): (f"{_ENCODER}.post_layernorm.weight", (None,)),
  (VISION, "norm", "bias"): (f"{_ENCODER}.post_layernorm.bias", (None,)),
  (VISION, "connector"): (
    "model.connector.modality_projection.proj.weight",
    ("embed", "mlp"),
  ),
}
_SUFFIXES = {
  "kernel": "weight",
  "scale": "weight",
  "bias": "bias",
  "lora_a": "lora_A.weight",
  "lora_b": "lora_B.weight",
}

PROJECTIONS = [name.split(".")[1] for name, inputs, _ in _LAYER.values() if inputs]


def is_stacked(path: Path) -> bool:
  """Whether the weight has a leading axis of layers."""
  return path not in _OUTSIDE


def is_adapter(path: Path) -> bool:
  """Whether the weight is one of LoRA's two factors."""
  return path[-1] in ("lora_a", "lora_b")


def _module(path: Path) -> tuple[str, Names, Names]:
  return (_VISION_LAYER if path[0] == VISION else _LAYER)[path[-2]]


def _sides(path: Path) -> tuple[Names, Names]:
  """The input and output axes of one layer's part of a weight."""
  if not is_stacked(path):
    return (), _OUTSIDE[path][1]
  _, inputs, outputs = _module(path)
  return {
    "kernel": (inputs, outputs),
    "lora_a": (inputs, (None,)),
    "lora_b": ((None,), outputs),
  }.get(path[-1], ((), outputs))


def axes(path: Path) -> Names:
  """The weight's axes, named as in `arl_jax.sharding.RULES`."""
  inputs, outputs = _sides(path)
  return (None, *outputs, *inputs) if is_stacked(path) else outputs


def stored_axes(path: Path) -> list[tuple[int, ...]]:
  """For each axis of the stored tensor, the axes of one layer's weight that it merges.

  Checkpoints hold a projection as `[outputs, inputs]`, with heads flattened.

  >>> stored_axes(("layers", "query", "kernel"))  # [heads, head_dim, width]
  [(0, 1), (2,)]
  """
  inputs, outputs = map(len, _sides(path))
  if not is_stacked(path):
    return [(axis,) for axis in range(outputs)]
  groups = tuple(range(outputs)), tuple(range(outputs, outputs + inputs))
  return [group for group in groups if group]


def stored_shape(path: Path, shape: tuple[int, ...]) -> tuple[int, ...]:
  """The shape of each tensor that stores a weight of this shape."""
  part = shape[1:] if is_stacked(path) else shape
  return tuple(math.prod(part[axis] for axis in group) for group in stored_axes(path))


def stored_names(
  weights: Mapping[Path, Any], frozen_layers: int
) -> dict[Path, list[str]]:
  """The tensors that store each of a model's weights: one per layer, if stacked."""
  text = "model.text_model" if any(path[0] == VISION for path in weights) else "model"

  def names(path: Path, layers: int) -> list[str]:
    if not is_stacked(path):
      return [_OUTSIDE[path][0].format(text=text)]
    stack = f"{_ENCODER}.encoder" if path[0] == VISION else text
    first = frozen_layers if path[0] == "layers" else 0
    name = f"{_module(path)[0]}.{_SUFFIXES[path[-1]]}"
    return [f"{stack}.layers.{first + layer}.{name}" for layer in range(layers)]

  return {path: names(path, x.shape[0]) for path, x in weights.items()}
