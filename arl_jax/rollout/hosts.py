"""Lets the processes of a run share what they have played."""

import pickle
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from arl_jax.engine.sizes import bucket


def owns(row: int, rows: int) -> bool:
  """Whether one of so many groups or workers is this process's. Each has a run."""
  return row * jax.process_count() // rows == jax.process_index()


def merged(own: dict[Any, Any]) -> dict[Any, Any]:
  """The entries of all processes, which must call this together."""
  if jax.process_count() == 1:
    return own
  data = pickle.dumps(own)
  longest = np.max(multihost_utils.process_allgather(np.int32(len(data))))
  padded = np.frombuffer(data.ljust(bucket(int(longest), 4096)), np.uint8)
  parts = multihost_utils.process_allgather(padded)
  return {key: x for part in parts for key, x in pickle.loads(part.tobytes()).items()}
