"""Plays a batch of episodes of a compiled environment, with no host in the loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax import sharding
from arl_jax.abilities import PLAIN, SELF, Abilities
from arl_jax.envs.base import EnvState, TextEnv
from arl_jax.envs.wrappers import proposing
from arl_jax.models.interface import Params
from arl_jax.policy.context import Record, padding
from arl_jax.policy.policy import Policy
from arl_jax.rollout import forks, proposals
from arl_jax.rollout.blank import Shape, blank
from arl_jax.rollout.config import RolloutConfig, Tasks
from arl_jax.rollout.keys import BEGIN, PROPOSALS, fold, of_batch
from arl_jax.rollout.layout import Layout
from arl_jax.rollout.ledger import Ledger
from arl_jax.rollout.planner import Planner
from arl_jax.rollout.stage import Live, Player, Stage
from arl_jax.trajectory import Ending, Episodes, Prefixes, Trajectory


class Rollout:
  """A policy bound to a compiled environment.

  Each seat that the policy takes is an episode of its own in the batch, and the seats
  of a task are separate groups. So a group's baseline compares a role with itself.

  Attributes:
    policy: The agent.
    env: The environment.
    config: The batch.
    abilities: What the agent can do beyond plain turns.
    layout: The sizes of its buffers.
    binding: The environment's text, as the policy's tokens.
    groups: In a batch, with those of further seats and of proposals.
    longest: The most tokens in a context.
    members: The environments in it, if it is a mixture; or the seats, or the roles.
    difficulty: The environment's, or that of each member of a mixture.
  """

  def __init__(
    self,
    policy: Policy,
    env: TextEnv,
    config: RolloutConfig,
    abilities: Abilities = PLAIN,
    opponent: Policy | None = None,
  ):
    """Sizes the buffers, and refuses episodes that cannot fit."""
    self.policy, self.env, self.config, self.abilities = policy, env, config, abilities
    self.layout = Layout(policy, env, config, abilities.memory)
    self.binding = self.layout.binding
    self.longest = self.binding.prefix_size + self.layout.row_size
    self._opponent, self._proposes = opponent, abilities.self_training.propose
    taken = None if abilities.opponent.name == SELF else abilities.opponent.seat
    self._seats = [i for i in range(len(env.seats) or 1) if i != taken]
    self._several_models = len(self._seats) > 1 or opponent is not None
    self.groups = config.groups * len(self._seats)
    self.groups += self._proposes * config.groups // config.group_size
    self.members = proposing.ROLES if self._proposes else env.members or env.seats
    self.difficulty = env.default_params.difficulty
    self._info, self._store = jax.eval_shape(self._try_env)

  def __call__(
    self,
    params: Params,
    key: jax.Array,
    env_params: Any,
    version: Any = 0,
    choose: Callable[[Tasks], Tasks] = lambda fresh: fresh,
    opponent: Params = None,
    first: Any = 0,
  ) -> Trajectory:
    """Plays `groups * group_size` episodes.

    Args:
      params: The policy's weights.
      key: Decides the tasks, the sampling and the chance events. An episode depends on
        it and on its own place in the batch, and not on the mesh or the batch's size.
      env_params: The environment's params.
      version: Recorded with each sampled token.
      choose: Given a fresh task for each group, says which ones to play.
      opponent: The frozen opponent's weights, in the compute dtype.
      first: The place of the first group, if the batch is a part of a larger one.
    """
    task_keys, keys = of_batch(key, self.config, first)
    level = jnp.asarray(env_params.difficulty, jnp.int32)
    levels = jnp.broadcast_to(level, (len(task_keys), *level.shape))
    tasks = choose(Tasks(jax.random.key_data(task_keys), levels))

    with self.policy.precision():
      players = dict.fromkeys(
        self._seats, Player(self.policy, self.policy.cast(params))
      )
      if self._opponent:
        players[self.abilities.opponent.seat] = Player(self._opponent, opponent)

      def play(tasks: Tasks, starts: Any, keys: jax.Array) -> Any:
        stage = Stage(self.layout, players, env_params, jnp.asarray(version))
        return self._play(stage, tasks, starts, keys, env_params)

      starts = jax.vmap(self._reset, (0, None))(tasks, env_params)
      if self._proposes:
        asking = of_batch(jax.random.fold_in(key, PROPOSALS), self.config)[1]
        novelty = self.abilities.self_training.novelty
        played = proposals.play(
          self.env, play, tasks, starts[1], (asking, keys), novelty
        )
      else:
        played = play(tasks, starts, keys)[0]
    return sharding.constrain(self.policy.mesh, numbered(played), "batch")

  def blank(self) -> Trajectory:
    """A batch of the right shapes, in which nothing has been played."""
    return self._blank(self.groups, proposals.REWARDS * self._proposes)

  def empty_store(self) -> jax.Array | None:
    """For each group, what a lasting store begins with; `None` if there is none."""
    if not self.abilities.memory.lasting:
      return None
    return jnp.full((self.config.groups, *self._store.shape), -1, self._store.dtype)

  def _blank(self, groups: int, rewards: tuple[str, ...] = ()) -> Trajectory:
    layout, abilities = self.layout, self.abilities
    empty = blank(
      self.policy,
      dataclasses.replace(self.config, groups=groups),
      Shape(layout.binding.prefix_size, layout.row_size, layout.contexts),
      turns=self.env.max_turns,
      rewards=[
        *self._info["rewards"],
        *["token_cost"] * bool(self.env.token_cost),
        *rewards,
      ],
      costs=[
        *self._info["costs"],
        *["simulations"] * bool(abilities.search.simulations),
        *["forked_turns"] * bool(abilities.forks),
      ],
    )
    value = jnp.zeros(empty.turns.valid.shape) if abilities.forks else None
    return dataclasses.replace(
      empty, turns=dataclasses.replace(empty.turns, value=value)
    )

  def _reset(self, task: Tasks, env_params: Any) -> tuple[jax.Array, EnvState]:
    own = env_params.replace(difficulty=task.difficulty)
    statement, state = self.env.reset_env(jax.random.wrap_key_data(task.seed), own)
    if task.store is not None:
      state = state.replace(world=self.env.with_store(state.world, task.store))
    return statement, state

  def _play(
    self,
    stage: Stage,
    tasks: Tasks,
    starts: tuple[jax.Array, EnvState],
    keys: jax.Array,
    env_params: Any,
  ) -> tuple[Trajectory, EnvState]:
    """A group from each start, and the episodes' last states."""
    env, abilities, size = self.env, self.abilities, self.config.group_size
    prefixes = Prefixes(*jax.vmap(self.binding.prefix)(starts[0]))
    states = jax.tree.map(lambda x: jnp.repeat(x, size, 0), starts[1])
    openings, states = jax.vmap(env.begin_env, (0, 0, None))(
      fold(keys, BEGIN),
      sharding.constrain(self.policy.mesh, states, "batch"),
      env_params,
    )
    live, empty = stage.open(prefixes, states, openings), self._blank(len(tasks.seed))
    planner = Planner(stage, keys, size, abilities.search, self.policy.actions.longest)

    def play_turn(state: tuple[Live, Any, Any]) -> tuple[Live, Any, Any]:
      live, ledgers, plans = state
      plans, dictated, costs = planner.next(live, plans)
      value = None
      if abilities.forks:
        value, costs["forked_turns"] = forks.values(stage, live, keys, abilities.forks)
      time = live.states.time
      live, move = stage.turn(live, keys, tidy=False, dictated=dictated)
      outcome = dataclasses.replace(
        move.outcome, value=value, costs=move.outcome.costs | costs
      )
      move = move._replace(outcome=outcome)
      ledgers = {i: x.after(move, i, live.seats[i], time) for i, x in ledgers.items()}
      return stage.tidy(live), ledgers, plans

    ledgers = dict.fromkeys(self._seats, self._ledger(empty))
    live, ledgers, _ = jax.lax.while_loop(
      lambda state: state[0].running.any(), play_turn, (live, ledgers, planner.start())
    )
    by_seat = [
      Trajectory(
        prefixes,
        ledger.rows(live.seats[i], empty.rows.tokens),
        ledger.turns,
        self._episodes(i, live, ledger, tasks, keys, planner),
      )
      for i, ledger in ledgers.items()
    ]

    def side_by_side(*each: jax.Array) -> jax.Array:
      by_group = [x.reshape(len(tasks.seed), -1, *x.shape[1:]) for x in each]
      return jnp.concatenate(by_group, 1).reshape(-1, *each[0].shape[1:])

    return jax.tree.map(side_by_side, *by_seat), live.states

  def _ledger(self, empty: Trajectory) -> Ledger:
    layout, contexts, moves = self.layout, None, None
    shape = len(empty.episodes.turns), layout.contexts
    if layout.contexts > 1:
      tokens = padding(self.policy, *shape, layout.buffer_size)
      contexts = Record(tokens, jnp.zeros(shape, jnp.int32))
    if self._several_models:
      moves = jnp.full((*empty.turns.valid.shape, self.policy.actions.longest), -1)
    return Ledger(
      empty.turns, contexts, jnp.zeros(shape[0]), empty.episodes.task, moves
    )

  def _episodes(
    self,
    seat: int,
    live: Live,
    ledger: Ledger,
    tasks: Tasks,
    keys: jax.Array,
    planner: Planner,
  ) -> Episodes:
    env, states = self.env, live.states
    group = jnp.arange(len(keys)) // self.config.group_size
    member = jax.vmap(env.member)(states)
    winners = jax.vmap(env.winners)(states.world).reshape(len(keys), -1)
    beaten = (states.ending == Ending.SUCCESS) & ~winners[:, seat % winners.shape[1]]
    lasting = self.abilities.memory.lasting
    given = {
      "levels": tasks.difficulty[group] if env.members else None,
      "store": None if tasks.store is None else tasks.store[group],
      "moves": ledger.moves,
    }
    return Episodes(
      group=group,
      task=states.task,
      task_seed=tasks.seed[group],
      seed=jax.random.key_data(keys),
      turns=live.seats[seat].turn,
      ending=jnp.where(beaten, Ending.FAILURE, states.ending),
      difficulty=tasks.difficulty[(group, member)[: tasks.difficulty.ndim]],
      member=member + seat,
      answer=ledger.answer,
      searched=planner.searchers(),
      store=jax.vmap(env.store)(states.world) if lasting else None,
      given={name: x for name, x in given.items() if x is not None} or None,
    )

  def _try_env(self) -> tuple[dict[str, Any], Any]:
    """One turn's info, and the store. Tracing finds an environment's mistakes early."""
    env, key, params = self.env, jax.random.key(0), self.env.default_params
    _, state = env.begin_env(key, env.reset_env(key, params)[1], params)
    self.layout.open_edges(jax.tree.map(lambda x: x[None], state), params)
    if self.policy.picture:
      env.render(state.world, params)
    if len(self._seats) < len(env.seats) and not self._opponent:
      env.opponent(key, state.world, params)
    info = env.step_env(key, state, jnp.zeros(1, jnp.int32), params)[-1]
    return info, env.store(state.world)


def numbered(trajectory: Trajectory) -> Trajectory:
  """With groups and episodes numbered by their place in the batch."""
  rows, episodes = trajectory.rows, trajectory.episodes

  def owners(owned: jax.Array, count: int) -> jax.Array:
    return jnp.arange(len(owned)) // (len(owned) // count)

  group = owners(episodes.group, len(trajectory.prefixes.length))
  return dataclasses.replace(
    trajectory,
    rows=dataclasses.replace(rows, episode=owners(rows.length, len(group))),
    episodes=dataclasses.replace(episodes, group=group),
  )
