"""Rotary position embeddings (arXiv:2104.09864) and their context scalings."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Rope:
  """RoPE's settings. Fields are named as in `config.json`.

  Attributes:
    rope_type: "default", "linear", "llama3" or "yarn" (arXiv:2309.00071).
    theta: The base: pair i of a head of size d has frequency `theta ** (-2i / d)`.
    factor: The scaling factor, which divides the frequency of a fully scaled pair.
    original_max_position_embeddings: The context's length before scaling.
    low_freq_factor: llama3: pairs with fewer cycles in that length are fully scaled.
    high_freq_factor: llama3: pairs with more cycles are not scaled.
    beta_slow: yarn: as `low_freq_factor`.
    beta_fast: yarn: as `high_freq_factor`.
    truncate: yarn: whether those two bounds are rounded outwards to whole pairs.
    attention_factor: yarn: multiplies both queries and keys.
    share: The part of each head that is rotated, from its start.
  """

  rope_type: str = "default"
  theta: float = 10_000.0
  factor: float = 1.0
  original_max_position_embeddings: int = 0
  low_freq_factor: float = 1.0
  high_freq_factor: float = 4.0
  beta_slow: float = 1.0
  beta_fast: float = 32.0
  truncate: bool = True
  attention_factor: float = 1.0
  share: float = 1.0

  def frequencies(self, head_dim: int) -> np.ndarray:
    """`[head_dim / 2]` float32: each pair's rotation per token, in radians."""
    # Float32, as in pretraining: a rounding difference is multiplied by the position.
    pairs = np.arange(head_dim // 2, dtype=np.float32)
    plain = 1 / np.float32(self.theta) ** (2 * pairs / head_dim)
    slowed: Any = 1.0
    if self.rope_type == "llama3":
      turns = plain * self.original_max_position_embeddings / math.tau
      slowed = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
    elif self.rope_type == "yarn":
      first, last = self._yarn_ramp(head_dim)
      slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    return (plain * (1 - slowed) + plain / self.factor * slowed).astype(np.float32)

  def _yarn_ramp(self, head_dim: int) -> tuple[float, float]:
    """The pairs at which scaling starts and is complete."""
    most_turns = self.original_max_position_embeddings / math.tau
    first, last = (
      head_dim / 2 * math.log(most_turns / turns, self.theta)
      for turns in (self.beta_fast, self.beta_slow)
    )
    if self.truncate:
      first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)

  def rotation(
    self, positions: jax.Array, head_dim: int
  ) -> tuple[jax.Array, jax.Array]:
    """Cosines and sines `[B, T, 1, pairs]` for `[B, T]` positions."""
    frequencies = self.frequencies(int(head_dim * self.share))
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    scale = self.attention_factor
    return jnp.cos(angles) * scale, jnp.sin(angles) * scale


def rotate(x: jax.Array, rotation: tuple[jax.Array, jax.Array]) -> jax.Array:
  """Rotates `[B, T, heads, d]` in float32, pairing entry i with entry i + pairs."""
  (cos, sin), pairs = rotation, rotation[0].shape[-1]
  a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], -1)
  return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)
