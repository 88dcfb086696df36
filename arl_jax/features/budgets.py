"""Penalties for long replies, and for spending more than a budget."""

import jax
import jax.numpy as jnp

from arl_jax.config.agent import AgentConfig
from arl_jax.config.algorithm import Algorithm
from arl_jax.errors import unknown
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.trajectory import Ending, Support, Trajectory


class Overlong(StepHook):
  """Takes `algo.overlong_penalty` from actions that come near their token budget."""

  def before_advantages(
    self, context: HookContext, trajectory: Trajectory
  ) -> Trajectory:
    algorithm = self.config.algo
    excess = overlong(algorithm, self.config.agent, context.played)
    context.metrics["overlong"] = excess.sum(-1).mean()
    return trajectory.with_rewards(overlong=-algorithm.overlong_penalty * excess)


class CostBudget(StepHook):
  """Holds `algo.cost` under a budget. Its state is the Lagrange multiplier."""

  name = "multiplier"

  def init(self, blank: Trajectory) -> jax.Array:
    cost(self.config.algo.cost, blank)  # Refuses an unknown name.
    return jnp.zeros(())

  def before_advantages(
    self, context: HookContext, trajectory: Trajectory
  ) -> Trajectory:
    spent = cost(self.config.algo.cost, context.played)
    context.metrics["cost"] = spent.sum(-1).mean(where=trajectory.episodes.counted)
    context.metrics["multiplier"] = context.state
    return trajectory.with_rewards(cost=-context.state * spent)

  def after_update(self, context: HookContext) -> None:
    mean_cost = context.metrics["cost"]
    context.state = next_multiplier(self.config.algo, context.state, mean_cost)


def overlong(
  algorithm: Algorithm, agent: AgentConfig, trajectory: Trajectory
) -> jax.Array:
  """`[N, K]`, DAPO's soft penalty (arXiv:2503.14476), from 0 to 1 for each action.

  Of its thought and its free command, the one nearer to its budget decides.
  """
  tokens = trajectory.rows.tokens
  thought, command = (
    trajectory.sum_by_turn(tokens.sampled & (tokens.allowed.support == support))
    for support in (Support.ANY_BUT_STOP, Support.ANY)
  )
  # A free command's first tokens may be barred from stopping too.
  barred = jnp.minimum(thought, agent.min_command_tokens * (agent.commands == "free"))
  used = jnp.maximum(
    (thought - barred) / max(agent.thought_tokens, 1),
    (command + barred) / agent.command_tokens,
  )
  penalty = jnp.maximum(1 - (1 - used) / algorithm.overlong_share, 0.0)
  return jnp.maximum(penalty, _ended_in(trajectory, Ending.TOKEN_LIMIT))


def cost(name: str, trajectory: Trajectory) -> jax.Array:
  """`[N, K]`, what each turn spent of the named cost."""
  turns = trajectory.turns
  played = jnp.arange(turns.valid.shape[1]) < trajectory.episodes.turns[:, None]
  costs = {
    "tokens": trajectory.sum_by_turn(trajectory.rows.tokens.sampled),
    "turns": played,
    "invalid": played & ~turns.valid,
    "unsafe": _ended_in(trajectory, Ending.UNSAFE_ACTION),
    **turns.costs,
  }
  if name not in costs:
    raise unknown("algo.cost", name, costs)
  return costs[name].astype(jnp.float32)


def next_multiplier(
  algorithm: Algorithm, multiplier: jax.Array, mean_cost: jax.Array
) -> jax.Array:
  """One step of dual ascent (as in arXiv:1805.11074).

  >>> algorithm = Algorithm(cost="turns", cost_budget=3, cost_rate=0.5)
  >>> float(next_multiplier(algorithm, 1.0, 4.0))
  1.5
  """
  moved = multiplier + algorithm.cost_rate * (mean_cost - algorithm.cost_budget)
  return jnp.where(jnp.isfinite(moved), jnp.maximum(moved, 0.0), multiplier)


def _ended_in(trajectory: Trajectory, ending: Ending) -> jax.Array:
  """`[N, K]` bool, true at the last turn played in episodes with this ending."""
  episodes = trajectory.episodes
  last = jnp.maximum(episodes.turns - 1, 0)[:, None]
  is_last = jnp.arange(trajectory.turns.valid.shape[1]) == last
  return is_last & (episodes.ending == ending)[:, None]
