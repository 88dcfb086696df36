"""A state's value, from copies that play on to the end (VinePPO, arXiv:2410.01679)."""

import jax
import jax.numpy as jnp

from arl_jax.rollout.keys import FORKS, fold
from arl_jax.rollout.stage import Live, Stage


def values(
  stage: Stage, live: Live, keys: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
  """Plays `count` forks, with each episode's world and context, and keys of their own.

  Returns:
    `[N]`, the mean of what the seat to move gains in them; and all the turns they took.
  """
  size = len(keys)
  source, number = jnp.divmod(jnp.arange(size * count), count)
  keys = jax.vmap(jax.random.fold_in)(fold(keys, FORKS), live.states.time)
  keys = jax.vmap(jax.random.fold_in)(keys[source], number)
  seat = jax.vmap(stage.layout.env.scene)(live.states.world).seat[source]

  def play(state: tuple[Live, jax.Array]) -> tuple[Live, jax.Array]:
    forks, move = stage.turn(state[0], keys)
    return forks, state[1] + move.outcome.reward[jnp.arange(len(seat)), seat]

  ends, gained = jax.lax.while_loop(
    lambda state: state[0].running.any(),
    play,
    (live.take(source), jnp.zeros(len(source))),
  )
  turns = jnp.float32(ends.states.time - live.states.time[source])
  return gained.reshape(size, count).mean(1), turns.reshape(size, count).sum(1)
