"""Lets the processes of a run share their environments' answers."""

import pickle
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from arl_jax.sampling.sampler import bucket


def owns(row: int, rows: int) -> bool:
  """Whether this process runs a row's environment. Each has a run of the rows."""
  return row * jax.process_count() // rows == jax.process_index()


def merged(own: dict[Any, Any]) -> dict[Any, Any]:
  """The entries of all processes, which must call this together.

  With the same answers, they all choose the same bucket and stop at the same turn.
  """
  if jax.process_count() == 1:
    return own
  data = pickle.dumps(own)
  longest = np.max(multihost_utils.process_allgather(np.int32(len(data))))
  padded = np.frombuffer(data.ljust(bucket(int(longest), 4096)), np.uint8)
  parts = multihost_utils.process_allgather(padded)
  return {key: x for part in parts for key, x in pickle.loads(part.tobytes()).items()}
