"""Tree search over turns, after RAP (arXiv:2305.14992) and LATS (arXiv:2310.04406).

A node is a copy of the episode: its world, and its context with the KV cache. An
edge is one whole action, which the model samples, without replacement, only when the
search first takes it. The value head scores the new node. mctx holds the tree, walks
down it and backs the values up.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mctx

from arl_jax.config.features import SearchConfig
from arl_jax.envs import hashing
from arl_jax.rollout.actor import Actor, ActorParams, ActorState
from arl_jax.rollout.extending import only, swapped
from arl_jax.sampling.decoding import prefill
from arl_jax.sampling.distribution import Distribution
from arl_jax.sampling.generation import Action, NextToken, TurnWriter, chunk_size
from arl_jax.sampling.keys import fold
from arl_jax.trajectory import Ending, Source

_KEYS = 3  # What an episode's key is folded with.
_ROUNDING = 1e-5  # A smaller share of a probability is no true remainder.
_LEAST_PRIOR = 1e-5  # With less left, rounding decides what is drawn.


class Plan(NamedTuple):
  """For each of N episodes and K turns, an action, and the state that it is for.

  Attributes:
    ids: `[N, K, L]` int32; all -1 where there is none.
    state: `[N, K]` uint32.
  """

  ids: jax.Array
  state: jax.Array

  def now(self, episode: ActorState) -> jax.Array:
    """`[N, L]`, the next actions; none where chance has led off the plan."""
    at = jnp.arange(len(self.state)), episode.env.time
    return jnp.where((self.state[at] == episode.world_hash)[:, None], self.ids[at], -1)


class _Node(NamedTuple):
  """What the tree holds at a node, beside mctx's statistics.

  Attributes:
    episode: The episode, `swapped`.
    state: A hash of its world.
    observed: A hash of the observations since the world last changed.
    action: The action that led here.
    tried: `[width]` actions, those of its children.
    gained: The sum of the rewards on the way.
    closed: Whether nothing more is to be found below it.
    going: Whether this episode's search goes on; the same at all its nodes.
    real: False if it was made while only other episodes of the batch searched.
  """

  episode: ActorState
  state: jax.Array
  observed: jax.Array
  action: Action
  tried: Action
  gained: jax.Array
  closed: jax.Array
  going: jax.Array
  real: jax.Array


def search(
  actor: Actor,
  params: ActorParams,
  episode: ActorState,
  keys: jax.Array,
  config: SearchConfig,
  blank: Plan,
) -> tuple[Plan, jax.Array]:
  """Searches from each running episode, until it finds a win or its budget is spent.

  Returns the way to that win or else the best first action, and the turns simulated.
  """
  count, _, longest = blank.ids.shape
  keys = fold(fold(keys, _KEYS), episode.env.time)
  zeros, no_logits = jnp.zeros(count), jnp.zeros((count, config.width))
  observed = _observation_hash(actor, episode)
  episode, value = peek_value(actor, params, episode, keys)

  def untried(*shape: int) -> Action:
    shape = (count, *shape, longest)
    return Action(jnp.full(shape, -1), jnp.zeros(shape))

  def node(state: Any, observed: Any, action: Action, gained: Any, going: Any) -> _Node:
    found = swapped(state), state.world_hash, observed, action
    return _Node(*found, untried(config.width), gained, ~state.running, going, going)

  def expand(_: Any, key: jax.Array, edge: Any, parent: _Node) -> tuple[Any, _Node]:
    own, going = fold(keys, jax.random.bits(key)), parent.going
    child, inputs = actor.prepare(params, only(swapped(parent.episode), going), own)
    choose = functools.partial(untried_token, actor.policy.distribution, parent.tried)
    child, reply = actor.generate(params, child, inputs._replace(choose=choose))
    child, transition = actor.step_env(params.start.env_params, child, reply, own)
    child, value = peek_value(actor, params, child, own)
    reward = transition.outcome.reward
    step = mctx.RecurrentFnOutput(  # type: ignore[call-arg]
      reward=reward, discount=zeros + 1, prior_logits=no_logits, value=value
    )
    observed = _observed(actor, parent, child)
    return step, node(child, observed, reply.action, parent.gained + reward, going)

  def select(_: Any, tree: mctx.Tree, at: jax.Array, depth: Any) -> jax.Array:
    """PUCT. The next edge stands for all that is untried, and has their prior."""
    prior, is_open = _edges(tree, at)
    visits = tree.children_visits[at]
    worth = jnp.where(visits > 0, tree.qvalues(at), tree.node_values[at])
    bonus = config.exploration * prior * jnp.sqrt(tree.node_visits[at]) / (1 + visits)
    return jnp.argmax(jnp.where(is_open, worth + bonus, -jnp.inf))

  tree = mctx.search(
    None,
    jax.random.key(0),  # It only tells the simulations apart.
    root=mctx.RootFnOutput(  # type: ignore[call-arg]
      prior_logits=no_logits,
      value=value,
      embedding=node(episode, observed, untried(), zeros, episode.running),
    ),
    recurrent_fn=expand,
    root_action_selection_fn=lambda key, tree, at: select(key, tree, at, 0),
    interior_action_selection_fn=select,
    num_simulations=config.simulations,
    loop_fn=_until_done,
  )
  return jax.vmap(_plan)(tree, blank), tree.embeddings.real[:, 1:].sum(1)


def peek_value(
  actor: Actor, params: ActorParams, state: ActorState, keys: jax.Array
) -> tuple[ActorState, jax.Array]:
  """The critic's `[N]` estimates just before the next turn's first sampled token.

  The returned state has no more tokens, but its KV cache already holds the observation.
  """
  policy, layout = actor.policy, actor.layout
  state, inputs = actor.prepare(params, state, keys)
  buffer, _ = TurnWriter(policy, inputs, state.decode.buffer, layout.row_size).begin()
  ahead = state.decode.replace(buffer=buffer, prefixes=params.prefixes)
  width = chunk_size(layout.pending)
  cache = prefill(policy, params.weights, ahead, inputs.active, width).cache
  value = jnp.where(state.running, policy.value(params.weights, cache.hidden), 0.0)
  return state._replace(decode=state.decode.replace(cache=cache)), value


def untried_token(distribution: Distribution, tried: Action, token: NextToken) -> Any:
  """Samples so that none of the `[R, W]` tried actions is drawn again.

  Each tried action that began like the present one takes the probability of all its
  remaining tokens away from its next token (Shi, Bieber and Sutton, arXiv:2002.09067).
  """

  @jax.vmap
  def reweight(tried: Action, so_far: Action, index: Any, probs: Any) -> jax.Array:
    past, ids = jnp.arange(len(so_far.ids)) < index, tried.ids[:, index]
    alike = jnp.all((tried.ids == so_far.ids) | ~past, -1) & (ids >= 0)
    spent = alike * jnp.exp(jnp.sum(tried.log_probs * ~past, -1))
    left = probs.at[distribution.columns(ids.clip(0))].subtract(spent)
    return jnp.where(left > _ROUNDING * probs, left, 0.0)

  drawn = token.sample(functools.partial(reweight, tried, token.so_far, token.place))
  return *drawn, Source.SAMPLED


def _observation_hash(actor: Actor, episode: ActorState) -> jax.Array:
  """`[N]` uint32, a hash of each episode's latest observation."""
  message = actor.observe(episode)
  ids, length = message.tokens.ids, message.length
  return jax.vmap(hashing.of_live)(ids, jnp.arange(ids.shape[1]) < length[:, None])


def _observed(actor: Actor, parent: _Node, child: ActorState) -> jax.Array:
  """A turn that leaves the world as it is may still tell the agent something."""
  new = _observation_hash(actor, child)
  repeated = new == _observation_hash(actor, parent.episode)
  return jnp.where(
    child.world_hash == parent.state, parent.observed + ~repeated * new, new
  )


def _until_done(first: int, most: int, simulate: Callable[..., Any], start: Any) -> Any:
  """The loop of simulations, which ends once every episode's search has."""

  def goes_on(state: Any) -> jax.Array:
    number, (_, tree) = state
    return (number < most) & tree.embeddings.going[:, 0].any()

  def step(state: Any) -> Any:
    number, (key, tree) = state[0] + 1, simulate(*state)
    return number, (key, jax.vmap(_adopted, (0, None))(tree, number))

  return jax.lax.while_loop(goes_on, step, (first, start))[1]


def _edges(tree: mctx.Tree, at: jax.Array) -> tuple[jax.Array, jax.Array]:
  """A node's `[width]` priors, and which of its edges can lead to anything new."""
  children, nodes = tree.children_index[at], tree.embeddings
  made = children != tree.UNVISITED
  prior = made * jnp.exp(nodes.tried.log_probs[at].sum(-1))
  left = 1 - prior.sum()
  is_next = (jnp.arange(len(made)) == made.sum()) & (left > _LEAST_PRIOR)
  return jnp.where(made, prior, left), jnp.where(made, ~nodes.closed[children], is_next)


def _adopted(tree: mctx.Tree, new: jax.Array) -> mctx.Tree:
  """Notes a new node's action at its parent, and closes what is exhausted.

  A world that was reached before, with the same replies, as soon and with as much
  gained, is not searched again.
  """
  nodes, edge = tree.embeddings, (tree.parents[new], tree.action_from_parent[new])
  tried = jax.tree.map(lambda x, y: x.at[edge].set(y[new]), nodes.tried, nodes.action)
  time, earlier = nodes.episode.env.time, jnp.arange(len(nodes.state)) < new
  same = (nodes.state == nodes.state[new]) & (nodes.observed == nodes.observed[new])
  better = (time <= time[new]) & (nodes.gained >= nodes.gained[new])
  known = jnp.any(earlier & same & better)

  def changed(**fields: jax.Array) -> mctx.Tree:
    return dataclasses.replace(tree, embeddings=nodes._replace(tried=tried, **fields))  # type: ignore[arg-type,type-var]

  def close(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return tree.parents[state[0]], state[1].at[state[0]].set(True)

  _, closed = jax.lax.while_loop(
    lambda x: (x[0] >= 0) & ~_edges(changed(closed=x[1]), x[0])[1].any(),
    close,
    (edge[0], nodes.closed.at[new].max(known)),
  )
  done = closed[0] | (nodes.episode.env.ending[new] == Ending.SUCCESS)
  return changed(closed=closed, going=jnp.full_like(closed, nodes.going[0] & ~done))


def _plan(tree: mctx.Tree, plan: Plan) -> Plan:
  """The way to the win, or else the best first step."""
  nodes, children = tree.embeddings, tree.children_index[0]
  won = nodes.real & (nodes.episode.env.ending == Ending.SUCCESS)
  tried = (children > 0) & nodes.real[children]
  step = children[jnp.argmax(jnp.where(tried, tree.qvalues(0), -jnp.inf))]

  def step_up(state: tuple[jax.Array, Plan]) -> tuple[jax.Array, Plan]:
    at, parent = state[0], tree.parents[state[0]]
    entry = Plan(nodes.action.ids[at], nodes.state[parent])
    turn = nodes.episode.env.time
    return parent, jax.tree.map(lambda x, y: x.at[turn[parent]].set(y), state[1], entry)

  last = jnp.where(won.any(), jnp.argmax(won), step)
  return jax.lax.while_loop(lambda x: x[0] > 0, step_up, (last, plan))[1]
