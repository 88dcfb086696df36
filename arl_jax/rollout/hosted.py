"""Plays a batch of episodes of a Python environment, on the engine.

Each host plays its own groups, and they meet when the batch is complete. A batch in
play is a Python generator, so that several can take turns in a fixed order.
"""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging

from arl_jax.config.env import RewardConfig
from arl_jax.config.rollout import RolloutConfig
from arl_jax.data import order
from arl_jax.engine import sizes
from arl_jax.engine.placement import Placement
from arl_jax.engine.programs import Engine, Weights
from arl_jax.engine.session import Session
from arl_jax.errors import UsageError
from arl_jax.hosted.base import HostedEnv
from arl_jax.hosted.taskset import TaskSet
from arl_jax.hosted.worker import INFRASTRUCTURE
from arl_jax.hosted.workers import Recipe, Workers
from arl_jax.rollout import hosts, tables
from arl_jax.rollout.base import BatchSpec, Rollout, Snapshot, Tasks, Windowing
from arl_jax.rollout.blank import Shape, blank
from arl_jax.rollout.episode import FAULTS, TOO_LONG, EpisodeConfig, Record
from arl_jax.rollout.playing import Job, Played, Playing, Resumable, Steering
from arl_jax.sampling import keys as batch_keys
from arl_jax.sampling import vectors
from arl_jax.sampling.policy import Policy
from arl_jax.sampling.trie import TrieActions
from arl_jax.text.framing import Framing
from arl_jax.trajectory import Trajectory

_FRAMING = 64  # Room for the chat template's tokens around an observation.
_PROMPT = 1024  # What the default pool allows for a prompt, for each of its episodes.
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
  """The episodes as NumPy arrays, the faults by kind, and the engines' usage."""

  trajectory: Trajectory
  faults: dict[str, int]
  usage: collections.Counter[str]


class Flight:
  """A batch in play on this host, with the `version` of the policy that plays it."""

  def __init__(self, playing: Resumable[Played], version: int, *about: Any):
    """`about` is the tasks' indices, the episodes' keys, and whether it is a test."""
    self._playing, self.version, self.about = playing, version, about
    self.played: Played | None = None

  def go_on(self) -> Played | None:
    """Plays until it would wait for environments. Returns the episodes at the end."""
    try:
      if self.played is None:
        next(self._playing)
    except StopIteration as end:
      self.played = end.value
    return self.played


class HostedRollout(Rollout):
  """A policy bound to a hosted environment. `engine` has its jitted programs."""

  jittable = False
  env: EnvBundle

  def __init__(
    self,
    policy: Policy,
    env: EnvBundle,
    config: RolloutConfig,
    windowing: Windowing,
    memory: int | None = None,
    steering: Steering | None = None,
  ):
    """`memory` is the bytes that an accelerator has for the KV cache of one batch."""
    self.policy, self.env, self.config, self.groups = policy, env, config, config.groups
    self.longest = config.context_within(policy.model.max_positions)
    self._steering = steering or Steering()
    self.engine, self._slots = self._engine(memory)
    actions = policy.actions
    framing = Framing(actions.chat, actions.config.note, config.observation_tokens)
    self._rules = EpisodeConfig(
      policy, framing, config, self.longest, env.max_turns, windowing
    )
    forgets = windowing.turns or env.env.closes_contexts
    contexts = env.max_turns if forgets else min(config.contexts, env.max_turns)
    self._most = Shape(self.longest, self.longest, contexts)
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
    return self.finish(self.start(snapshot, tasks, spec)).trajectory

  def start(
    self, snapshot: Snapshot, tasks: Tasks, spec: BatchSpec, pool: int = 0
  ) -> Flight:
    """Copies the weights, for a batch that is played with the copy.

    There may be tasks for only the first few groups. Batches that are in play at the
    same time need different `pool`s of worker processes.
    """
    weights = self.engine.weights(snapshot.weights, int(snapshot.step))
    return self._start(weights, np.asarray(tasks.seed)[:, 0].tolist(), spec, pool)

  def finish(self, flight: Flight) -> HostedBatch:
    """Plays a batch to its end, and joins the parts of all hosts."""
    while (own := flight.go_on()) is None:
      pass
    (chosen, keys, test), size = flight.about, self.config.group_size
    parts = [own]
    if self.engine.placement.alone:
      parts = [*hosts.merged({jax.process_index(): own}).values()]
    prefixes: list[list[int]] = [[]] * self.groups
    episodes = [Record()] * len(keys)
    for part in parts:
      if part.error:
        raise part.error
      for group, prefix in part.prefixes.items():
        prefixes[group] = prefix
      for place, episode in part.episodes.items():
        episodes[place] = episode
    self._proven |= flight.version > 0 and not test  # By the steps before a resume.
    faults = self._count_faults(episodes[: len(chosen) * size])
    trajectory = self._zeros(tables.shape_for(prefixes, episodes, self._most))
    tables.fill(
      trajectory, prefixes, episodes, self.env.reward, self.env.env.invalid_penalty
    )
    facts, taskset = trajectory.episodes, self.env.tasks
    facts.group[:], facts.seed[:] = np.arange(len(keys)) // size, keys
    facts.difficulty[:] = self.difficulty
    for group, index in enumerate(chosen):
      mine, task = (
        facts.group == group,
        (taskset.test if test else taskset.train)[index],
      )
      facts.task[mine], facts.task_seed[mine] = taskset.hash(task), (index, 1 + test)
    usage = sum((x.usage for x in parts), collections.Counter[str]())
    return HostedBatch(trajectory, faults, usage)

  def close(self) -> None:
    for workers in self.pools:
      workers.close()

  def blank(self, shape: Shape | None = None, more: Iterable[str] = ()) -> Trajectory:
    """A batch with nothing played, and `more` rewards; by default the largest."""
    rewards = ["task", "invalid", *self.env.reward.components, *more]
    counts = (
      self.groups,
      self.config.group_size,
      shape or self._most,
      self.env.max_turns,
    )
    return blank(self.policy, *counts, rewards, ["tool_calls"])

  def resized(self, trajectory: Trajectory, shape: Shape | None = None) -> Trajectory:
    """A batch in a larger shape; by default the largest."""
    zeros = self._zeros(shape, *trajectory.turns.rewards)
    return tables.copy_into(zeros, jax.device_get(trajectory))

  def _zeros(self, shape: Shape | None, *rewards: str) -> Any:
    return tables.zeros(functools.partial(self.blank, shape, rewards))

  def _engine(self, memory: int | None) -> tuple[Engine, int]:
    """The engine, and the most episodes that are live on it at once."""
    policy, config, count = self.policy, self.config, jax.process_count()
    size, limit = config.group_size, config.workers or config.groups * config.group_size
    if limit * count < size:
      raise UsageError(
        f"A group's {size} episodes are played at once. Raise --rollout.workers to "
        "that, or lower --rollout.group_size."
      )
    placement = Placement(policy, together=limit < size)
    slots = min(limit * count, config.groups * size)
    if placement.alone:
      slots = min(limit, math.ceil(config.groups / count) * size)
    each = size * math.ceil(slots / size / placement.shards)
    if 0 < config.cache_tokens < config.context:
      raise UsageError(
        f"A context of {config.context:,} tokens does not fit into a KV cache of "
        f"{config.cache_tokens:,}. Raise --rollout.cache_tokens, or lower the context."
      )
    # A last observation may pass the limit, and is still read for a critic.
    observation = config.observation_tokens + vectors.image_length(policy) + _FRAMING
    longest = self.longest + observation
    if config.cache_tokens >= self.longest:
      longest = min(longest, config.cache_tokens)
    usual = _PROMPT + self.env.max_turns * (observation + policy.actions.longest)
    model = sizes.of(policy)
    chosen = sizes.choose(model, each, longest, usual, config.cache_tokens, memory)
    return Engine(policy, placement, model, chosen, self._steering.choose), slots

  def _start(
    self, weights: Weights, chosen: Sequence[int], spec: BatchSpec, pool: int
  ) -> Flight:
    alone, taskset = self.engine.placement.alone, self.env.tasks
    tasks = {
      group: (taskset.test if spec.test else taskset.train)[index]
      for group, index in enumerate(chosen)
      if not alone or hosts.owns(group, len(chosen))
    }
    keys, sampling, chance = jax.device_get(self._keys(spec.key, spec.first))
    job = Job(tasks, sampling, (chance[:, 0] >> 1).tolist(), self._slots, alone)
    session = Session(self.engine, weights)
    playing = Playing(job, self._rules, session, self.pools[pool], self._steering)
    return Flight(playing.run(), weights.version, chosen, keys, spec.test)

  def _episode_keys(self, key: jax.Array, first: int) -> jax.Array:
    return batch_keys.of_batch(key, self.config, first)[1]

  def _key_data(self, key: jax.Array, first: int) -> list[jax.Array]:
    keys = self._episode_keys(key, first)
    uses = (batch_keys.fold(keys, x) for x in (batch_keys.SAMPLING, batch_keys.CHANCE))
    return [jax.random.key_data(x) for x in (keys, *uses)]

  def _count_faults(self, episodes: Sequence[Record]) -> dict[str, int]:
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
