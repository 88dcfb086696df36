"""Checks of single settings, which name the setting when they fail."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from arl_jax.errors import UsageError


def whole(name: str, value: Any, least: int = 1) -> int:
  """`value`, if it is a whole number of at least `least`."""
  integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
  if not integral or value < least:
    raise UsageError(f"{name} must be a whole number, {least} or more; got {value!r}.")
  return int(value)


def positive(name: str, value: Any) -> float:
  """`value`, if it is a finite number above zero."""
  real = isinstance(value, numbers.Real) and not isinstance(value, bool)
  if not real or not 0 < value < math.inf:
    raise UsageError(f"{name} must be a number above 0; got {value!r}.")
  return float(value)


def boolean(name: str, value: Any) -> bool:
  """`value`, if it is true or false."""
  if not isinstance(value, bool):
    raise UsageError(f"{name} must be true or false; got {value!r}.")
  return value


def section(name: str, value: Any) -> Mapping[str, Any]:
  """`value`, if it is a config within a config."""
  if not isinstance(value, Mapping):
    raise UsageError(f"{name} must be a JSON object; got {value!r}.")
  return value


def among(name: str, value: Any, supported: list[Any]) -> None:
  """Refuses a value that is not one of the `supported` values."""
  if value not in supported:
    raise unsupported(name, value, ", ".join(map(str, supported)))


def unsupported(what: str, value: object, supported: str) -> UsageError:
  """An error for a feature that the decoder would not reproduce exactly."""
  return UsageError(f"{what} {value!r} is not supported. Supported: {supported}.")
