"""Plays a batch of episodes of a Python environment, with the turn on the device.

While one batch waits for its environments, the device samples another. Each batch is a
Python generator, and they take turns in an order that is the same on every host and in
every run.
"""

import collections
import functools
import itertools
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from absl import logging

from arl_jax import sharding
from arl_jax._utils.strings import common_prefix
from arl_jax.config.env import RewardConfig
from arl_jax.config.rollout import RolloutConfig
from arl_jax.data import order
from arl_jax.errors import UsageError
from arl_jax.hosted.base import HostedEnv
from arl_jax.hosted.taskset import TaskSet
from arl_jax.hosted.worker import INFRASTRUCTURE, Fault, Reset, Seen
from arl_jax.hosted.workers import Recipe, Workers
from arl_jax.rollout import hosts, tables
from arl_jax.rollout.base import BatchSpec, Rollout, Snapshot, Tasks, Windowing
from arl_jax.rollout.blank import Shape, blank
from arl_jax.rollout.episode import FAULTS, TOO_LONG, Episode, EpisodeConfig
from arl_jax.sampling import keys as batch_keys
from arl_jax.sampling import vectors
from arl_jax.sampling.policy import Policy
from arl_jax.sampling.sampler import Sampler, TurnRequest, TurnResult, Weights, bucket
from arl_jax.sampling.trie import TrieActions
from arl_jax.text.binding import Span
from arl_jax.text.framing import Framing
from arl_jax.trajectory import Prefixes, Trajectory

T = TypeVar("T")
Resumable = Generator[None, None, T]

_LOST_BATCHES = 3  # So many in a row with no episode to learn from stop the run.


class EnvBundle(NamedTuple):
  """A hosted environment, with its workers' recipe, its tasks and reward weights."""

  env: HostedEnv
  recipe: Recipe
  tasks: TaskSet
  reward: RewardConfig

  @property
  def max_turns(self) -> int:
    """The most turns in an episode."""
    return self.env.max_turns


class HostedBatch(NamedTuple):
  """The episodes, as NumPy arrays, and how many ended in each kind of fault."""

  trajectory: Trajectory
  faults: dict[str, int]


class _Job(NamedTuple):
  """A batch to play: a task for each group, and a key and a seed for each episode."""

  weights: Weights
  workers: Workers
  tasks: Sequence[Any]
  keys: np.ndarray
  seeds: list[int]


class HostedRollout(Rollout):
  """A policy bound to a hosted environment. `sampler` has its jitted programs."""

  jittable = False
  env: EnvBundle

  def __init__(
    self, policy: Policy, env: EnvBundle, config: RolloutConfig, windowing: Windowing
  ):
    self.policy, self.env, self.config, self.groups = policy, env, config, config.groups
    self.longest = config.context_within(policy.model.max_positions)
    self.sampler = Sampler(policy)
    actions = policy.actions
    framing = Framing(actions.chat, actions.config.note, config.observation_tokens)
    self._rules = EpisodeConfig(
      policy, framing, config, self.longest, env.max_turns, windowing
    )
    forgets = windowing.turns or env.env.closes_contexts
    contexts = env.max_turns if forgets else min(config.contexts, env.max_turns)
    self._most = Shape(self.longest, self.longest, contexts)
    self._lanes, self._part = _lanes(config, sharding.shards(policy.mesh, "batch"))
    self._keys = jax.jit(self._key_data)
    self._reported: set[str] = set()
    self._lost, self._proven = 0, False
    self.pools = [
      Workers(
        env.recipe,
        constrained=isinstance(actions, TrieActions),
        step_timeout=config.step_timeout,
        reset_timeout=config.reset_timeout,
      )
      for _ in range(config.ahead + 1)
    ]

  def draw_tasks(self, spec: BatchSpec) -> Tasks:
    tasks, (start, stop) = self.env.tasks, spec.task_range
    count = len(tasks.test if spec.test else tasks.train)
    chosen = order.shuffled(tuple(map(int, spec.seed)), count, start, stop - start)
    seeds: Any = np.array([(i, 1 + spec.test) for i in chosen], np.uint32)
    levels: Any = np.ones(len(seeds), np.int32)
    return Tasks(seeds, levels, {})

  def __call__(self, snapshot: Snapshot, tasks: Tasks, spec: BatchSpec) -> Trajectory:
    return finished(self.start(snapshot, tasks, spec)).trajectory

  def start(
    self, snapshot: Snapshot, tasks: Tasks, spec: BatchSpec, pool: int = 0
  ) -> Resumable[HostedBatch]:
    """Copies the weights, and returns a generator that plays the batch with the copy.

    There may be tasks for only the first few groups. Batches that are in play at the
    same time need different `pool`s of worker processes.
    """
    weights = self.sampler.weights(snapshot.weights, int(snapshot.step))
    chosen = np.asarray(tasks.seed)[:, 0].tolist()
    return self._batch(weights, chosen, spec, self.pools[pool])

  def close(self) -> None:
    for workers in self.pools:
      workers.close()

  def _batch(
    self, weights: Weights, chosen: Sequence[int], spec: BatchSpec, workers: Workers
  ) -> Resumable[HostedBatch]:
    config, taskset, test = self.config, self.env.tasks, spec.test
    tasks = [(taskset.test if test else taskset.train)[i] for i in chosen]
    keys, chance = jax.device_get(self._keys(spec.key, spec.first))
    job = _Job(weights, workers, tasks, keys, (chance[:, 0] >> 1).tolist())
    parts = range(0, config.groups, self._part)
    played: dict[int, tuple[list[list[int]], list[Episode]]] = {}

    def lane(number: int) -> Resumable[None]:
      for first in parts[number :: self._lanes]:
        played[first] = yield from self._play(job, number, first)

    yield from interleaved(map(lane, range(self._lanes)))
    prefixes = [x for first in parts for x in played[first][0]]
    episodes = [x for first in parts for x in played[first][1]]
    self._proven |= weights.version > 0 and not test  # By the steps before a resume.
    faults = self._count_faults(episodes[: len(tasks) * config.group_size])
    trajectory = self._zeros(tables.shape_for(prefixes, episodes, self._most))
    tables.fill(
      trajectory, prefixes, episodes, self.env.reward, self.env.env.invalid_penalty
    )
    facts, size = trajectory.episodes, config.group_size
    facts.group[:], facts.seed[:] = np.arange(len(keys)) // size, keys
    facts.difficulty[:] = self.difficulty
    for group, (index, task) in enumerate(zip(chosen, tasks, strict=True)):
      mine = facts.group == group
      facts.task[mine], facts.task_seed[mine] = taskset.hash(task), (index, 1 + test)
    return HostedBatch(trajectory, faults)

  def blank(self, shape: Shape | None = None, more: Iterable[str] = ()) -> Trajectory:
    """A batch with nothing played, and `more` rewards; by default the largest."""
    rewards = ["task", "invalid", *self.env.reward.components, *more]
    sizes = self.groups, self.config.group_size, shape or self._most, self.env.max_turns
    return blank(self.policy, *sizes, rewards, ["tool_calls"])

  def resized(self, trajectory: Trajectory, shape: Shape | None = None) -> Trajectory:
    """A batch in a larger shape; by default the largest."""
    zeros = self._zeros(shape, *trajectory.turns.rewards)
    return tables.copy_into(zeros, jax.device_get(trajectory))

  def _zeros(self, shape: Shape | None, *rewards: str) -> Any:
    return tables.zeros(functools.partial(self.blank, shape, rewards))

  def _play(
    self, job: _Job, lane: int, first: int
  ) -> Resumable[tuple[list[list[int]], list[Episode]]]:
    """The prefixes and the episodes of a few groups, from group `first` on."""
    size, sampler = self.config.group_size, self.sampler
    places = range(first * size, (first + self._part) * size)
    ask = functools.partial(self._ask, job.workers, lane, len(places))
    real = [i for i in places if i // size < len(job.tasks)]
    resets = {i - places.start: Reset(job.tasks[i // size], job.seeds[i]) for i in real}
    answers = yield from ask(resets)
    episodes = [Episode(self._rules, answers.get(row)) for row in range(len(places))]
    prefixes = [_share(episodes[i : i + size]) for i in range(0, len(episodes), size)]
    if not (begun := [row for row, x in enumerate(episodes) if x.running]):
      return prefixes, episodes
    width = min(bucket(max(map(len, prefixes))), self.longest)
    context = sampler.open(job.weights, Prefixes(*_padded(prefixes, width)), size)

    def finish(rows: Sequence[int]) -> None:
      tokens = sampler.tokens(context)
      for row in rows:
        episodes[row].finish_row(tokens, row)

    for turn in itertools.count():
      if not (active := [row for row, x in enumerate(episodes) if x.running]):
        break
      if fresh := [row for row in active if episodes[row].fresh]:
        finish(fresh)
      orders = self._request(episodes, job.keys[places.start : places.stop], turn)
      room = max(episodes[row].needs for row in active)
      context, written = sampler.turn(job.weights, context, orders, room)
      commands = {
        row: episodes[row].add_reply(TurnResult(*(x[row] for x in written)))
        for row in active
      }
      answers = yield from ask({row: x for row, x in commands.items() if x is not None})
      for row, answer in answers.items():
        episodes[row].add_observation(answer)
    finish(begun)
    return prefixes, episodes

  def _ask(
    self, workers: Workers, lane: int, rows: int, requests: Mapping[int, Reset | str]
  ) -> Resumable[dict[int, Seen | Fault]]:
    """Sends this host's requests, pauses, and returns the answers of all hosts."""
    own = {(lane, row): x for row, x in requests.items() if hosts.owns(row, rows)}
    workers.send(own)
    yield
    answers = {}
    for (_, row), answer in sorted(hosts.merged(workers.gather(own)).items()):
      if isinstance(answer, UsageError):
        raise answer
      answers[row] = answer
    return answers

  def _request(
    self, episodes: Sequence[Episode], keys: np.ndarray, turn: int
  ) -> TurnRequest:
    actions, trie = self.policy.actions, None
    if isinstance(actions, TrieActions):
      tries = [actions.trie(x.legal if x.running else ()) for x in episodes]
      trie = jax.tree.map(lambda *x: np.stack(x), *tries)
    pending = [x.pending for x in episodes]
    ids, lengths = _padded(pending, max(map(len, pending)))
    pixels = vectors.blank(self.policy, ids.shape, np).get("pixels")
    for row, place in zip(*np.nonzero(ids < 0), strict=True):
      pixels[row, place] = episodes[row].pixels[-1 - ids[row, place]]
    return TurnRequest(
      Span(ids, lengths),
      pixels,
      active=np.array([x.running for x in episodes]),
      fresh=np.array([x.fresh for x in episodes]),
      limit=np.array([x.limit for x in episodes], np.int32),
      keys=keys,
      turn=turn,
      asked=np.array([x.asked for x in episodes]),
      trie=trie,
    )

  def _episode_keys(self, key: jax.Array, first: int) -> jax.Array:
    return batch_keys.of_batch(key, self.config, first)[1]

  def _key_data(self, key: jax.Array, first: int) -> tuple[jax.Array, jax.Array]:
    keys = self._episode_keys(key, first)
    chance = batch_keys.fold(keys, batch_keys.CHANCE)
    return jax.random.key_data(keys), jax.random.key_data(chance)

  def _count_faults(self, episodes: Sequence[Episode]) -> dict[str, int]:
    """Shows the first fault of each kind, and stops a run that has nothing else."""
    faults = [x.fault for x in episodes if x.fault]
    counts = collections.Counter(x.kind for x in faults)
    lost = counts[INFRASTRUCTURE] + counts[TOO_LONG] == len(episodes)
    self._lost, self._proven = (self._lost + 1) * lost, self._proven or not lost
    if self._lost >= _LOST_BATCHES or not self._proven:
      raise UsageError(f"No episode of a batch could be played. {faults[0].detail}")
    for kind, detail in faults:
      if kind not in self._reported:
        self._reported.add(kind)
        message = "An episode ended early. More such are counted in faults/%s.\n%s"
        logging.warning(message, kind, detail)
    return {kind: counts[kind] for kind in FAULTS}


def interleaved(generators: Iterable[Resumable[Any]]) -> Resumable[None]:
  """Lets each go on in turn, and pauses after each round, until all have ended."""
  going = list(generators)
  while going := [x for x in going if next(x, True) is None]:
    yield


def finished(generator: Resumable[T]) -> T:
  """What a generator returns, once it has run to its end."""
  while True:
    try:
      next(generator)
    except StopIteration as end:
      return end.value


def _share(group: Sequence[Episode]) -> list[int]:
  """The tokens that a group begins with. A row keeps at least one of its own."""
  playing = [x for x in group if x.running]
  prefix = common_prefix([x.first[:-1] for x in playing] or [[]])
  prefix = [*itertools.takewhile(lambda token: token >= 0, prefix)]  # Up to an image.
  for episode in playing:
    episode.share(len(prefix))
  return prefix


def _padded(rows: Sequence[Sequence[int]], size: int) -> tuple[Any, Any]:
  ids = np.zeros((len(rows), size), np.int32)
  for i, row in enumerate(rows):
    ids[i, : len(row)] = row
  return ids, np.array(list(map(len, rows)), np.int32)


def _lanes(config: RolloutConfig, shards: int) -> tuple[int, int]:
  """How many parts of a batch are played at once, and the groups in a part."""
  at_once = config.groups
  if config.workers:
    at_once = min(at_once, config.workers * jax.process_count() // config.group_size)
  if not at_once:
    raise UsageError(
      f"A group's {config.group_size} episodes are played at once. Raise "
      "--rollout.workers to that, or lower --rollout.group_size."
    )
  # Parts that the mesh can split come first, and then those near the wanted size.
  part = min(
    (n for n in range(1, at_once + 1) if config.groups % n == 0),
    key=lambda n: (n % shards > 0, abs(math.log(n * config.cohorts / at_once))),
  )
  return at_once // part, part
