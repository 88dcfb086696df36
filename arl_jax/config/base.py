"""Dataclass fields that carry their own help text and limits."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, ClassVar

from arl_jax._utils import imports
from arl_jax.errors import UsageError, unknown


def setting(
  default: Any,
  help: str,
  *,
  least: float = -math.inf,
  above: float = -math.inf,
  most: float = math.inf,
  choices: Collection[str] = (),
  pluggable: bool = False,
) -> Any:
  """A config field. A number must be finite and in range, a string among `choices`.

  A `pluggable` field also takes a `module:Name`, or from Python what that names.
  """
  metadata = {
    "help": help,
    "range": (least, above, most),
    "choices": choices,
    "pluggable": pluggable,
  }
  if isinstance(default, dict):
    return dataclasses.field(default_factory=dict, metadata=metadata)
  return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
  """A section of the config, which checks its fields when it is made.

  Attributes:
    prefix: What comes before a field's name in its flag, such as `algo.`.
  """

  prefix: ClassVar[str] = ""

  def __post_init__(self) -> None:
    for field in dataclasses.fields(self):
      if not field.metadata:
        continue
      name, value = self.prefix + field.name, getattr(self, field.name)
      if field.metadata["pluggable"] and callable(value):
        object.__setattr__(self, field.name, value := imports.name_of(value))
      plugged = field.metadata["pluggable"] and ":" in value
      if (
        (choices := field.metadata["choices"]) and value not in choices and not plugged
      ):
        raise unknown(name, value, choices)
      if not isinstance(value, int | float):
        continue
      least, above, most = field.metadata["range"]
      for broken, rule in [
        (not abs(value) < math.inf, "finite"),
        (value < least, f"at least {least}"),
        (value <= above, f"above {above}"),
        (value > most, f"at most {most}"),
      ]:
        if broken:
          raise UsageError(f"{name} must be {rule}, not {value}.")
