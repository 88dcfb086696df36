"""Says which episodes of a batch search, when, and what they then do."""

import jax
import jax.numpy as jnp
import optax

from arl_jax.abilities import SearchConfig
from arl_jax.rollout import search
from arl_jax.rollout.search import Plan
from arl_jax.rollout.stage import Live, Stage


class Planner:
  """The first `search.episodes` of each group search whenever they have no plan."""

  def __init__(
    self, stage: Stage, keys: jax.Array, size: int, config: SearchConfig, longest: int
  ):
    """`keys` are the episodes', `size` a group's, and `longest` is an action."""
    self._stage, self._keys, self._config = stage, keys, config
    self._chosen = jnp.arange(len(keys)).reshape(-1, size)[:, : config.episodes].ravel()
    self._shape = len(self._chosen), stage.layout.env.max_turns, longest

  def searchers(self) -> jax.Array | None:
    """`[N]` bool; `None` without search."""
    if not self._config.simulations:
      return None
    return self._spread(jnp.ones(len(self._chosen), bool), False)

  def start(self) -> Plan | None:
    """The plans before the first turn."""
    return search.no_plan(*self._shape) if self._config.simulations else None

  def next(
    self, live: Live, plan: Plan | None
  ) -> tuple[Plan | None, jax.Array | None, dict[str, jax.Array]]:
    """The plans, the `[N, L]` actions that they dictate now, and what they cost."""
    if plan is None:
      return None, None, {}
    config, own, blank = (
      self._config,
      live.take(self._chosen),
      search.no_plan(*self._shape),
    )
    due = own.running & (plan.now(own)[:, 0] < 0)
    if config.turns:
      due &= own.states.time < config.turns
    keys = self._keys[self._chosen]
    found, spent = jax.lax.cond(
      due.any(),
      lambda: search.search(self._stage, own.only(due), keys, config, blank),
      lambda: (blank, jnp.zeros(len(due), jnp.int32)),
    )
    new: Plan = jax.vmap(optax.tree.where)(due, found, plan)
    costs = {"simulations": self._spread(spent.astype(jnp.float32), 0.0)}
    return new, self._spread(new.now(own), -1), costs

  def _spread(self, own: jax.Array, others: float) -> jax.Array:
    every = jnp.full((len(self._keys), *own.shape[1:]), others, own.dtype)
    return every.at[self._chosen].set(own)
