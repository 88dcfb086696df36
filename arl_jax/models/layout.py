"""Each weight's named axes, and its shape in a Hugging Face checkpoint."""

import itertools
import math
from typing import Any

Path = tuple[Any, ...]
"""The keys that lead to a weight, such as `("layers", "query", "kernel")`."""

Names = tuple[str | None, ...]

VISION = "vision"
"""The key of the image encoder's weights."""

_ONE, _EMBED, _MLP, _HEADS = (None,), ("embed",), ("mlp",), ("heads", None)

# The axes of a module's weight in one layer, grouped as a checkpoint merges them. A
# projection has its outputs, and then its inputs. Any other module has a vector.
_LAYER: dict[str, tuple[Names, ...]] = {
  **dict.fromkeys(("query", "key", "value", "delta_gate"), (_HEADS, _EMBED)),
  **dict.fromkeys(("output", "delta_output"), (_EMBED, _HEADS)),
  **dict.fromkeys(("gate", "up", "mixed"), (_MLP, _EMBED)),
  **dict.fromkeys(("router", "shared_gate", "strength", "decay"), (_ONE, _EMBED)),
  "down": (_EMBED, _MLP),
  "gate_up": ((None, "mlp"), _EMBED),
  "experts_gate_up": (_ONE, (None, "mlp"), _EMBED),
  "experts_down": (_ONE, _EMBED, _MLP),
  "convolution": (_ONE, _ONE, _ONE),
}
_OUTSIDE: dict[Path, Names] = {
  ("embedding",): ("vocab", "embed"),
  ("head",): ("vocab", "embed"),
  ("norm", "scale"): _ONE,
  (VISION, "patches"): ("embed", None, None, None),
  (VISION, "patch_bias"): _ONE,
  (VISION, "positions"): (None, "embed"),
  (VISION, "norm", "scale"): _ONE,
  (VISION, "norm", "bias"): _ONE,
  (VISION, "connector"): ("embed", "mlp"),
}


def is_stacked(path: Path) -> bool:
  """Whether the weight has a leading axis of layers."""
  return path not in _OUTSIDE


def is_adapter(path: Path) -> bool:
  """Whether the weight is one of LoRA's two factors."""
  return path[-1] in ("lora_a", "lora_b")


def _groups(path: Path) -> tuple[Names, ...]:
  if not is_stacked(path):
    return tuple((x,) for x in _OUTSIDE[path])
  groups = _LAYER.get(path[-2], (_ONE,))
  parts = {
    "lora_a": (_ONE, groups[-1]),
    "lora_b": (groups[0], _ONE),
    "bias": groups[:1],
  }
  return parts.get(path[-1], groups)


def axes(path: Path) -> Names:
  """The weight's axes, named as in `arl_jax.sharding.RULES`."""
  return sum(_groups(path), _ONE if is_stacked(path) else ())


def stored_axes(path: Path) -> list[tuple[int, ...]]:
  """For each axis of the stored tensor, the axes of one layer's weight that it merges.

  Checkpoints hold a projection as `[outputs, inputs]`, with heads flattened.

  >>> stored_axes(("layers", "query", "kernel"))  # [heads, head_dim, width]
  [(0, 1), (2,)]
  """
  numbers = itertools.count()
  return [tuple(next(numbers) for _ in group) for group in _groups(path)]


def stored_shape(path: Path, shape: tuple[int, ...]) -> tuple[int, ...]:
  """The shape of each tensor that stores a weight of this shape."""
  part = shape[1:] if is_stacked(path) else shape
  return tuple(math.prod(part[axis] for axis in group) for group in stored_axes(path))
