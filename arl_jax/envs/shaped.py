"""Reward shaping, around any environment."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.envs.base import EnvState, Outcome, TextEnv
from arl_jax.text.grammar import Command, Legal
from arl_jax.trajectory import Ending
from arl_jax.wrapping import RewardConfig


class Shaped(TextEnv):
  """Plays as the environment does, with more reward components. Endings are its own."""

  def __init__(self, env: TextEnv, weights: RewardConfig):
    self._env, self._weights = env, weights
    self.script, self.max_turns, self.tools = env.script, env.max_turns, env.tools
    self.difficulty, self.test_share = env.difficulty, env.test_share
    self.token_cost = weights.token_cost

  @property
  def default_params(self) -> Any:
    return self._env.default_params

  def start(self, key: jax.Array, params: Any) -> Any:
    return self._env.start(key, params)

  def act(self, key: jax.Array, world: Any, command: Command, params: Any) -> Outcome:
    return self._env.act(key, world, command, params)

  def legal(self, world: Any, params: Any) -> Legal | None:
    return self._env.legal(world, params)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    return self._env.expert(seen, said)

  def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, EnvState]:
    return self._env.reset_env(key, params)

  def begin_env(
    self, key: jax.Array, state: EnvState, params: Any
  ) -> tuple[jax.Array, EnvState]:
    return self._env.begin_env(key, state, params)

  def step_env(
    self, key: jax.Array, state: EnvState, action: Any, params: Any
  ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict[str, Any]]:
    reply, after, _, terminated, info = self._env.step_env(key, state, action, params)
    weights = self._weights
    won, calls = after.ending == Ending.SUCCESS, info["costs"].get("tool_calls", 0.0)
    components = weights.of_turn(won, info["valid"], calls, state.time, self.max_turns)
    if weights.progress:
      # With a potential of 0 at every end, the best policy stays the same (Ng, Harada
      # and Russell, 1999).
      old, new = (self._env.progress(x.world, params) for x in (state, after))
      new = jnp.where(after.ending == Ending.RUNNING, new, 0.0)
      components["progress"] = weights.progress * (weights.progress_gamma * new - old)
    rewards = {
      name: x if name == "invalid" else weights.success * x
      for name, x in info["rewards"].items()
    }
    for name, x in components.items():
      rewards[name] = jnp.where(state.ending == Ending.RUNNING, x, 0.0)
    total = sum(rewards.values(), jnp.zeros(()))
    return reply, after, total, terminated, info | {"rewards": rewards}
