"""Rotary position embeddings (arXiv:2104.09864) and their context scalings."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.errors import UsageError
from arl_jax.models import checks

_ORIGINAL = "original_max_position_embeddings"

# Scalings whose frequencies follow the context's length ("dynamic", "longrope") are
# left out: cached keys would disagree with a full pass over the same tokens.
_SETTINGS = {
  "default": (),
  "linear": ("factor",),
  "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
  "yarn": (
    "factor",
    _ORIGINAL,
    "beta_fast",
    "beta_slow",
    "truncate",
    "attention_factor",
  ),
}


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

  @classmethod
  def from_config(cls, config: Mapping[str, Any], max_positions: int) -> "Rope":
    """Reads `rope_theta` with `rope_scaling`, or `rope_parameters`."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(type(x) is dict for x in nested.values()):
      raise checks.unsupported("RoPE setting", nested, "one mapping for all layers")
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    given = {k: v for k, v in {**outer, **nested}.items() if v is not None}
    kind: Any = nested.get("rope_type", nested.get("type", "default"))
    checks.among("RoPE type", kind, [*_SETTINGS])
    if (share := given.get("partial_rotary_factor", 1)) != 1:
      raise checks.unsupported("partial_rotary_factor", share, "1 (whole heads)")

    # Unlike the other settings, this one is taken from the top level first.
    original = config.get(_ORIGINAL) or given.get(_ORIGINAL, max_positions)
    given[_ORIGINAL] = checks.whole(_ORIGINAL, original)
    if kind == "yarn":
      given = {**_yarn_defaults(given, max_positions), **given}
    check: dict[str, Any] = {_ORIGINAL: checks.whole, "truncate": checks.boolean}
    settings: dict[str, Any] = {
      name: check.get(name, checks.positive)(f"RoPE's {name}", given.get(name))
      for name in _SETTINGS[kind]
    }
    theta = checks.positive("rope_theta", given.get("rope_theta", cls.theta))
    rope = cls(kind, theta, **settings)
    if rope.high_freq_factor <= rope.low_freq_factor:
      raise UsageError("RoPE's high_freq_factor must be above its low_freq_factor.")
    return rope

  def to_config(self) -> dict[str, Any]:
    """The older spelling, which every version of transformers reads."""
    settings = {name: getattr(self, name) for name in _SETTINGS[self.rope_type]}
    scaling = {"rope_type": self.rope_type, **settings} if settings else None
    return {"rope_theta": self.theta, "rope_scaling": scaling}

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
    """Cosines and sines `[B, T, 1, head_dim / 2]` for `[B, T]` positions."""
    angles = positions[..., None, None].astype(jnp.float32) * self.frequencies(head_dim)
    scale = self.attention_factor
    return jnp.cos(angles) * scale, jnp.sin(angles) * scale


def _yarn_defaults(given: Mapping[str, Any], max_positions: int) -> dict[str, Any]:
  factor = given.get("factor", max_positions / given[_ORIGINAL])
  growth = 0.1 * math.log(max(checks.positive("RoPE's factor", factor), 1))
  above, below = 1.0, 0.0
  if given.get("mscale") and given.get("mscale_all_dim"):
    above = checks.positive("RoPE's mscale", given["mscale"])
    below = checks.positive("RoPE's mscale_all_dim", given["mscale_all_dim"])
  return {
    "factor": factor,
    "beta_fast": Rope.beta_fast,
    "beta_slow": Rope.beta_slow,
    "truncate": Rope.truncate,
    "attention_factor": (1 + above * growth) / (1 + below * growth),
  }


def rotate(x: jax.Array, rotation: tuple[jax.Array, jax.Array]) -> jax.Array:
  """Rotates `[B, T, heads, d]` in float32, pairing entry i with entry i + d / 2."""
  cos, sin = rotation
  first, second = jnp.split(x.astype(jnp.float32), 2, -1)
  return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
