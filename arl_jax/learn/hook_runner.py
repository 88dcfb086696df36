"""Calls the hooks of a step."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from arl_jax.errors import UsageError
from arl_jax.learn import hook_checks
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.learn.state import TrainState
from arl_jax.trajectory import Trajectory


class Hooks:
  """Calls several hooks in order, each with its own part of `TrainState.carried`."""

  def __init__(self, hooks: Sequence[StepHook]):
    self._hooks = {x.name or type(x).__name__: x for x in hooks}
    if len(self._hooks.keys() - {"tasks"}) < len(hooks):
      raise UsageError("Two hooks have the same `name`, or one has 'tasks'. Rename it.")

  def init(self, blank: Trajectory) -> dict[str, Any]:
    """The first states, by name."""
    states = {name: hook.init(blank) for name, hook in self._hooks.items()}
    states = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), states)
    return {name: x for name, x in states.items() if x is not None}

  def define(self, method: str) -> bool:
    """Whether any of the hooks overrides a method."""
    return any(_overrides(x, method) for x in self._hooks.values())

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
    """What the hooks that override a method return for the same inputs."""
    return [self._call(name, method, *inputs) for name in self._with(method)]

  def edit(self, method: str, value: Any) -> Any:
    """Passes a value through each hook's method in turn."""
    for name in self._with(method):
      before, value = value, self._call(name, method, value)
      if method == "add_rewards":  # A turn that was not played earns nothing.
        rewards, turn = value.turns.rewards, jnp.arange(value.turns.valid.shape[1])
        played = turn < value.episodes.turns[:, None]
        new = rewards.keys() - before.turns.rewards
        value = value.with_rewards(
          **{x: jnp.where(played, rewards[x], 0.0) for x in new}
        )
    return value

  def carried(self) -> dict[str, Any]:
    """`TrainState.carried`, with the hooks' states as they are now."""
    carried = dict(self._carried)
    for name, (_, context) in self._bound.items():
      old, new = carried.get(name), jax.tree.map(jnp.asarray, context.state)
      hook_checks.check_like(f"The state of {name}", old, new)
      carried |= {} if old is None else {name: optax.tree.cast_like(new, old)}
    return carried

  def _with(self, method: str) -> list[str]:
    return [name for name, (x, _) in self._bound.items() if _overrides(x, method)]

  def _call(self, name: str, method: str, *inputs: Any) -> Any:
    (hook, context), who = self._bound[name], f"{name}.{method}"
    before, metrics = jax.tree.leaves(context.state), context.metrics
    logged, result = len(metrics), getattr(hook, method)(context, *inputs)
    metrics.update(context.metrics)  # The hook may have put a new dict in its place.
    context.metrics = metrics
    hook_checks.check_result(who, method, inputs, result)
    changed = [*map(id, before)] != [*map(id, jax.tree.leaves(context.state))]
    reads, logs = (
      method in ("choose_tasks", "add_rewards", "loss"),
      len(metrics) > logged,
    )
    if (reads and changed) or (logs and (reads or method == "after_rollout")):
      raise UsageError(f"{who} cannot keep state or log. Use after_update.")
    for metric, x in metrics.items():
      if isinstance(x, str) or np.ndim(x):
        raise UsageError(f"{who} logs {metric!r}, which is no scalar. Log one number.")
    return result


def _overrides(hook: StepHook, method: str) -> bool:
  return getattr(type(hook), method) is not getattr(StepHook, method)
