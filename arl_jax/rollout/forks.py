"""A state's value, from copies that play on to the end (VinePPO, arXiv:2410.01679)."""

import jax
import jax.numpy as jnp

from arl_jax.rollout.keys import FORKS, fold
from arl_jax.rollout.stage import Live, Stage


def values(stage: Stage, live: Live, keys: jax.Array, count: int) -> jax.Array:
  """`[N]`: what the seat to move gains from here on, as the mean of `count` forks.

  A fork has the episode's world and its context, but samples and chances of its own.
  """
  size = len(keys)
  source, number = jnp.divmod(jnp.arange(size * count), count)
  keys = jax.vmap(jax.random.fold_in)(fold(keys, FORKS), live.states.time)
  keys = jax.vmap(jax.random.fold_in)(keys[source], number)
  seat = jax.vmap(stage.layout.env.scene)(live.states.world).seat[source]

  def play(state: tuple[Live, jax.Array]) -> tuple[Live, jax.Array]:
    forks, move = stage.turn(state[0], keys)
    return forks, state[1] + move.outcome.reward[jnp.arange(len(seat)), seat]

  _, gained = jax.lax.while_loop(
    lambda state: state[0].running.any(),
    play,
    (live.take(source), jnp.zeros(len(source))),
  )
  return gained.reshape(size, count).mean(1)
