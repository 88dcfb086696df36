"""Lets the processes of a run share what they have played."""

import pickle
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from arl_jax.engine.sizes import bucket

_PIECE = 2**24  # The most bytes that a process sends at once, through its devices.


def owns(number: int) -> bool:
  """Whether a group of a batch, or a worker's slot, is this process's."""
  return number % jax.process_count() == jax.process_index()


def merged(own: dict[Any, Any]) -> dict[Any, Any]:
  """The entries of all processes, which must call this together."""
  if jax.process_count() == 1:
    return own
  data = pickle.dumps(own)
  kilobytes = multihost_utils.process_allgather(np.int32(len(data) // 1024 + 1))
  longest = 1024 * int(np.max(kilobytes))
  size, parts = min(bucket(longest, 4096), _PIECE), []
  for start in range(0, longest, size):
    piece = np.frombuffer(data[start : start + size].ljust(size), np.uint8)
    parts.append(multihost_utils.process_allgather(piece))
  each = (pickle.loads(x.tobytes()) for x in np.concatenate(parts, 1))
  return {key: x for part in each for key, x in part.items()}
