"""Plays held-out tasks, in either kind of rollout."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import tqdm

from arl_jax import sharding
from arl_jax.abilities import Abilities
from arl_jax.data import order
from arl_jax.errors import UsageError
from arl_jax.learn import groups, judging
from arl_jax.learn.scoring import Scorer
from arl_jax.models.interface import Params
from arl_jax.rollout import hosted
from arl_jax.rollout.compiled import Rollout
from arl_jax.rollout.config import Tasks
from arl_jax.run.building import assembly
from arl_jax.run.configuration.config import Config
from arl_jax.run.evaluating import outcomes
from arl_jax.run.evaluating.outcomes import Outcomes
from arl_jax.trajectory import Trajectory

_EVALUATION = 0x6576616C  # Folded into the seed, so that no key is one of training's.


class Contestant(NamedTuple):
  """A policy's weights, those of its aides in the compute dtype, and its step."""

  weights: Params
  aides: dict[str, Params]
  step: int


class Trials:
  """The test episodes, whose tasks and keys follow from `eval.seed` and their place.

  Attributes:
    config: The conditions.
    parts: The models and the environment.
    count: `eval.episodes`; or all of a hosted environment's test tasks, if fewer.
    members: The names of a mixture's environments, or of the seats.
  """

  def __init__(self, config: Config, parts: assembly.Parts, stored: Config):
    """`stored` is the config of training, whose batch is known to fit in memory."""
    self.config, self.parts, self.count = config, parts, config.eval.episodes
    search = dataclasses.replace(config.search, episodes=config.eval.samples)
    self._abilities = Abilities(config.memory, search, config.opponent)
    if isinstance(parts.env, hosted.Setting):
      self.count = min(self.count, len(parts.env.tasks.test))
      self._batch = self._hosted_groups()
    else:
      self._batch = self._compiled_groups(stored)
    batch = dataclasses.replace(
      config.rollout, groups=self._batch, group_size=config.eval.samples
    )
    self._play = assembly.rollout(
      parts, dataclasses.replace(config, rollout=batch), self._abilities
    )
    self.members = self._play.members
    self._scorers = {
      role: Scorer(parts.aides[role].policy, assembly.microbatch_tokens(config))
      for role in parts.aides.keys() & judging.ROLES
    }
    self._key = jax.random.fold_in(jax.random.key(config.eval.seed), _EVALUATION)
    everywhere = sharding.named(parts.origin.policy.mesh)
    self._judge = jax.jit(self._judged, out_shardings=everywhere)
    self._compiled = jax.jit(self._compiled_batch, out_shardings=everywhere)

  def outcomes(self, contestants: Sequence[Contestant]) -> Outcomes:
    """Of each contestant, as a seed."""
    each, total = [], math.ceil(self.count / self._batch)
    for contestant in contestants:
      batches = tqdm.tqdm(
        self.batches(contestant), total=total, unit="batch", leave=False, disable=None
      )
      parts = [outcomes.of_batch(*x, self.config.eval.choose) for x in batches]
      each.append(outcomes.joined(parts, 1).part(np.s_[:, : self.count]))
    return outcomes.joined(each, 0)

  def batches(self, contestant: Contestant) -> Iterator[tuple[Trajectory, range]]:
    """Batches on the host, with their tasks' places. The last may go past `count`."""
    play, size = self._play, self._batch
    places = [range(i, i + size) for i in range(0, self.count, size)]
    if isinstance(play, Rollout):
      store = play.empty_store()
      for tasks in places:
        played = jax.device_get(self._compiled(contestant, tasks.start, store))
        store = None if store is None else groups.best_store(played)
        self._check_held_out(play, played)
        yield played, tasks
      return
    seed = (self.config.eval.seed,)
    chosen = order.shuffled(seed, len(play.env.tasks.test), 0, self.count)
    version = play.sampler.weights(contestant.weights, contestant.step)
    with contextlib.closing(play.workers()) as workers:
      for tasks in places:
        own = chosen[tasks.start : tasks.stop]
        batch = hosted.finished(
          play.start(version, self._key, own, workers, test=True, place=tasks.start)
        )
        yield jax.device_get(self._judge(contestant.aides, batch.trajectory)), tasks

  def _check_held_out(self, play: Rollout, played: Trajectory) -> None:
    if play.env.test_share and not np.all(play.env.is_test_task(played.episodes.task)):
      raise UsageError(
        f"{self.config.env.name} has too few tasks for any to be held out. Use options "
        "that give it more, or a larger test_share."
      )

  def _compiled_batch(
    self, contestant: Contestant, first: jax.Array, store: jax.Array | None
  ) -> Trajectory:
    assert isinstance(self._play, Rollout)
    params = self._play.env.default_params.replace(test=True)

    def choose(fresh: Tasks) -> Tasks:
      return fresh._replace(store=store)

    weights, aides, step = contestant
    opponent = aides.get("opponent")
    played = self._play(weights, self._key, params, step, choose, opponent, first)
    return self._judged(aides, played)

  def _judged(self, aides: Params, played: Trajectory) -> Trajectory:
    return judging.rewarded(played, self._scorers, aides, self.config.algo.env_coef)

  def _hosted_groups(self) -> int:
    """No more episodes at once than in training."""
    batch, samples = self.config.rollout, self.config.eval.samples
    tasks = min(self.count, batch.groups * batch.group_size // samples)
    at_once = batch.workers * jax.process_count() // samples
    tasks = max(min(tasks, at_once or tasks), 1)
    shards = sharding.shards(self.parts.origin.policy.mesh, "batch")
    return tasks - tasks % shards or tasks

  def _compiled_groups(self, stored: Config) -> int:
    """So many that no device holds more tokens than it did in training."""
    config = self.config
    play = assembly.rollout(self.parts, config, self._abilities)
    assert isinstance(play, Rollout)
    mesh, batch, layout = play.policy.mesh, config.rollout, play.layout

    def held(rows: int) -> int:
      return layout.binding.prefix_size + rows * layout.row_size

    rows = batch.group_size * (1 + stored.algo.forks)
    rows += stored.search.episodes * stored.search.simulations
    room = batch.groups * held(rows) * min(1, mesh.size / stored.mesh.devices)
    each = held(config.eval.samples * (1 + config.search.simulations))
    shards = sharding.shards(mesh, "batch")
    return shards * math.ceil(min(room / each, self.count) / shards)
