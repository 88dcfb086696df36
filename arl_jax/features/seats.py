"""Several agents in one environment: self-play, and frozen or scripted opponents."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from arl_jax.config.features import SELF, OpponentConfig
from arl_jax.rollout.actor import Actor, ActorState, Start, Turned
from arl_jax.rollout.base import Snapshot
from arl_jax.rollout.buffer import Transition
from arl_jax.rollout.extending import ActorWrapper, only
from arl_jax.sampling.keys import CHANCE, fold
from arl_jax.text.grammar import END
from arl_jax.trajectory import Ending, Trajectory

_SCRIPTED_KEYS = 2**31 + 1  # For a turn's chance key, beside what environments fold in.


class Seats(ActorWrapper):
  """Each seat has its own context. Those that the policy takes are its episodes.

  The seats of a task are separate groups, so a baseline compares a role with itself.
  `ActorState.carried` holds each seat's own state, and the actions of all by turn.
  """

  def __init__(self, inner: Actor, config: OpponentConfig, opponent: Actor | None):
    """Without an `opponent`, the environment's own player takes the opponent's seat."""
    super().__init__(inner)
    taken = None if config.name == SELF else config.seat
    self._trained = [i for i in range(len(self.env.seats)) if i != taken]
    self._actors = dict.fromkeys(self._trained, inner)
    self._actors |= {config.seat: opponent} if opponent else {}
    self._scripted = len(self._actors) < len(self.env.seats)
    if self._scripted:
      key, params = jax.random.key(0), self.env.default_params
      jax.eval_shape(lambda x: self.env.opponent(key, x.world, params), self.env_state)

  def reset(self, snapshot: Snapshot, start: Start) -> tuple[Any, ActorState]:
    frozen = snapshot._replace(weights=snapshot.aux_models.get("opponent"))
    params, seats = {}, {}
    for i, actor in self._actors.items():
      params[i], state = actor.reset(snapshot if i in self._trained else frozen, start)
      seats[i] = _own(state)
    shape = len(start.opening), self.env.max_turns, self.policy.actions.longest
    moves = {"seat": jnp.full(shape[:2], -1), "ids": jnp.full(shape, -1)}
    return params, _shared(state, seats=seats, moves=moves)

  def step(self, params: Any, state: ActorState, keys: jax.Array) -> Turned:
    first = self._trained[0]
    mover = jnp.where(state.running, jax.vmap(self.env.scene)(state.env.world).seat, -1)
    seats, reply = {}, None
    for i, actor in self._actors.items():
      seat = state.carried["seats"][i]._replace(
        env=state.env, observation=state.observation
      )
      seat, inputs = actor.prepare(params[i], only(seat, mover == i), keys)
      inputs = inputs._replace(keys=fold(inputs.keys, i) if i else inputs.keys)
      seats[i], own = actor.generate(params[i], seat, inputs)
      reply = own if reply is None else _by_row(mover == i, own, reply)
    assert reply is not None
    env_params = params[first].start.env_params
    if self._scripted:
      chance = fold(fold(fold(keys, CHANCE), state.env.time), _SCRIPTED_KEYS)
      opponent = jax.vmap(self.env.opponent, (0, 0, None))
      scripted = opponent(chance, state.env.world, env_params)
      room = (0, 0), (0, reply.command.shape[1] - scripted.shape[1])
      scripted = jnp.pad(scripted, room, constant_values=END)
      by_model = jnp.isin(mover, jnp.array([*seats]))
      reply = reply._replace(command=_by_row(by_model, reply.command, scripted))
    before = seats[first]._replace(env=state.env)
    after, move = self.inner.step_env(env_params, before, reply, keys)

    def of_seat(i: int) -> Transition:
      mine = mover == i
      rewards = {
        x: y[:, i] if y.ndim > 1 else y * mine for x, y in move.outcome.rewards.items()
      }
      outcome = dataclasses.replace(move.outcome, rewards=rewards)
      own = move._replace(active=mine, played=mine & move.played, outcome=outcome)
      return own._replace(row=seats[i].row, tokens=seats[i].decode.buffer)

    at = jnp.arange(len(keys)), jnp.where(mover < 0, self.env.max_turns, state.env.time)
    new = {"seat": mover, "ids": reply.action.ids}
    moves = {x: state.carried["moves"][x].at[at].set(new[x], mode="drop") for x in new}
    after = _shared(after, seats={i: _own(x) for i, x in seats.items()}, moves=moves)
    return after, jax.tree.map(_interleaved, *map(of_seat, self._trained))

  def routes(self, params: Any) -> Any:
    return self.inner.routes(params[self._trained[0]])

  def finish(self, state: ActorState, trajectory: Trajectory) -> Trajectory:
    count, size = len(state.running), len(self._trained)
    groups = len(trajectory.prefixes.length)
    seat = jnp.tile(jnp.array(self._trained), count)
    winners = jax.vmap(self.env.winners)(state.env.world).reshape(count, -1)
    facts = trajectory.episodes, winners, state.carried["moves"]
    episodes, winners, moves = jax.tree.map(
      lambda x: jnp.repeat(x, len(seat) // len(x), 0), facts
    )
    beaten = episodes.success & ~winners[jnp.arange(len(seat)), seat % winners.shape[1]]
    ending, given = jnp.where(beaten, Ending.FAILURE, episodes.ending), episodes.given
    if len(self._actors) > 1:
      others = jnp.where((moves["seat"] == seat[:, None])[..., None], -1, moves["ids"])
      given = (given or {}) | {"moves": others}
    episodes = dataclasses.replace(episodes, ending=ending, member=seat, given=given)

    members = count // groups

    def seat_by_seat(x: jax.Array) -> jax.Array:
      """From the order (task, member, seat) to (task, seat, member)."""
      return x.reshape(groups, members, size, -1).swapaxes(1, 2).reshape(x.shape)

    prefixes = jax.tree.map(lambda x: jnp.repeat(x, size, 0), trajectory.prefixes)
    tables = trajectory.rows, trajectory.turns, episodes
    return Trajectory(prefixes, *jax.tree.map(seat_by_seat, tables))

  def blank(self, groups: int, size: int) -> Trajectory:
    return self.inner.blank(groups * len(self._trained), size)


def _own(state: Any) -> ActorState:
  return state._replace(env=None, observation=None)


def _shared(state: Any, **carried: Any) -> ActorState:
  return state._replace(decode=None, turn=None, row=None, carried=carried)


def _interleaved(*each: jax.Array) -> jax.Array:
  return jnp.stack(each, 1).reshape(-1, *each[0].shape[1:])


def _by_row(where: Any, first: Any, second: Any) -> Any:
  return jax.vmap(optax.tree.where)(where, first, second)
