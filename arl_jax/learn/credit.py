"""From a batch's rewards to an advantage for each sampled token, on three clocks."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from arl_jax import advantages, imports
from arl_jax.errors import UsageError
from arl_jax.learn.algorithm import Algorithm
from arl_jax.trajectory import Rows, Trajectory


class Credit(NamedTuple):
  """What an estimator says about each token. All are `[R, T]`.

  Attributes:
    advantage: Of a sampled token; 0 elsewhere.
    value_target: What the critic should have said, where `valued`.
    valued: Bool, where the critic is trained.
  """

  advantage: jax.Array
  value_target: jax.Array
  valued: jax.Array

  @classmethod
  def without_critic(cls, advantage: jax.Array) -> "Credit":
    """Advantages alone."""
    return cls(advantage, jnp.zeros(advantage.shape), jnp.zeros(advantage.shape, bool))


class _Batch(NamedTuple):
  """A trajectory with all its rewards, and those rewards on its `[R, T]` tokens."""

  trajectory: Trajectory
  rewards: jax.Array
  teacher: jax.Array | None

  @property
  def mask(self) -> jax.Array:
    return self.trajectory.rows.tokens.sampled


def token_rewards(trajectory: Trajectory) -> jax.Array:
  """`[R, T]`: each turn's reward, on the last token sampled up to that turn."""
  tokens = trajectory.rows.tokens
  size = tokens.ids.shape[1]

  def place(rewards: jax.Array, turn: jax.Array, sampled: jax.Array) -> jax.Array:
    slots = jnp.where(sampled, jnp.arange(size), -1)
    last = jax.lax.cummax(jnp.full(len(rewards), -1).at[turn].max(slots))
    return jnp.zeros(size).at[last].add(jnp.where(last >= 0, rewards, 0.0))

  rewards = trajectory.turns.reward[trajectory.rows.episode]
  return jax.vmap(place)(rewards, tokens.turn, tokens.sampled)


def estimate(
  algorithm: Algorithm,
  trajectory: Trajectory,
  *,
  kl_reward: jax.Array | None = None,
  teacher: jax.Array | None = None,
) -> Credit:
  """The credit that the algorithm's estimator gives.

  Args:
    algorithm: Names the estimator, and holds its settings.
    trajectory: The batch. Only tokens that it marks as sampled get credit.
    kl_reward: `[R, T]`, a reward for each token, beside those of the turns.
    teacher: `[R, T]`, a teacher's log-probabilities.
  """
  shape, trajectory = trajectory.rows.tokens.ids.shape, _for_estimators(trajectory)
  mask, rewards = trajectory.rows.tokens.sampled, token_rewards(trajectory)
  if teacher is not None:
    teacher = teacher.reshape(mask.shape)
  if kl_reward is not None:
    kl_reward = jnp.where(mask, kl_reward.reshape(mask.shape), 0.0)
    rewards += kl_reward
    trajectory = trajectory.with_rewards(kl=trajectory.sum_by_turn(kl_reward))
  estimator = _ESTIMATORS.get(algorithm.estimator, _plugged_in)
  credit = estimator(algorithm, _Batch(trajectory, rewards, teacher))
  if not isinstance(credit, Credit):
    by_token = credit if credit.ndim == 2 else credit[trajectory.rows.episode, None]
    credit = Credit.without_critic(jnp.broadcast_to(by_token, mask.shape))
    if algorithm.critic:
      to_come = jax.lax.cumsum(rewards, 1, reverse=True)
      credit = credit._replace(value_target=to_come, valued=mask)
  advantage = jnp.where(mask, credit.advantage, 0.0)
  if algorithm.normalize and algorithm.estimator not in ("grpo", "gigpo"):
    # With no discount this only standardises, and leaves a tie at exactly 0.
    advantage = advantages.reinforce_pp(advantage, mask, gamma=0.0)
  return jax.tree.map(lambda x: x.reshape(shape), credit._replace(advantage=advantage))


def _for_estimators(trajectory: Trajectory) -> Trajectory:
  """With one row for each episode, and a group of its own for one that does not count.

  An episode's rows are laid end to end, so that credit flows from one to the next.
  """
  rows, episodes = trajectory.rows, trajectory.episodes
  number = jnp.arange(count := len(episodes.group))
  if len(rows.length) > count:
    tokens = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[2:]), rows.tokens)
    length = jnp.full(count, tokens.ids.shape[1])
    rows = Rows(tokens, length, number, rows.bootstrap.reshape(count, -1).sum(1))
  group = jnp.where(episodes.counted, episodes.group, -2 - number)
  episodes = dataclasses.replace(episodes, group=group)
  return dataclasses.replace(trajectory, rows=rows, episodes=episodes)


def _reinforce(_: Algorithm, batch: _Batch) -> jax.Array:
  """The baseline is the mean of all other episodes, whatever their task."""
  returns = batch.trajectory.returns
  if len(returns) == 1:
    return returns
  return advantages.rloo(returns, batch.trajectory.episodes.counted.astype(jnp.int32))


def _rloo(_: Algorithm, batch: _Batch) -> jax.Array:
  return advantages.rloo(batch.trajectory.returns, batch.trajectory.episodes.group)


def _grpo(algorithm: Algorithm, batch: _Batch) -> jax.Array:
  returns, groups = batch.trajectory.returns, batch.trajectory.episodes.group
  return advantages.grpo(returns, groups, normalize_std=algorithm.normalize)


def _turn_returns(algorithm: Algorithm, batch: _Batch) -> jax.Array:
  rewards = batch.trajectory.turns.reward
  every_turn = jnp.ones(rewards.shape, bool)
  return batch.trajectory.on_tokens(_returns(algorithm, rewards, every_turn))


def _gigpo(algorithm: Algorithm, batch: _Batch) -> jax.Array:
  trajectory = batch.trajectory
  episodes, turns = trajectory.episodes, trajectory.turns
  episode, turn = jnp.indices(turns.valid.shape)
  # A turn that the token limit cut short was begun, but not played.
  begun = (turn < episodes.turns[:, None]) | (trajectory.sum_by_turn(batch.mask) > 0)
  by_turn = advantages.gigpo(
    trajectory.returns[episode].ravel(),
    _returns(algorithm, turns.reward, begun).ravel(),
    jnp.where(begun, episodes.group[episode], -1).ravel(),
    episode.ravel(),
    turns.state.ravel(),
    step_weight=algorithm.step_weight,
    normalize_std=algorithm.normalize,
  )
  return trajectory.on_tokens(by_turn.reshape(begun.shape))


def _forks(_: Algorithm, batch: _Batch) -> jax.Array:
  """A turn's reward, and what it changed in the value that forks have measured."""
  turns = batch.trajectory.turns
  assert turns.value is not None
  after = jnp.pad(turns.value[:, 1:], ((0, 0), (0, 1)))
  return batch.trajectory.on_tokens(turns.reward + after - turns.value)


def _turn_gae(algorithm: Algorithm, batch: _Batch) -> Credit:
  """GAE over each turn's first sampled token, which stands for the turn."""
  turn, mask = batch.trajectory.rows.tokens.turn, batch.mask
  latest = jax.lax.cummax(jnp.where(mask, turn, -1), 1)
  first = mask & (turn > jnp.pad(latest, ((0, 0), (1, 0)), constant_values=-1)[:, :-1])
  head = jax.lax.cummax(first * jnp.arange(mask.shape[1]), 1)
  rewards = jax.vmap(lambda at, x: jnp.zeros_like(x).at[at].add(x))(head, batch.rewards)
  credit = _gae_over(first, algorithm, batch._replace(rewards=rewards))
  return credit._replace(advantage=jnp.take_along_axis(credit.advantage, head, 1))


def _gae_over(positions: jax.Array, algorithm: Algorithm, batch: _Batch) -> Credit:
  rows = batch.trajectory.rows
  gains, targets = advantages.gae(
    batch.rewards,
    rows.tokens.value,
    positions,
    gamma=algorithm.gamma,
    lam=algorithm.lam,
    bootstrap=rows.bootstrap,
  )
  return Credit(gains, targets, positions)


def _teacher(_: Algorithm, batch: _Batch) -> jax.Array:
  """Minus each token's estimate of the reverse KL."""
  assert batch.teacher is not None
  return batch.teacher - batch.trajectory.rows.tokens.log_prob


def _plugged_in(algorithm: Algorithm, batch: _Batch) -> jax.Array:
  trajectory = batch.trajectory
  estimator = imports.function(algorithm.estimator, "trajectory")
  result = jnp.asarray(estimator(trajectory), jnp.float32)
  if result.shape not in (trajectory.returns.shape, batch.mask.shape):
    raise UsageError(
      f"{algorithm.estimator} returned the shape {result.shape}. Return one number for "
      f"each episode, {trajectory.returns.shape}, or token, {batch.mask.shape}; "
      "trajectory.on_tokens spreads numbers by turn."
    )
  return result


def _returns(algorithm: Algorithm, rewards: jax.Array, mask: jax.Array) -> jax.Array:
  """The discounted sum of rewards from each unmasked position on."""
  no_critic = jnp.zeros_like(rewards)
  return advantages.gae(rewards, no_critic, mask, gamma=algorithm.gamma, lam=1.0)[0]


_ESTIMATORS: dict[str, Callable[[Algorithm, _Batch], jax.Array | Credit]] = {
  "reinforce": _reinforce,
  "rloo": _rloo,
  "grpo": _grpo,
  "constant": lambda _, batch: jnp.ones(batch.mask.shape),
  "turn_returns": _turn_returns,
  "turn_gae": _turn_gae,
  "gigpo": _gigpo,
  "forks": _forks,
  "reinforce_pp": lambda algorithm, x: _returns(algorithm, x.rewards, x.mask),
  "gae": lambda algorithm, batch: _gae_over(batch.mask, algorithm, batch),
  "teacher": _teacher,
}
