"""Rounds numbers to keep the page small."""

import math
from typing import Any

import numpy as np


def short(value: Any) -> Any:
  """A JSON value with floats rounded to six digits, and `None` for non-finite ones.

  >>> short({"a": [1 / 3, 1234567.0, float("nan"), True]})
  {'a': [0.333333, 1234567, None, True]}
  """
  if isinstance(value, dict):
    return {name: short(x) for name, x in value.items()}
  if isinstance(value, list | np.ndarray):
    return [short(x) for x in value]
  if not isinstance(value, float):
    return value
  if not math.isfinite(value):
    return None
  return int(value) if value.is_integer() else float(f"{value:.6g}")
