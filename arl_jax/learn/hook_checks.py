"""Turns the mistakes that a hook can make into messages that name them."""

import difflib
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax._utils import imports
from arl_jax.config.root import Config
from arl_jax.errors import UsageError
from arl_jax.learn.hooks import StepHook

_METHODS = {x for x, y in vars(StepHook).items() if callable(y) and x[0] != "_"}


def load(path: str, config: Config) -> StepHook:
  """The user's hook that `module:Class` names."""
  kind = imports.load(path)
  if not (isinstance(kind, type) and issubclass(kind, StepHook)):
    raise UsageError(f"{path} in train.hooks must be a subclass of arl_jax.StepHook.")
  if [*inspect.signature(kind).parameters][:1] != ["config"]:
    raise UsageError(f"{path} is made as {kind.__name__}(config). Take that argument.")
  own = {x for x in dir(kind) if getattr(kind, x) != getattr(StepHook, x, None)}
  for name in (x for x in own - _METHODS if callable(getattr(kind, x)) and x[0] != "_"):
    for meant in difflib.get_close_matches(name, _METHODS - own, 1, 0.9):
      raise UsageError(f"Nothing calls {path}.{name}. Did you mean {meant}?")
  if not own & _METHODS:
    raise UsageError(f"{path} must define some of: {', '.join(sorted(_METHODS))}.")
  if "kl_coef" in own and not config.algo.kl_coef:
    raise UsageError(f"{path}.kl_coef needs a KL term. Set --algo.kl_coef above 0.")
  return kind(config)


def check_result(who: str, method: str, inputs: tuple[Any, ...], result: Any) -> None:
  """Refuses what a method returned, if the step could not use it."""
  if method in ("after_rollout", "after_update"):
    if result is not None:
      raise UsageError(f"What {who} returns is not used. Assign to context.state.")
  elif method == "loss":
    _check_shapes(who, {"loss": result}, inputs[0].log_prob, "token")
  elif result is None or (method != "kl_coef" and type(result) is not type(inputs[0])):
    raise UsageError(
      f"{who} must return its input, edited, not {type(result).__name__}."
    )
  elif method == "choose_tasks":
    check_like(f"The tasks of {who}", inputs[0][:2], result[:2])
  elif method == "before_update":
    _check_shapes(
      who,
      {x: getattr(result, x) for x in result._fields[2:6]},
      result.tokens.ids,
      "token",
    )
  elif method != "kl_coef":
    _check_shapes(who, result.turns.rewards, result.turns.valid, "turn")


def check_like(what: str, old: Any, new: Any) -> None:
  """Refuses a change of structure, of shape, or of the kind of number."""

  def describe(x: Any) -> str:
    return f"{jnp.result_type(x).name.rstrip('0123456789')}{list(jnp.shape(x))}"

  old, new = jax.tree.map(describe, (old, new))
  if old != new:
    raise UsageError(f"{what} changed from {old} to {new}. Keep the shapes and dtypes.")


def _check_shapes(who: str, arrays: dict[str, Any], like: Any, unit: str) -> None:
  for name, x in arrays.items():
    if (shape := getattr(x, "shape", ())) != like.shape:
      raise UsageError(
        f"{who} gave {name!r} the shape {shape}. Give one number for each {unit}, "
        f"{like.shape}."
      )
