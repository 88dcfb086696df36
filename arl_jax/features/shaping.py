"""Reward shaping, around any environment."""

from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.config.env import RewardConfig
from arl_jax.envs.base import EnvState, TextEnv, total
from arl_jax.envs.wrapper import EnvWrapper
from arl_jax.trajectory import Ending


class Shaped(EnvWrapper):
  """Plays as the environment does, with more reward components. Endings are its own."""

  def __init__(self, env: TextEnv, weights: RewardConfig):
    super().__init__(env)
    self._weights, self.token_cost = weights, weights.token_cost
    self.proposal = env.proposal
    self.invalid_penalty *= weights.invalid  # For the wrappers around this one.

  def propose(self, values: Any, params: Any) -> Any:
    return self._env.propose(values, params)

  def task_hash(self, world: Any) -> jax.Array:
    return self._env.task_hash(world)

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
      name: (weights.invalid if name == "invalid" else weights.success) * x
      for name, x in info["rewards"].items()
    }
    for name, x in components.items():
      rewards[name] = jnp.where(state.ending == Ending.RUNNING, x, 0.0)
    paid = total(rewards, self.scene(state.world).seat)
    return reply, after, paid, terminated, info | {"rewards": rewards}
