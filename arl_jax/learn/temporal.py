"""The estimators that give each turn or each token an advantage of its own."""

import jax
import jax.numpy as jnp

from arl_jax import advantages
from arl_jax.config.algorithm import Algorithm
from arl_jax.learn.estimators import Advantages, Estimator
from arl_jax.trajectory import Trajectory


def reinforce_pp(algo: Algorithm, batch: Trajectory, rewards: jax.Array) -> jax.Array:
  """The discounted return from each token on."""
  return _returns(algo, rewards, batch.rows.tokens.sampled)


def turn_returns(algo: Algorithm, batch: Trajectory, _: jax.Array) -> jax.Array:
  """The discounted return from each turn on."""
  rewards = batch.turns.reward
  return batch.on_tokens(_returns(algo, rewards, jnp.ones(rewards.shape, bool)))


def gigpo(algo: Algorithm, batch: Trajectory, _: jax.Array) -> jax.Array:
  """A turn's return, against those of its group's turns from the same state."""
  episodes, turns, mask = batch.episodes, batch.turns, batch.rows.tokens.sampled
  episode, turn = jnp.indices(turns.valid.shape)
  # A turn that the token limit cut short was begun, but not played.
  begun = (turn < episodes.turns[:, None]) | (batch.sum_by_turn(mask) > 0)
  by_turn = advantages.gigpo(
    batch.returns[episode].ravel(),
    _returns(algo, turns.reward, begun).ravel(),
    jnp.where(begun, episodes.group[episode], -1).ravel(),
    episode.ravel(),
    turns.state.ravel(),
    step_weight=algo.step_weight,
    normalize_std=algo.normalize,
  )
  return batch.on_tokens(by_turn.reshape(begun.shape))


def gae(
  algo: Algorithm,
  batch: Trajectory,
  rewards: jax.Array,
  at: jax.Array | None = None,
) -> Advantages:
  """GAE over the sampled tokens, or over those that `at` marks."""
  rows, gamma, lam = batch.rows, algo.gamma, algo.lam
  at = rows.tokens.sampled if at is None else at
  result = advantages.gae(
    rewards, rows.tokens.value, at, gamma=gamma, lam=lam, bootstrap=rows.bootstrap
  )
  return Advantages(*result, at)


def turn_gae(algo: Algorithm, batch: Trajectory, rewards: jax.Array) -> Advantages:
  """GAE over each turn's first sampled token, which stands for the turn."""
  turn, mask = batch.rows.tokens.turn, batch.rows.tokens.sampled
  latest = jax.lax.cummax(jnp.where(mask, turn, -1), 1)
  first = mask & (turn > jnp.pad(latest, ((0, 0), (1, 0)), constant_values=-1)[:, :-1])
  head = jax.lax.cummax(first * jnp.arange(mask.shape[1]), 1)
  rewards = jax.vmap(lambda at, x: jnp.zeros_like(x).at[at].add(x))(head, rewards)
  result = gae(algo, batch, rewards, first)
  return result._replace(advantages=jnp.take_along_axis(result.advantages, head, 1))


def _returns(algo: Algorithm, rewards: jax.Array, mask: jax.Array) -> jax.Array:
  """The discounted sum of rewards from each unmasked position on."""
  no_critic = jnp.zeros_like(rewards)
  return advantages.gae(rewards, no_critic, mask, gamma=algo.gamma, lam=1.0)[0]


ESTIMATORS: dict[str, Estimator] = {
  x.__name__: x for x in (reinforce_pp, turn_returns, gigpo, gae, turn_gae)
}
