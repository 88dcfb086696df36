"""Finds a stop string in sampled tokens, inside a compiled program."""

import numpy as np

from arl_jax.errors import UsageError
from arl_jax.text.vocabulary import Vocabulary


def matcher(vocabulary: Vocabulary, text: str) -> np.ndarray:
  """A table that finds `text` in a stream of tokens, wherever their borders fall.

  Returns:
    `[n + 1, size]` for n bytes of text. Entry `[k, t]` is how many of those bytes
    are matched after token t, if k were before it. Once n, it stays n.
  """
  goal = text.encode()
  if len(goal) > 255:
    raise UsageError(f"The delimiter {text[:20]!r}... is over 255 bytes. Shorten it.")
  step = np.full((len(goal) + 1, 256), len(goal), np.uint8)
  for matched in range(len(goal)):
    for byte in range(256):
      seen = goal[:matched] + bytes([byte])
      step[matched, byte] = max(
        n for n in range(matched + 2) if seen.endswith(goal[:n])
      )
  table = np.tile(np.arange(len(goal) + 1, dtype=np.uint8)[:, None], vocabulary.size)
  for place in range(vocabulary.bytes.lengths.max()):
    (going,) = np.nonzero(vocabulary.bytes.lengths > place)
    byte_values = vocabulary.bytes.values[vocabulary.bytes.starts[going] + place]
    table[:, going] = step[table[:, going], byte_values]
  return table
