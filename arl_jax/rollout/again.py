"""Both rollouts, playing given actions from given seeds in place of sampling."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.abilities import Abilities
from arl_jax.envs.base import TextEnv
from arl_jax.errors import UsageError
from arl_jax.hosted import worker
from arl_jax.hosted.worker import Fault, Reset, Seen
from arl_jax.hosted.workers import Workers
from arl_jax.policy.policy import Policy
from arl_jax.rollout import compiled, dictation, hosted, proposals
from arl_jax.rollout.config import RolloutConfig, Tasks
from arl_jax.rollout.dictation import Dictation
from arl_jax.rollout.episode import Episode
from arl_jax.rollout.sampler import Orders, bucket
from arl_jax.rollout.stage import Live, Player, Stage
from arl_jax.trajectory import Ending, Trajectory

UNREPEATABLE = {
  Ending.TIMEOUT: worker.TIMEOUT,
  Ending.ENVIRONMENT_ERROR: worker.INFRASTRUCTURE,
}
"""Hosted endings that follow from no seed. A replay takes them as given."""


class Script(NamedTuple):
  """One episode to play again. All but `actions` are as in `Episodes`.

  Attributes:
    actions: The tokens of each of its turns, and of one that was cut short.
  """

  task_seed: Sequence[int]
  seed: Sequence[int]
  difficulty: int
  member: int
  turns: int
  ending: Ending
  given: Mapping[str, Any]
  actions: Sequence[Sequence[int]]


class Played(NamedTuple):
  """A batch on the host, each episode's place in it, and any fault that it met."""

  trajectory: Trajectory
  places: Sequence[int]
  faults: Sequence[str]


class CompiledAgain(compiled.Rollout):
  """Plays a group's worth of episodes at a time, each as a group of its own."""

  def __init__(
    self, policy: Policy, env: TextEnv, config: RolloutConfig, abilities: Abilities
  ):
    policy, self._params = dictation.stand_in(policy)
    plain = Abilities(
      abilities.memory,
      opponent=abilities.opponent,
      self_training=abilities.self_training,
    )
    opponent = policy if abilities.opponent.model else None
    super().__init__(policy, env, _apart(config), plain, opponent)
    self._again = jax.jit(self._played)

  def play(self, scripts: Sequence[Script]) -> Played:
    """Plays up to `config.groups` episodes."""
    each = [self._arrays(x) for x in scripts]
    each += each[:1] * (self.config.groups - len(each))
    played = self._again(*jax.tree.map(lambda *x: np.stack(x), *each))
    seats = self._seats
    places = [
      i * len(seats) + (seats.index(x.member) if x.member in seats else 0)
      for i, x in enumerate(scripts)
    ]
    return Played(jax.device_get(played), places, [""] * len(scripts))

  def close(self) -> None:
    """There is nothing to close."""

  def _arrays(self, script: Script) -> tuple[Tasks, np.ndarray, "_Lines"]:
    shape = self.env.max_turns, self.policy.actions.longest

    def given(name: str, like: Any = None) -> Any:
      with contextlib.suppress(KeyError, ValueError):
        value = script.given[name]
        return value if like is None else np.int32(value).reshape(like.shape)
      raise UsageError(f"It holds no given.{name} that fits this environment.")

    level: Any = np.int32(script.difficulty)
    tasks = Tasks(
      np.uint32(script.task_seed),  # type: ignore[arg-type]
      given("levels", self.difficulty) if self.env.members else level,
      given("store", self._store) if self.abilities.memory.lasting else None,
    )
    others = self._several_models and given("moves")
    lines = _Lines(
      _table(script.actions, shape),
      np.int32(script.member if self.env.seats else 0),
      _table(others or [], shape),
      _table([given("proposal")] if self._proposes else [], (1, shape[1])),
    )
    return tasks, np.array(script.seed, np.uint32), lines

  def _played(self, tasks: Tasks, seeds: jax.Array, lines: "_Lines") -> Trajectory:
    env: Any = self.env
    params, keys = env.default_params, jax.random.wrap_key_data(seeds)
    seats = [*self._seats, *[self.abilities.opponent.seat] * bool(self._opponent)]
    players = dict.fromkeys(seats, Player(self.policy, self._params))

    def play(starts: Any, lines: _Lines) -> Any:
      stage = _Prompted(lines, self.layout, players, params, jnp.int32(0))
      return self._play(stage, tasks, starts, keys, params)

    starts = jax.vmap(self._reset, (0, None))(tasks, params)
    if not self._proposes:
      return compiled.numbered(play(starts, lines)[0])
    asking = jax.vmap(env.asking)(starts[1])
    proposed, last = play(asking, lines._replace(own=lines.proposal))
    solved, _ = play(proposals.posed(env, last, proposed.episodes.success), lines)
    return compiled.numbered(proposals.unpaid(solved))


class HostedAgain(hosted.HostedRollout):
  """As `CompiledAgain`. An environment is sent no action but those of a script."""

  def __init__(
    self,
    policy: Policy,
    env: hosted.Setting,
    config: RolloutConfig,
    abilities: Abilities,
  ):
    policy, params = dictation.stand_in(policy)
    super().__init__(policy, env, _apart(config), abilities)
    self._weights, self._workers = self.sampler.weights(params, 0), self.workers()

  def play(self, scripts: Sequence[Script]) -> Played:
    """Plays up to `config.groups` episodes."""
    self._scripts, self._turn = scripts, -1
    chosen, count = [x.task_seed[0] for x in scripts], len(self.env.tasks.train)
    if max(chosen) >= count:
      raise UsageError(f"It plays task {max(chosen) + 1:,}, of only {count:,}.")
    seeds = np.zeros((self.config.groups, 2), np.uint32)
    seeds[: len(scripts)] = [x.seed for x in scripts]
    keys = jax.random.wrap_key_data(jnp.asarray(seeds))
    batch = hosted.finished(self.start(self._weights, keys, chosen, self._workers))
    return Played(batch.trajectory, range(len(scripts)), self._faults)

  def close(self) -> None:
    """Ends the environments' processes."""
    self._workers.close()

  def _episode_keys(self, key: jax.Array, first: int) -> jax.Array:
    return key

  def _orders(self, episodes: Sequence[Episode], keys: np.ndarray, turn: int) -> Orders:
    self._episodes, self._turn = episodes, turn
    orders = super()._orders(episodes, keys, turn)
    actions = [x.actions[turn] if turn < len(x.actions) else [] for x in self._scripts]
    longest = max((len(y) for x in self._scripts for y in x.actions), default=0)
    ids = _table(actions, (len(episodes), bucket(longest)))
    return orders._replace(menu=Dictation(orders.menu, ids))  # type: ignore[arg-type]

  def _ask(
    self, workers: Workers, lane: int, rows: int, requests: Mapping[int, Reset | str]
  ) -> hosted.Pausing[dict[int, Seen | Fault]]:
    held = {row: fault for row in requests if (fault := self._withheld(row))}
    sent = {row: x for row, x in requests.items() if row not in held}
    return (yield from super()._ask(workers, lane, rows, sent)) | held

  def _withheld(self, row: int) -> Fault | None:
    """What answers a row's request, if the environment is not to."""
    script, turn = self._scripts[row], self._turn
    if turn == script.turns - 1 and script.ending in UNREPEATABLE:
      return Fault(UNREPEATABLE[script.ending], "")
    if turn < 0:
      return None
    action = (
      script.actions[turn] if turn < min(script.turns, len(script.actions)) else []
    )
    # A row that is full has lost the forced end of its last action.
    as_scripted = action and self._episodes[row].reply[: len(action)] == action
    return None if as_scripted else Fault(worker.INFRASTRUCTURE, "")

  def _count_faults(self, episodes: Sequence[Episode]) -> dict[str, int]:
    self._faults = [x.fault.detail if x.fault else "" for x in episodes]
    return {}


class _Lines(NamedTuple):
  """What is said in N episodes, as tokens padded with -1.

  Attributes:
    own: `[N, K, L]`, by the turns of the episode's own seat.
    seat: `[N]`, which that is.
    others: `[N, K, L]`, by the turns of all seats together.
    proposal: `[N, 1, L]`, the action that set the task.
  """

  own: Any
  seat: Any
  others: Any
  proposal: Any


class _Prompted(Stage):
  """Gives each player its next action."""

  def __init__(self, lines: _Lines, *arguments: Any):
    super().__init__(*arguments)
    self._lines = lines

  def _legal(self, live: Live, i: int) -> Dictation:
    lines, each = self._lines, jnp.arange(len(live.running))
    own, other = (
      lines.own[each, live.seats[i].turn],
      lines.others[each, live.states.time],
    )
    ids = jnp.where(lines.seat[:, None] == i, own, other)
    return Dictation(super()._legal(live, i), ids)


def _apart(config: RolloutConfig) -> RolloutConfig:
  return dataclasses.replace(
    config, groups=config.group_size, group_size=1, workers=0, cohorts=1
  )


def _table(rows: Sequence[Sequence[int]], shape: tuple[int, int]) -> np.ndarray:
  """As much of the rows as fits, padded with -1."""
  table = np.full(shape, -1, np.int32)
  for into, row in zip(table, rows, strict=False):
    into[: len(row)] = row[: len(into)]
  return table
