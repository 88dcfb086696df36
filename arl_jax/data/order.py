"""The hash behind the train/test split, and the shuffled order of training."""

import functools
import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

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


def interleaved(
  weights: Sequence[float], first: int, size: int
) -> list[tuple[int, int]]:
  """For `size` positions from `first` on: a stream, and how often it came before.

  A stream's turns are evenly spaced, so each batch has nearly its exact share.

  >>> interleaved([2, 1, 0], first=0, size=4)
  [(0, 0), (1, 0), (0, 1), (0, 2)]
  """
  rates, half = {i: Fraction(x) for i, x in enumerate(weights) if x}, Fraction(1, 2)
  # Turn n of a stream is at the time (n + 1/2) / weight. Start a little before `first`.
  time = max(first - len(rates), 0) / sum(rates.values(), Fraction(0))
  counts = {i: math.floor(time * x + half) for i, x in rates.items()}
  turns = []
  for _ in range(sum(counts.values()), first + size):
    stream = min(rates, key=lambda i: (counts[i] + half) / rates[i])
    turns.append((stream, counts[stream]))
    counts[stream] += 1
  return turns[len(turns) - size :]


@functools.lru_cache(maxsize=64)
def _order(seed: tuple[int, ...], count: int) -> np.ndarray:
  # The legacy generator's stream is the one that NumPy promises never to change.
  return np.random.RandomState(seed).permutation(count)
