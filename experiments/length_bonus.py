"""A feature in one file: a reward for length, whose weight adapts over training.

    arl-jax train --config=quickstart --workdir=runs/length \\
      --train.hooks=experiments.length_bonus:LengthBonus

docs/how_to/hooks.md explains it.
"""

import arl_jax
from arl_jax.trajectory import Trajectory


class LengthBonus(arl_jax.StepHook):
  """Pays for each sampled token if episodes are short, and charges if they are long."""

  target = 3.0  # Sampled tokens in an episode.
  rate = 0.01

  def init(self, blank: Trajectory) -> float:
    return 0.0  # The weight, which is saved with every checkpoint.

  def add_rewards(
    self, context: arl_jax.HookContext, trajectory: Trajectory
  ) -> Trajectory:
    tokens = trajectory.sum_by_turn(trajectory.rows.tokens.sampled)
    return trajectory.with_rewards(length=context.state * tokens)

  def after_update(self, context: arl_jax.HookContext) -> None:
    metrics = context.metrics
    metrics["length_weight"] = context.state
    length = metrics["sampled_tokens"] / metrics["episodes"]
    context.state += self.rate * (self.target - length)
