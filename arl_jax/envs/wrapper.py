"""Base classes for wrappers around compiled environments."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs.base import EnvState, Outcome, Scene, TextEnv, total
from arl_jax.errors import UsageError
from arl_jax.text.grammar import Command, Grammar, Legal
from arl_jax.text.script import Script
from arl_jax.text.templates import Template, as_template
from arl_jax.trajectory import Ending

History = tuple[Sequence[str], Sequence[str]]
"""What was seen and what was said, as `TextEnv.expert` takes them."""

_INHERITED = (
  *("script", "max_turns", "tools", "difficulty", "test_share", "invalid_penalty"),
  *("token_cost", "call_costs", "seats", "contexts", "legend"),
)


class EnvWrapper(TextEnv):
  """Delegates to the inner environment. A subclass overrides what it changes."""

  def __init__(self, env: TextEnv):
    self._env = env
    for name in _INHERITED:
      setattr(self, name, getattr(env, name))

  def inner(self, world: Any) -> Any:
    """The inner environment's world."""
    return world

  def for_expert(self, seen: Sequence[str], said: Sequence[str]) -> History:
    """The episode as the inner environment would have shown it."""
    return seen, said

  @property
  def default_params(self) -> Any:
    return self._env.default_params

  def start(self, key: jax.Array, params: Any) -> Any:
    return self._env.start(key, params)

  def act(self, key: jax.Array, world: Any, command: Command, params: Any) -> Outcome:
    return self._env.act(key, world, command, params)

  def legal(self, world: Any, params: Any) -> Legal | None:
    return self._env.legal(self.inner(world), params)

  def progress(self, world: Any, params: Any) -> jax.Array:
    return self._env.progress(self.inner(world), params)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    return self._env.expert(*self.for_expert(seen, said))

  def expert_thought(self, seen: Sequence[str], said: Sequence[str]) -> str:
    return self._env.expert_thought(*self.for_expert(seen, said))

  def scene(self, world: Any) -> Scene:
    return self._env.scene(self.inner(world))

  def winners(self, world: Any) -> Any:
    return self._env.winners(self.inner(world))

  def opponent(self, key: jax.Array, world: Any, params: Any) -> jax.Array:
    return self._env.opponent(key, self.inner(world), params)

  def render(self, world: Any, params: Any) -> jax.Array:
    return self._env.render(self.inner(world), params)

  def store(self, world: Any) -> jax.Array | None:
    return self._env.store(self.inner(world))

  def with_store(self, world: Any, store: jax.Array | None) -> Any:
    return self._env.with_store(world, store)


class Layers(NamedTuple):
  """A `Layered` wrapper's world: the inner episode, and the wrapper's own state."""

  inner: EnvState
  own: Any


class Passed(NamedTuple):
  """The result of passing an action to the inner environment.

  Attributes:
    command: The action, parsed as one of the wrapper's own commands.
    taken: Whether the wrapper handled the action, leaving the inner episode as it was.
    inner: The inner episode after the action.
    reply: The inner environment's reply, in its own phrase ids.
    info: As from `step_env`; with `taken`, no rewards and no costs.
  """

  command: Command
  taken: jax.Array
  inner: EnvState
  reply: jax.Array
  info: dict[str, Any]


AfterStep = tuple[Layers, jax.Array, jax.Array, dict[str, Any]]


class Layered(EnvWrapper):
  """Adds commands, and state, to any compiled environment.

  The wrapper's commands are tried first. They use a turn, but not an inner turn.
  """

  def __init__(
    self, env: TextEnv, script: Script, commands: Mapping[str, Template | str]
  ):
    """`script` has both the environment's commands and the new `commands`."""
    super().__init__(env)
    if commands and not env.script.grammar.commands:
      raise UsageError(
        "This environment takes any text, so no commands can be added to it. Choose "
        "one with commands, or a hosted one."
      )
    self.script = script
    self._own = Grammar({name: as_template(x) for name, x in commands.items()})

  @abc.abstractmethod
  def init_state(self, inner: EnvState, shown: jax.Array) -> Any:
    """The wrapper's initial state. `shown` is the task, or the opening after it."""

  @abc.abstractmethod
  def after_step(self, world: Layers, passed: Passed) -> AfterStep:
    """After an action: the world, the reply, the ending and the info."""

  def takes(self, world: Layers, parsed: jax.Array) -> Any:
    """Whether the wrapper handles an action; by default, if it `parsed` as its own."""
    return parsed

  def translated(self, phrases: jax.Array) -> jax.Array:
    """The inner environment's text, in the wrapper's phrase ids."""
    return self.script.phrasebook.translator(self._env.script.phrasebook)(phrases)

  def legal_inside(self, world: Layers, params: Any, when: Any) -> Legal:
    """The inner environment's legal commands if `when` is true; otherwise none."""
    legal = self._env.legal(world.inner.world, params)
    return self._env.script.grammar.legal_when(legal, when)

  def inner(self, world: Layers) -> Any:
    return world.inner.world

  def with_store(self, world: Layers, store: jax.Array | None) -> Layers:
    inside = self._env.with_store(world.inner.world, store)
    return world._replace(inner=world.inner.replace(world=inside))

  def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, EnvState]:
    task, inner = self._env.reset_env(key, params)
    world = Layers(inner, self.init_state(inner, task))
    return self.translated(task), inner.replace(world=world)

  def begin_env(
    self, key: jax.Array, state: EnvState, params: Any
  ) -> tuple[jax.Array, EnvState]:
    opening, inner = self._env.begin_env(key, state.world.inner, params)
    own = self.after_begin(state.world.own, inner, opening)
    return self.translated(opening), state.replace(world=Layers(inner, own))

  def after_begin(self, own: Any, inner: EnvState, opening: jax.Array) -> Any:
    """The wrapper's state after the inner environment's `begin_env`."""
    return self.init_state(inner, opening) if self.script.has_opening else own

  def step_env(
    self, key: jax.Array, state: EnvState, action: Any, params: Any
  ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict[str, Any]]:
    running, before = state.ending == Ending.RUNNING, state.world.inner
    command, parsed = self._own.parse(action)
    taken = self.takes(state.world, parsed & bool(self._own.commands))
    # Marking the inner episode as finished pauses it: no change, and no reward.
    held = taken | ~running
    still = before.replace(ending=jnp.where(held, Ending.FAILURE, before.ending))
    reply, inner, *_, info = self._env.step_env(key, still, action, params)
    inner = inner.replace(ending=jnp.where(held, before.ending, inner.ending))
    world, reply, ending, info = self.after_step(
      state.world, Passed(command, taken & running, inner, reply, info)
    )
    out_of_turns = (ending == Ending.RUNNING) & (state.time + 1 >= self.max_turns)
    ending = jnp.where(out_of_turns, Ending.TURN_LIMIT, ending)
    after = state.replace(time=state.time + 1, world=world, ending=ending)
    after = jax.tree.map(
      lambda new, old: jnp.where(running, new, old).astype(old.dtype), after, state
    )
    return reply, after, total(info["rewards"]), self.is_terminated(after, params), info

  def step_info(self, passed: Passed, valid: Any, **costs: Any) -> dict[str, Any]:
    """The step's info. `valid` and `costs` apply if the wrapper took the action."""
    info, taken = passed.info, passed.taken
    penalty = jnp.where(taken & ~jnp.asarray(valid), -self.invalid_penalty, 0.0)
    return {
      "rewards": info["rewards"] | {"invalid": info["rewards"]["invalid"] + penalty},
      "costs": info["costs"] | {x: jnp.float32(taken * y) for x, y in costs.items()},
      "valid": jnp.where(taken, valid, info["valid"]),
    }
