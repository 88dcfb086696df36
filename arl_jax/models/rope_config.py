"""RoPE's settings, read from and written to a Hugging Face config."""

import math
from collections.abc import Mapping
from typing import Any

from arl_jax.errors import UsageError
from arl_jax.models import checks
from arl_jax.models.rope import Rope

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


def read(config: Mapping[str, Any], partial: bool = False) -> Rope:
  """Reads `rope_theta` with `rope_scaling`, or `rope_parameters`.

  `partial` says whether the family can rotate only a part of each head.
  """
  key = "max_position_embeddings"
  max_positions = checks.whole(key, config.get(key))
  nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
  if not isinstance(nested, dict) or any(type(x) is dict for x in nested.values()):
    raise checks.unsupported("RoPE setting", nested, "one mapping for all layers")
  outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
  given = {k: v for k, v in {**outer, **nested}.items() if v is not None}
  kind: Any = nested.get("rope_type", nested.get("type", "default"))
  checks.among("RoPE type", kind, [*_SETTINGS])
  share = checks.positive(
    "partial_rotary_factor", given.get("partial_rotary_factor", 1)
  )
  if share > 1 or (share < 1 and not partial):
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
  theta = checks.positive("rope_theta", given.get("rope_theta", Rope.theta))
  rope = Rope(kind, theta, **settings, share=share)
  if rope.high_freq_factor <= rope.low_freq_factor:
    raise UsageError("RoPE's high_freq_factor must be above its low_freq_factor.")
  return rope


def write(rope: Rope) -> dict[str, Any]:
  """The older spelling, which every version of transformers reads."""
  settings = {name: getattr(rope, name) for name in _SETTINGS[rope.rope_type]}
  scaling = {"rope_type": rope.rope_type, **settings} if settings else None
  return {"rope_theta": rope.theta, "rope_scaling": scaling}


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
