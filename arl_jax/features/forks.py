"""A state's value, from copies that play on to the end (VinePPO, arXiv:2410.01679)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.config.algorithm import Algorithm
from arl_jax.rollout.actor import Actor, ActorState, Turned
from arl_jax.rollout.extending import ActorWrapper, copies
from arl_jax.sampling.keys import fold
from arl_jax.trajectory import Trajectory, Turns

_KEYS = 4  # What an episode's key is folded with.


class Forks(ActorWrapper):
  """Before each turn, `simulator` plays `count` copies of each episode to the end."""

  def __init__(self, inner: Actor, simulator: Actor, count: int):
    super().__init__(inner)
    self._simulator, self._count = simulator, count

  def step(self, params: Any, state: ActorState, keys: jax.Array) -> Turned:
    after, transition = self.inner.step(params, state, keys)
    size, agents = len(keys), len(transition.active) // len(keys)
    source, number = jnp.divmod(jnp.arange(size * self._count), self._count)
    keys = fold(fold(fold(keys, _KEYS), state.env.time)[source], number)

    def play(carry: tuple[ActorState, jax.Array]) -> tuple[ActorState, jax.Array]:
      forks, transition = self._simulator.step(params, carry[0], keys)
      return forks, carry[1] + transition.outcome.reward

    start = copies(state, source), jnp.zeros(len(source) * agents)
    ends, returns = jax.lax.while_loop(lambda x: x[0].running.any(), play, start)
    value = returns.reshape(size, self._count, agents).mean(1).ravel()
    turns = jnp.float32(ends.env.time - state.env.time[source]).reshape(size, -1).sum(1)
    outcome = _with_values(transition.outcome, value, jnp.repeat(turns, agents))
    return after, transition._replace(outcome=outcome)

  def blank(self, groups: int, size: int) -> Trajectory:
    blank = self.inner.blank(groups, size)
    zeros = jnp.zeros(blank.turns.valid.shape)
    return dataclasses.replace(blank, turns=_with_values(blank.turns, zeros, zeros))


def estimator(_: Algorithm, trajectory: Trajectory, rewards: jax.Array) -> jax.Array:
  """A turn's advantage is its reward plus the change in the forks' value."""
  turns = trajectory.turns
  assert turns.value is not None
  after = jnp.pad(turns.value[:, 1:], ((0, 0), (0, 1)))
  return trajectory.on_tokens(turns.reward + after - turns.value)


def _with_values(turns: Turns, value: jax.Array, spent: jax.Array) -> Turns:
  return dataclasses.replace(
    turns, value=value, costs=turns.costs | {"forked_turns": spent}
  )
