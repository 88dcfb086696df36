"""One turn of a batch of compiled episodes, as a pure function of their state.

The state holds nothing of the past that the next turn does not need. So the rollout,
tree search and forks all step copies of it with the same function.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from arl_jax.envs import hashing
from arl_jax.envs.base import EnvState
from arl_jax.models.interface import Params
from arl_jax.policy.context import Context, open_context
from arl_jax.policy.policy import Policy
from arl_jax.policy.turn import Action, Cue, glance, take_turn
from arl_jax.rollout import forgetting
from arl_jax.rollout.keys import CHANCE, OPPONENT, SAMPLING, fold
from arl_jax.rollout.layout import Layout
from arl_jax.rollout.observing import observed
from arl_jax.text.binding import Span
from arl_jax.text.grammar import END
from arl_jax.trajectory import Ending, Prefixes, Turns


class Seat(NamedTuple):
  """One agent's side of N episodes.

  Attributes:
    context: The present one, without its prefixes, which never change.
    turn: `[N]` int32, the turns that it has played.
    since: `[N]` int32, how many of them in this context.
    number: `[N]` int32, the contexts before this one.
    latents: `[N, latents, width]`, from those, oldest first.
  """

  context: Context
  turn: jax.Array
  since: jax.Array
  number: jax.Array
  latents: jax.Array


class Live(NamedTuple):
  """N episodes in play: the seats that models take, and what the next mover is told."""

  seats: dict[int, Seat]
  states: EnvState
  observation: Span

  @property
  def running(self) -> jax.Array:
    """`[N]` bool."""
    return self.states.ending == Ending.RUNNING

  @property
  def state(self) -> jax.Array:
    """`[N]` uint32, a hash of the world."""
    return jax.vmap(hashing.of_tree)(_timeless(self.states))

  def swapped(self) -> "Live":
    """With episodes on the caches' first axis, as on all others; or back again."""

    def swap(seat: Seat) -> Seat:
      cache = seat.context.cache
      cache = cache.replace(rows=jax.tree.map(lambda x: x.swapaxes(0, 1), cache.rows))
      return seat._replace(context=seat.context.replace(cache=cache))

    return self._replace(seats={i: swap(seat) for i, seat in self.seats.items()})

  def take(self, chosen: Any) -> "Live":
    """Copies of some episodes: as many from each group, and in the groups' order."""
    return jax.tree.map(lambda x: x[chosen], self.swapped()).swapped()

  def only(self, going: jax.Array) -> "Live":
    """With all other episodes stopped."""
    ending = jnp.where(self.running & ~going, Ending.TIMEOUT, self.states.ending)
    return self._replace(states=self.states.replace(ending=ending))


def _timeless(tree: Any) -> Any:
  """Each episode's world alone, also where a wrapper's world holds a whole episode."""

  def is_episode(x: Any) -> bool:
    return isinstance(x, EnvState)

  return jax.tree.map(
    lambda x: _timeless(x.world) if is_episode(x) else x, tree, is_leaf=is_episode
  )


class Move(NamedTuple):
  """What one turn of N episodes did.

  Attributes:
    seat: `[N]` int32, who moved; -1 where the episode was over.
    played: `[N]` bool, whether the action reached the environment.
    outcome: `[N]` each, but the rewards, which are `[N, seats]`.
    action: The mover's tokens.
    answer: `[N]` uint32, a hash of its command; 0 for one to a tool or the store.
    bootstrap: `[N]` float32, as in `Reply`.
  """

  seat: jax.Array
  played: jax.Array
  outcome: Turns
  action: Action
  answer: jax.Array
  bootstrap: jax.Array


class Player(NamedTuple):
  """A policy, and its weights in the compute dtype."""

  policy: Policy
  params: Params


class Stage:
  """The environment, the players and their prefixes: all that a batch's turns share."""

  def __init__(
    self,
    layout: Layout,
    players: Mapping[int, Player],
    env_params: Any,
    version: jax.Array,
  ):
    """`players` are by seat. The environment's own player takes any other seat."""
    self.layout, self._env, self._players = layout, layout.env, players
    self._env_params, self._version = env_params, version
    self._decoding = {i: x.policy.for_decoding(x.params) for i, x in players.items()}
    self._prefixes: dict[int, Any] = {}

  def open(self, prefixes: Prefixes, states: EnvState, openings: jax.Array) -> Live:
    """Reads the prefixes, which all later calls go on from."""
    layout, count, seats = self.layout, len(states.time), {}
    zeros, each = jnp.zeros(count, jnp.int32), count // len(prefixes.length)
    for i, (policy, params) in self._players.items():
      context = open_context(policy, params, prefixes, each, layout.buffer_size)
      self._prefixes[i] = context.prefixes
      latents = jnp.zeros((count, policy.latents, policy.width))
      seats[i] = Seat(context.replace(prefixes=None), zeros, zeros, zeros, latents)
    return Live(seats, states, layout.span(layout.binding.opening, openings))

  def turn(
    self, live: Live, keys: jax.Array, *, tidy: bool = True, **cue: Any
  ) -> tuple[Live, Move]:
    """One turn of each running episode.

    Args:
      live: The episodes.
      keys: `[N]`, their own.
      tidy: Whether to call `tidy` too.
      **cue: More fields of the `Cue`.
    """
    env, states = self._env, live.states
    mover = jnp.where(live.running, jax.vmap(env.scene)(states.world).seat, -1)
    seats, reply = {}, None
    for i, seat in live.seats.items():
      own_keys = fold(fold(keys, SAMPLING), i) if i else fold(keys, SAMPLING)
      context, own = self._with(take_turn, live, i, own_keys, cue)
      moved = (mover == i) & ~own.cut
      seats[i] = seat._replace(
        context=context, turn=seat.turn + moved, since=seat.since + moved
      )
      reply = own if reply is None else _by_row(mover == i, own, reply)
    assert reply is not None
    said, chance = (
      reply.said,
      jax.vmap(jax.random.fold_in)(fold(keys, CHANCE), states.time),
    )
    if len(seats) < len(env.seats):
      scripted = jax.vmap(env.opponent, (0, 0, None))(
        fold(chance, OPPONENT), states.world, self._env_params
      )
      room = (0, 0), (0, said.shape[1] - scripted.shape[1])
      scripted = jnp.pad(scripted, room, constant_values=END)
      said = _by_row(jnp.isin(mover, jnp.array([*seats])), said, scripted)
    ending = jnp.where(reply.cut, Ending.TOKEN_LIMIT, states.ending)
    phrases, after, _, _, info = jax.vmap(env.step_env, (0, 0, 0, None))(
      chance, states.replace(ending=ending), said, self._env_params
    )
    played, rewards = live.running & ~reply.cut, info["rewards"]
    if env.token_cost:  # An environment cannot count tokens.
      rewards = rewards | {"token_cost": -env.token_cost * reply.chosen}
    moves = mover[:, None] == jnp.arange(len(env.seats) or 1)
    outcome = Turns(
      rewards={x: y if y.ndim > 1 else y[:, None] * moves for x, y in rewards.items()},
      valid=info["valid"],
      exhausted=played & reply.exhausted,
      state=played * live.state,
      costs=info["costs"],
    )
    answer = jax.vmap(hashing.of_tree)(jax.vmap(env.script.grammar.plain)(said))
    for errand in info["costs"].keys() & {"tool_calls", "memory_actions"}:
      answer *= info["costs"][errand] == 0
    live = Live(seats, after, self._told(seats, after, phrases))
    move = Move(mover, played, outcome, reply.action, answer, reply.bootstrap)
    return self.tidy(live) if tidy else live, move

  def tidy(self, live: Live) -> Live:
    """Gives a fresh context to each next mover that is due for one."""
    if self.layout.contexts == 1:
      return live
    scene, memory = jax.vmap(self._env.scene)(live.states.world), self.layout.memory
    seats = {}
    for i, seat in live.seats.items():
      full = (memory.forget_every > 0) & (seat.since >= memory.forget_every)
      due = live.running & (scene.seat == i) & (seat.since > 0) & (scene.closes | full)
      context, policy = self._context(live, i), self._players[i].policy
      latents = forgetting.latents(
        policy, self._decoding[i], context, seat.latents, due
      )
      context = forgetting.fresh(context, due, seat.turn - memory.kept_turns)
      context, number = context.replace(prefixes=None), seat.number + due
      seats[i] = Seat(context, seat.turn, seat.since * ~due, number, latents)
    return live._replace(seats=seats)

  def glance(self, live: Live) -> tuple[Live, jax.Array]:
    """The critic's `[N]` estimates for a lone seat's next turn; 0 if there is none."""
    context, value = self._with(glance, live, 0, None, {})
    seats = {0: live.seats[0]._replace(context=context)}
    return live._replace(seats=seats), jnp.where(live.running, value, 0.0)

  def _with(
    self, function: Any, live: Live, i: int, keys: Any, more: Mapping[str, Any]
  ) -> tuple[Context, Any]:
    """`take_turn` or `glance`, for the episodes in which seat `i` is to move."""
    layout, seat, world = self.layout, live.seats[i], live.states.world
    policy, params = self._players[i].policy, self._decoding[i]
    scene, images = jax.vmap(self._env.scene)(world), None
    if policy.picture:
      images = jax.vmap(self._env.render, (0, None))(world, self._env_params)
    carried = (seat.since == 0) & (seat.number > 0)
    heard = observed(
      policy,
      params,
      live.observation,
      layout.binding.close,
      images,
      seat.latents,
      carried,
    )
    cue = Cue(
      heard,
      active=live.running & (scene.seat == i),
      keys=keys,
      turn=seat.turn,
      version=self._version,
      legal=self._legal(live, i),
      asked=scene.asks,
      **more,
    )
    context, result = function(
      policy,
      params,
      self._context(live, i),
      cue,
      unread=layout.unread,
      limit=layout.row_size,
    )
    return context.replace(prefixes=None), result

  def _legal(self, live: Live, i: int) -> Any:
    """What seat `i` may say."""
    return self.layout.open_edges(live.states, self._env_params)

  def _context(self, live: Live, i: int) -> Context:
    return live.seats[i].context.replace(prefixes=self._prefixes[i])

  def _told(self, seats: dict[int, Seat], states: EnvState, phrases: jax.Array) -> Span:
    """The reply, framed for the next mover."""
    layout = self.layout
    span = layout.span(layout.binding.observation, phrases)
    if self._env.seats:
      mover = jax.vmap(self._env.scene)(states.world).seat
      first = sum((mover == i) & (seat.turn == 0) for i, seat in seats.items()) > 0
      span = _by_row(first, layout.span(layout.binding.opening, phrases), span)
    return span


def _by_row(where: Any, first: Any, second: Any) -> Any:
  return jax.vmap(optax.tree.where)(where, first, second)
