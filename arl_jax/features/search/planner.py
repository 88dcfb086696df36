"""Plays some episodes of each group by search, and imitates those that search wins."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from arl_jax.config.root import Config
from arl_jax.features.search import tree
from arl_jax.learn import groups
from arl_jax.learn.forward import Scores
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.learn.objective import Batch
from arl_jax.rollout.actor import Actor, ActorState, Start, Turned
from arl_jax.rollout.base import Snapshot
from arl_jax.rollout.extending import ActorWrapper, copies, only
from arl_jax.sampling.generation import NextToken
from arl_jax.trajectory import Source, Trajectory, Turns, edited


class Search(ActorWrapper):
  """The first `search.episodes` of each group search whenever they have no plan."""

  def __init__(self, inner: Actor, config: Config):
    super().__init__(inner)
    self._config, self._size = config.search, config.rollout.group_size

  def reset(self, snapshot: Snapshot, start: Start) -> tuple[Any, ActorState]:
    params, state = self.inner.reset(snapshot, start)
    return params, _with_plan(state, self._no_plan(len(state.turn)))

  def step(self, params: Any, state: ActorState, keys: jax.Array) -> Turned:
    actor, config, chosen = self.inner, self._config, self._searchers(len(keys))
    own, blank = copies(state, chosen), self._no_plan(len(chosen))
    old = own.carried["plan"]
    due = own.running & (old.now(own)[:, 0] < 0)
    if config.turns:
      due &= own.env.time < config.turns
    root = only(_with_plan(own, None), due)
    found, spent = jax.lax.cond(
      due.any(),
      lambda: tree.search(actor, params, root, keys[chosen], config, blank),
      lambda: (blank, jnp.zeros(len(due), jnp.int32)),
    )
    new = jax.vmap(optax.tree.where)(due, found, old)
    plan = jax.tree.map(lambda x, y: x.at[chosen].set(y), state.carried["plan"], new)
    planned = plan.now(state)

    def choose(token: NextToken) -> tuple[Any, ...]:
      ids, log_prob = token.sample()
      given = planned[jnp.arange(len(keys)), token.place]
      source = jnp.where(given < 0, Source.SAMPLED, Source.SEARCH)[:, None]
      return jnp.where(given < 0, ids, given), jnp.where(given < 0, log_prob, 0), source

    state, inputs = actor.prepare(params, _with_plan(state, plan), keys)
    state, reply = actor.generate(params, state, inputs._replace(choose=choose))
    state, transition = actor.step_env(params.start.env_params, state, reply, keys)
    outcome = _with_cost(transition.outcome, jnp.zeros(len(keys)).at[chosen].set(spent))
    return state, transition._replace(outcome=outcome)

  def finish(self, state: ActorState, trajectory: Trajectory) -> Trajectory:
    count = len(state.turn)
    searched = jnp.zeros(count, bool).at[self._searchers(count)].set(True)
    return edited(trajectory, "episodes", searched=searched)

  def blank(self, groups: int, size: int) -> Trajectory:
    blank = self.inner.blank(groups, size)
    turns = _with_cost(blank.turns, jnp.zeros(blank.turns.valid.shape))
    return dataclasses.replace(blank, turns=turns)

  def _searchers(self, count: int) -> jax.Array:
    return jnp.arange(count).reshape(-1, self._size)[:, : self._config.episodes].ravel()

  def _no_plan(self, count: int) -> tree.Plan:
    shape = count, self.env.max_turns, self.policy.actions.longest
    return tree.Plan(jnp.full(shape, -1), jnp.zeros(shape[:2], jnp.uint32))


class Imitation(StepHook):
  """A supervised loss on the tokens that search chose, in the episodes that it won."""

  def before_advantages(
    self, context: HookContext, trajectory: Trajectory
  ) -> Trajectory:
    imitated = trajectory.episodes.success & bool(self.config.search.imitation)
    return groups.mask_others(trajectory, imitated, Source.SEARCH)

  def loss(self, context: HookContext, scores: Scores, batch: Batch) -> jax.Array:
    found = batch.tokens.source == Source.SEARCH
    return jnp.where(found, -self.config.search.imitation * scores.log_prob, 0.0)


def _with_plan(state: ActorState, plan: tree.Plan | None) -> ActorState:
  return state._replace(carried=state.carried | {"plan": plan})


def _with_cost(turns: Turns, spent: jax.Array) -> Turns:
  return dataclasses.replace(turns, costs=turns.costs | {"simulations": spent})
