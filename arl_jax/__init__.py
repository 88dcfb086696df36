"""Agentic reinforcement learning in one compiled, sharded JAX program.

The names here are imported when first used, so that `arl_jax.losses` stays light.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from arl_jax.config.root import Config
  from arl_jax.config.sources import load_config
  from arl_jax.learn.hooks import HookContext, StepHook
  from arl_jax.run.build import build
  from arl_jax.run.commands.exporting import export
  from arl_jax.run.evaluating.comparison import compare
  from arl_jax.run.evaluating.evaluation import evaluate
  from arl_jax.run.training.loop import train

from arl_jax.errors import UsageError

__version__ = "0.1.0"
__all__ = [
  "Config",
  "HookContext",
  "StepHook",
  "UsageError",
  "build",
  "compare",
  "evaluate",
  "export",
  "load_config",
  "train",
]

LOCAL_MODELS = "arl_jax.run.local_models:answer"
"""Serves the local models of `consult`, which workers import without JAX."""

_HOMES = {
  "Config": "config.root",
  "HookContext": "learn.hooks",
  "StepHook": "learn.hooks",
  "build": "run.build",
  "compare": "run.evaluating.comparison",
  "evaluate": "run.evaluating.evaluation",
  "export": "run.commands.exporting",
  "load_config": "config.sources",
  "train": "run.training.loop",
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
