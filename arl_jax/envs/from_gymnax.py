"""Turns any gymnax environment with discrete actions into a text environment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments import spaces

from arl_jax.envs.base import EnvState, Outcome, TextEnv
from arl_jax.errors import UsageError, unknown
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Integer, Template, Words, parse_fields
from arl_jax.trajectory import Ending

Reader = Callable[[jax.Array], Mapping[str, Any]]
"""Gives the values for a template's slots, from an observation."""


class Simulated(NamedTuple):
  """The gymnax environment's state, and its return so far."""

  state: Any
  earned: jax.Array


class Gymnax(TextEnv):
  """A gymnax environment, whose observations are written by a template."""

  def __init__(
    self,
    env: Any,
    template: Template | str,
    actions: Sequence[str],
    solved_at: float,
    instructions: str = "",
    max_turns: int = 0,
    read: Reader | None = None,
    scale: float = 100.0,
    limit: int = 999,
    params: Mapping[str, Any] | None = None,
  ):
    """Wraps the environment.

    Args:
      env: A gymnax environment, or its name.
      template: Text with a field for each number of the observation, in order, which is
        shown times `scale`, rounded, and within `limit`. Or a `Template`, with `read`.
      actions: A word for each action.
      solved_at: An episode that ends with at least this return is a success.
      max_turns: By default, the gymnax environment's own limit.
      read: Fills a `Template` from an observation.
      params: Changes to the gymnax environment's default params, by name.
    """
    if not hasattr(env, "step_env"):
      if env not in gymnax.registered_envs:
        raise unknown("gymnax environment", str(env), gymnax.registered_envs)
      env, _ = gymnax.make(env)
    self._env, self._solved_at = env, solved_at
    for name in (params or {}).keys() - vars(env.default_params).keys():
      raise unknown(f"param of {env.name}", name, vars(env.default_params))
    self._params = own = env.default_params.replace(**params or {})
    space = env.action_space(own)
    if not isinstance(space, spaces.Discrete):
      raise UsageError(f"{env.name} has no discrete actions, so they cannot be words.")
    if not isinstance(actions, list | tuple) or len(actions) != space.n:
      raise UsageError(f"{env.name} has {space.n} actions. List a word for each.")
    if isinstance(template, str):
      size = jax.eval_shape(env.reset_env, jax.random.key(0), own)[0].size
      template, read = _numbers(template, size, scale, limit)
    if read is None:
      raise UsageError("A Template needs read=, which fills it from an observation.")
    self._read = read
    super().__init__(
      instructions=instructions,
      task=template,
      replies={"state": template},
      commands={"do": Template("{action}", action=Words(*actions))},
      max_turns=max_turns or int(own.max_steps_in_episode),
    )

  def start(self, key: jax.Array, params: Any) -> tuple[Simulated, Mapping[str, Any]]:
    observation, state = self._env.reset_env(key, self._params)
    return Simulated(state, jnp.zeros(())), self._read(observation)

  def act(
    self, key: jax.Array, world: Simulated, command: Command, params: Any
  ) -> Outcome:
    action = command.slots["do"]["action"]
    observation, state, reward, ended, _ = self._env.step_env(
      key, world.state, action, self._params
    )
    # Some environments change a field's dtype in their first step.
    state = jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), state, world.state)
    world = Simulated(state, world.earned + jnp.float32(reward))
    over = ended | self._env.is_truncated(state, self._params)
    return Outcome(
      world,
      self.say("state", **self._read(observation)),
      success=over & (world.earned >= self._solved_at),
      failure=ended | (over & (state.time < self.max_turns)),
      reward=reward,
    )

  def step_env(
    self, key: jax.Array, state: EnvState, action: Any, params: Any
  ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict[str, Any]]:
    """Enough return is a success at the turn limit too, however that is reached."""
    reply, state, reward, ended, info = super().step_env(key, state, action, params)
    won = self.is_truncated(state, params) & (state.world.earned >= self._solved_at)
    state = state.replace(ending=jnp.where(won, Ending.SUCCESS.value, state.ending))
    return reply, state, reward, ended | won, info


def _numbers(text: str, size: int, scale: float, limit: int) -> tuple[Template, Reader]:
  names = [name for _, name in parse_fields(text) if name]
  if len(names) != size:
    raise UsageError(
      f"An observation has {size} numbers, and the template {len(names)} fields. Give "
      "it a named field for each, as in 'At {x} and {y}.'"
    )

  def read(observation: jax.Array) -> dict[str, jax.Array]:
    shown = jnp.round(scale * observation.ravel()).clip(-limit, limit)
    return dict(zip(names, shown.astype(jnp.int32), strict=True))

  return Template(text, **dict.fromkeys(names, Integer(-limit, limit))), read
