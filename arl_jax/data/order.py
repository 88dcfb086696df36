"""The hash behind the train/test split, and the shuffled order of training."""

import functools
import hashlib

import numpy as np


def digest(text: str) -> int:
  """A uint32. It decides what is held out, so it must never change."""
  return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:4])


def shuffled(seed: tuple[int, ...], count: int, first: int, size: int) -> list[int]:
  """`size` indices from position `first` on. Each epoch of `count` is reshuffled.

  >>> sorted(shuffled((0,), 3, first=3, size=3))
  [0, 1, 2]
  """
  places = (divmod(i, count) for i in range(first, first + size))
  return [int(_order((*seed, epoch), count)[place]) for epoch, place in places]


@functools.lru_cache(maxsize=64)
def _order(seed: tuple[int, ...], count: int) -> np.ndarray:
  # The legacy generator's stream is the one that NumPy promises never to change.
  return np.random.RandomState(seed).permutation(count)
