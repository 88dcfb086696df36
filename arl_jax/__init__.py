"""Agentic reinforcement learning in one compiled, sharded JAX program.

The names here are imported when first used, so that `arl_jax.losses` stays light.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from arl_jax.run.assembly import build
  from arl_jax.run.comparison import compare
  from arl_jax.run.config import Config
  from arl_jax.run.evaluation import evaluate
  from arl_jax.run.exporting import export
  from arl_jax.run.loop import train
  from arl_jax.run.sources import load_config

from arl_jax.errors import UsageError

__version__ = "0.1.0"
__all__ = [
  "Config",
  "UsageError",
  "build",
  "compare",
  "evaluate",
  "export",
  "load_config",
  "train",
]

_HOMES = {
  "Config": "run.config",
  "build": "run.assembly",
  "compare": "run.comparison",
  "evaluate": "run.evaluation",
  "export": "run.exporting",
  "load_config": "run.sources",
  "train": "run.loop",
}
_MODULES = (
  "advantages",
  "consult",
  "data",
  "envs",
  "graders",
  "hosted",
  "losses",
  "models",
  "sandbox",
  "sharding",
  "testing",
  "tools",
  "trajectory",
)


def __getattr__(name: str) -> Any:
  if name in _HOMES:
    return getattr(importlib.import_module(f"arl_jax.{_HOMES[name]}"), name)
  if name in _MODULES:
    return importlib.import_module(f"arl_jax.{name}")
  raise AttributeError(f"module 'arl_jax' has no attribute {name!r}")
