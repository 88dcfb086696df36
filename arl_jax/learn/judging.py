"""Rewards from learned models, added to those of the environment."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from arl_jax.learn.scoring import Scorer
from arl_jax.models.interface import Params
from arl_jax.trajectory import Source, Trajectory

ROLES = {"reward_model", "process_reward_model"}


def rewarded(
  trajectory: Trajectory,
  scorers: Mapping[str, Scorer],
  weights: Mapping[str, Params],
  env_coef: float,
) -> Trajectory:
  """The batch, with a reward component for each reward model among the scorers.

  A reward model gives its score of the last turn played. A process reward model gives
  each turn the probability that it is a good one.
  """
  own = trajectory.turns.rewards
  rewards = {name: env_coef * x for name, x in own.items()}
  turn = jnp.arange(trajectory.turns.valid.shape[1])
  left = trajectory.episodes.turns[:, None] - turn
  for role in sorted(scorers.keys() & ROLES):
    scores = _scores(trajectory, scorers[role], weights[role])
    if role == "reward_model":
      rewards[role] = jnp.where(left == 1, scores, 0.0)
    else:
      rewards[role] = jnp.where(left > 0, jax.nn.sigmoid(scores), 0.0)
  if (forked := trajectory.turns.value) is not None:  # Forks earned unscaled rewards.
    turns = dataclasses.replace(trajectory.turns, value=env_coef * forked)
    trajectory = dataclasses.replace(trajectory, turns=turns)
  return trajectory.with_rewards(**rewards)


def _scores(trajectory: Trajectory, scorer: Scorer, weights: Params) -> jax.Array:
  """`[N, K]`, the value head's output just before each action's last token."""
  tokens = trajectory.rows.tokens
  said = tokens.said
  last = said & ~jnp.pad(said, ((0, 0), (0, 1)))[:, 1:]
  source = jnp.where(last, Source.SAMPLED, Source.OBSERVATION)
  marked = dataclasses.replace(tokens, source=source)
  with scorer.policy.precision():
    scores = scorer.scores(weights, trajectory.prefixes, marked)
  return trajectory.sum_by_turn(scores.value)
