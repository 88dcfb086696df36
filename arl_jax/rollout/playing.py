"""Plays one host's episodes of a batch, between the engine and the worker processes.

A reply goes to its environment as soon as it ends. When the answers are read depends on
counts alone, never on the clock, so that every run puts the same tokens into each tick.
"""

import collections
import heapq
import itertools
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from arl_jax._utils.strings import common_prefix
from arl_jax.engine.sequence import Sequence
from arl_jax.engine.session import Session
from arl_jax.engine.tick import Choose
from arl_jax.errors import UsageError
from arl_jax.hosted.worker import Fault, Reset
from arl_jax.hosted.workers import Answer, Workers
from arl_jax.rollout import hosts
from arl_jax.rollout.episode import Episode, EpisodeConfig, Record

T = TypeVar("T")
Resumable = Generator[None, None, T]


class Steering:
  """A seam for deciding replies and answers from outside. By default it decides none.

  Attributes:
    choose: Replaces plain sampling, and is passed what `given` returns.
  """

  choose: Choose | None = None

  def given(self, place: int, turn: int) -> Any:
    """Ids for the reply in a turn of the batch's episode at `place`."""
    return ()

  def answer(self, place: int, episode: Episode | None) -> Fault | None:
    """What answers in place of the environment. A reset has no `episode` yet."""
    return None


class Job(NamedTuple):
  """What a host is to play.

  Attributes:
    tasks: By the group's number in the batch.
    keys, seeds: For each episode of the batch, its sampling key and its chance seed.
    slots: How many episodes may be live at once.
    alone: Whether this host runs all their environments. If not, all hosts play the
      same job, and each runs some of them.
  """

  tasks: Mapping[int, Any]
  keys: np.ndarray
  seeds: list[int]
  slots: int
  alone: bool


class Played(NamedTuple):
  """Prefixes by group, episodes by place, the engine's usage, and any user's error."""

  prefixes: dict[int, list[int]]
  episodes: dict[int, Record]
  usage: collections.Counter[str]
  error: UsageError | None = None


class Playing:
  """The episodes of a job. One that is live has a worker's slot."""

  def __init__(
    self,
    job: Job,
    rules: EpisodeConfig,
    session: Session,
    workers: Workers,
    steering: Steering,
  ):
    self._job, self._rules, self._session = job, rules, session
    self._workers, self._steering = workers, steering
    self._size, self._queue = rules.config.group_size, collections.deque(job.tasks)
    self._free = list(range(job.slots))
    self._slots: dict[int, int] = {}
    self._episodes: dict[int, Episode] = {}
    self._sequences: dict[int, Sequence] = {}
    self._replying: dict[Sequence, int] = {}
    self._waiting: dict[int, Fault | None] = {}  # With the answer, if that is known.
    self._shards: dict[int, int] = {}
    self._played = Played({}, {}, session.usage)

  def run(self) -> Resumable[Played]:
    """Plays to the end. It pauses whenever it is about to wait for environments."""
    try:
      while self._queue or self._slots:
        replies, older = self._session.step(), [*self._waiting]
        for sequence, reply in (replies or {}).items():
          self._replied(self._replying.pop(sequence), reply)
        while self._queue and len(self._free) >= self._size:
          self._reset(self._queue.popleft())
        if due := self._due(older, replies is None or not self._replying):
          yield
          self._answered(self._gather(due))
    except UsageError as error:  # Other hosts must hear of it, or they would hang.
      return self._played._replace(error=error)
    return self._played

  def _due(self, older: list[int], idle: bool) -> list[int]:
    """The episodes whose answers are to be read now.

    An answer that is sure to end its episode can wait, unless its worker is needed. The
    others are read once a cohort of them is waiting, but for those only just asked for.
    """

    def urgent(places: Iterable[int]) -> list[int]:
      begun, going = self._episodes, self._sequences
      return [x for x in places if self._queue or x in going or x not in begun]

    waiting = urgent(self._waiting)
    if idle:
      return waiting or [*self._waiting]
    cohort = (len(waiting) + len(self._replying)) / self._rules.config.cohorts
    return urgent(older) if len(waiting) >= cohort else []

  def _reset(self, group: int) -> None:
    for place in range(group * self._size, (group + 1) * self._size):
      self._slots[place] = heapq.heappop(self._free)
      self._send(place, Reset(self._job.tasks[group], self._job.seeds[place]))

  def _send(self, place: int, request: Reset | str) -> None:
    self._waiting[place] = self._steering.answer(place, self._episodes.get(place))
    if self._is_ours(place):
      self._workers.send({self._slots[place]: request})

  def _is_ours(self, place: int) -> bool:
    """Whether one of this host's workers has the answer."""
    runs = self._job.alone or hosts.owns(self._slots[place], self._job.slots)
    return runs and not self._waiting[place]

  def _gather(self, places: list[int]) -> dict[int, Any]:
    ours = {self._slots[x]: x for x in places if self._is_ours(x)}
    heard: dict[int, Answer] = {
      ours[x]: y for x, y in self._workers.gather(ours).items()
    }
    heard = heard if self._job.alone else hosts.merged(heard)
    answers = {x: self._waiting.pop(x) or heard[x] for x in sorted(places)}
    for answer in answers.values():
      if isinstance(answer, UsageError):
        raise answer
    return answers

  def _answered(self, answers: dict[int, Any]) -> None:
    for place, answer in answers.items():
      if place in self._episodes:
        self._episodes[place].add_observation(answer)
      else:
        self._episodes[place] = Episode(self._rules, answer)
    for place in answers:
      if (group := place // self._size) not in self._shards:
        members = [self._episodes[place + i] for i in range(self._size)]
        self._played.prefixes[group] = _share(members)
        self._shards[group] = self._session.emptiest()
      if self._episodes[place].running:
        self._ask(place)
      else:
        self._end(place)

  def _ask(self, place: int) -> None:
    episode, session = self._episodes[place], self._session
    if episode.fresh:
      self._close(place)
      shard = self._shards[place // self._size]
      self._sequences[place] = session.open(self._rules.size, shard)
    given = self._steering.given(place, len(episode.turns))
    self._replying[self._sequences[place]] = place
    session.ask(self._sequences[place], episode.request(self._job.keys[place], given))

  def _replied(self, place: int, reply: Any) -> None:
    episode = self._episodes[place]
    if (command := episode.add_reply(reply)) is None:
      self._end(place)
      return
    if len(episode.turns) + 1 == self._rules.max_turns:
      self._close(place)
    self._send(place, command)

  def _close(self, place: int) -> None:
    """Ends an episode's present context, if it has one."""
    if sequence := self._sequences.pop(place, None):
      self._session.close(sequence)
      shared = len(self._played.prefixes[place // self._size])
      self._episodes[place].rows.append(sequence.tokens(shared))

  def _end(self, place: int) -> None:
    self._close(place)
    heapq.heappush(self._free, self._slots.pop(place))
    self._played.episodes[place] = self._episodes[place].record()


def _share(group: list[Episode]) -> list[int]:
  """The tokens that a group begins with. A row keeps at least one of its own."""
  prefix = common_prefix([x.first[:-1] for x in group if x.running] or [[]])
  return [*itertools.takewhile(lambda token: token >= 0, prefix)]  # Up to an image.
