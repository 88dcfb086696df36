"""Rewards from learned models, added to those of the environment."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from arl_jax.config.algorithm import REWARD_MODELS
from arl_jax.config.root import Config
from arl_jax.learn.forward import PackedForward
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.models.interface import Params
from arl_jax.sampling.policy import Policy
from arl_jax.trajectory import Source, Trajectory, edited


class RewardModels(StepHook):
  """Scales the environment's rewards by `algo.env_coef`, and adds one for each model.

  A reward model gives its score of the last turn played. A process reward model gives
  each turn the probability that it is a good one.
  """

  def __init__(self, config: Config, models: Mapping[str, Policy]):
    super().__init__(config)
    roles, tokens = filter(models.get, REWARD_MODELS), config.train.microbatch_tokens
    self._models = {x: PackedForward(models[x], tokens) for x in roles}

  def add_rewards(self, context: HookContext, trajectory: Trajectory) -> Trajectory:
    turns, coef = trajectory.turns, self.config.algo.env_coef
    # Any values were measured in unscaled rewards.
    rewards, value = jax.tree.map(lambda x: coef * x, (turns.rewards, turns.value))
    left = trajectory.episodes.turns[:, None] - jnp.arange(turns.valid.shape[1])
    for role, model in self._models.items():
      scores = _scores(trajectory, model, context.aux_models[role])
      if role == "reward_model":
        rewards[role] = jnp.where(left == 1, scores, 0.0)
      else:
        rewards[role] = jnp.where(left > 0, jax.nn.sigmoid(scores), 0.0)
    return edited(trajectory, "turns", rewards=rewards, value=value)


def _scores(trajectory: Trajectory, model: PackedForward, weights: Params) -> jax.Array:
  """`[N, K]`, the value head's output just before each action's last token."""
  tokens = trajectory.rows.tokens
  said = tokens.said
  last = said & ~jnp.pad(said, ((0, 0), (0, 1)))[:, 1:]
  source = jnp.where(last, Source.SAMPLED, Source.OBSERVATION)
  marked = dataclasses.replace(tokens, source=source)
  with model.policy.precision():
    scores = model.scores(weights, trajectory.prefixes, marked)
  return trajectory.sum_by_turn(scores.value)
