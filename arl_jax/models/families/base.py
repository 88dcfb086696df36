"""What a family's file says, and checked access to a config for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from arl_jax.errors import UsageError
from arl_jax.models import checks

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Settings(dict[str, Any]):
  """A config, whose values are checked as they are read."""

  def size(self, key: str, default: int | None = None, least: int = 1) -> int:
    return checks.whole(key, default if self.get(key) is None else self[key], least)

  def flag(self, key: str) -> bool:
    return checks.boolean(key, self.get(key) or False)

  def number(self, key: str, default: float = 1.0) -> float:
    return checks.positive(key, self.get(key, default))

  def require(self, key: str, *values: Any) -> None:
    """Refuses any other value of a key. An absent one counts as the first."""
    checks.among(key, self.get(key, values[0]), [*values])

  def kinds(self, default: Callable[[int], str], *supported: str) -> Sequence[str]:
    """Each layer's entry in `layer_types`, or else the `default` of its index."""
    layers = self.size("num_hidden_layers")
    kinds = self.get("layer_types") or [*map(default, range(layers))]
    if not isinstance(kinds, list) or len(kinds) != layers:
      raise UsageError(f"layer_types must list {layers} layers; got {kinds!r:.60}.")
    for kind in kinds:
      checks.among("Layer type", kind, [*supported])
    return kinds

  def windows(self, slides: Callable[[int], bool]) -> tuple[int, ...]:
    """`Architecture.windows`. Without `layer_types`, `slides` says which have one."""
    kinds = self.kinds(lambda i: SLIDING if slides(i) else FULL, FULL, SLIDING)
    if self.get("sliding_window") is None or SLIDING not in kinds:
      return ()
    return tuple(self.size("sliding_window") * (x == SLIDING) for x in kinds)

  def biases(self) -> dict[str, bool]:
    """The parts that `attention_bias` decides."""
    return dict.fromkeys(("qkv_bias", "output_bias"), self.flag("attention_bias"))


class Wrapper(NamedTuple):
  """A model with an image encoder, whose config has the text model's in `text_config`.

  Attributes:
    model_type, name: Its type, and its class in transformers.
    tied: Whether it ties the embeddings, unless its own config says.
  """

  model_type: str
  name: str
  tied: bool


class Family(NamedTuple):
  """How a family differs from a Llama without biases.

  Attributes:
    name: Its causal language model's class in transformers.
    defaults: What transformers assumes for a key that a config leaves out.
    parts: Reads the fields of `Architecture` that differ, and refuses what it cannot.
    tensors: The modules that have other names than in `naming.MODULES`.
    wrapper: A model that has this one as its text model.
    unread: A pattern for the tensors that are no part of the text model.
    splits_experts: Whether its released checkpoints have tensors for each expert.
  """

  name: str
  defaults: Mapping[str, Any]
  parts: Callable[[Settings], dict[str, Any]]
  tensors: Mapping[str, str] = {}
  wrapper: Wrapper | None = None
  unread: str = "(?!)"
  splits_experts: bool = False
