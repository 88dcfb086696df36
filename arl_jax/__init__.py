"""Agentic reinforcement learning in one compiled, sharded JAX program.

The names here are imported when first used, so that `arl_jax.losses` stays light.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from arl_jax.config.root import Config as Config
  from arl_jax.config.sources import load_config as load_config
  from arl_jax.learn.hooks import HookContext as HookContext
  from arl_jax.learn.hooks import StepHook as StepHook
  from arl_jax.run.build import build as build
  from arl_jax.run.commands.exporting import export as export
  from arl_jax.run.evaluating.comparison import compare as compare
  from arl_jax.run.evaluating.evaluation import evaluate as evaluate
  from arl_jax.run.training.loop import train as train

from arl_jax.errors import UsageError

__version__ = "0.1.0"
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
__all__ = ["UsageError", *_HOMES]
_MODULES = (
  *("advantages", "losses", "models", "sharding", "trajectory"),
  *("consult", "data", "envs", "graders", "hosted", "sandbox", "testing", "tools"),
)


def __getattr__(name: str) -> Any:
  if name in _HOMES:
    return getattr(importlib.import_module(f"arl_jax.{_HOMES[name]}"), name)
  if name in _MODULES:
    return importlib.import_module(f"arl_jax.{name}")
  raise AttributeError(f"module 'arl_jax' has no attribute {name!r}")
