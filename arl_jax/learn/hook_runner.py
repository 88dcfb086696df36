"""Calls the hooks of a step, and checks what they return."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from arl_jax.errors import UsageError
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.learn.objective import Batch
from arl_jax.learn.state import TrainState
from arl_jax.trajectory import Trajectory


class Hooks:
  """Calls several hooks in order, each with its own part of `TrainState.carried`."""

  def __init__(self, hooks: Sequence[StepHook]):
    self._hooks = {x.name or type(x).__name__: x for x in hooks}
    if len(self._hooks) < len(hooks):
      raise UsageError("Two hooks have the same `name`. Rename one, or leave it out.")

  def init(self, blank: Trajectory) -> dict[str, Any]:
    """The first states, by name."""
    states = {name: hook.init(blank) for name, hook in self._hooks.items()}
    return {name: _as_arrays(x) for name, x in states.items() if x is not None}

  def define(self, method: str) -> bool:
    """Whether any of the hooks overrides a method."""
    plain = getattr(StepHook, method)
    return any(getattr(type(x), method) is not plain for x in self._hooks.values())

  def bind(
    self, state: TrainState, key: jax.Array, metrics: Any = None, played: Any = None
  ) -> "BoundHooks":
    """The hooks with their contexts. Those that may log get the step's `metrics`."""
    bound = {}
    for name, hook in self._hooks.items():
      # No group, and no other use of a key, has a number this high.
      own = jax.random.fold_in(key, hook.stream or zlib.crc32(name.encode()) | 2**31)
      copy = jax.tree.map(lambda x: x, state.carried.get(name))
      log = {} if metrics is None else metrics
      context = HookContext(copy, log, state.step, own, state.aux_models, played)
      bound[name] = hook, context
    return BoundHooks(bound, state.carried)


class BoundHooks:
  """Hooks with their contexts, for one part of one step."""

  def __init__(self, bound: dict[str, tuple[StepHook, HookContext]], carried: Any):
    self._bound, self._carried = bound, carried

  def each(self, method: str, *inputs: Any) -> list[Any]:
    """What each hook's method returns for the same inputs."""
    return [self._call(name, method, *inputs) for name in self._bound]

  def edit(self, method: str, value: Any) -> Any:
    """Passes a value through each hook's method in turn."""
    for name in self._bound:
      if (value := self._call(name, method, value)) is None:
        raise UsageError(f"{name}.{method} returned nothing. Return its input, edited.")
      if isinstance(value, Trajectory):
        _check_shapes(
          f"{name}.{method}", value.turns.rewards, value.turns.valid, "turn"
        )
      elif isinstance(value, Batch):
        arrays = {x: getattr(value, x) for x in Batch._fields[2:6]}
        _check_shapes(f"{name}.{method}", arrays, value.tokens.ids, "token")
    return value

  def carried(self) -> dict[str, Any]:
    """`TrainState.carried`, with the hooks' states as they are now."""
    carried = dict(self._carried)
    for name, (_, context) in self._bound.items():
      old, new = carried.get(name), _as_arrays(context.state)
      if _shapes(old) != _shapes(new):
        raise UsageError(
          f"The state of {name} changed from the shapes {_shapes(old)} to "
          f"{_shapes(new)}. Keep the structure and shapes that its init() returns."
        )
      carried |= {} if old is None else {name: optax.tree.cast_like(new, old)}
    return carried

  def _call(self, name: str, method: str, *inputs: Any) -> Any:
    hook, context = self._bound[name]
    before, logged = jax.tree.leaves(context.state), len(context.metrics)
    result = getattr(hook, method)(context, *inputs)
    if method == "loss" and type(hook).loss is not StepHook.loss:
      _check_shapes(f"{name}.loss", {"loss": result}, inputs[0].log_prob, "token")
    changed = [*map(id, before)] != [*map(id, jax.tree.leaves(context.state))]
    reads = method in ("choose_tasks", "add_rewards", "loss")
    logs = len(context.metrics) > logged
    if (reads and changed) or (logs and (reads or method == "after_rollout")):
      raise UsageError(f"{name}.{method} cannot keep state or log. Use after_update.")
    for metric in (x for x, y in context.metrics.items() if jnp.ndim(y)):
      raise UsageError(f"{name} logs {metric!r}, which is no scalar. Log its mean.")
    return result


def _check_shapes(who: str, arrays: dict[str, Any], like: Any, unit: str) -> None:
  for name, x in arrays.items():
    if (shape := getattr(x, "shape", ())) != like.shape:
      raise UsageError(
        f"{who} gave {name!r} the shape {shape}. Give one number for each {unit}, "
        f"{like.shape}."
      )


def _as_arrays(tree: Any) -> Any:
  return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)


def _shapes(tree: Any) -> Any:
  return jax.tree.map(lambda x: str(x.shape), tree)
