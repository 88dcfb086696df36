"""Plays a trained run's held-out tasks, in either kind of rollout."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np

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
from arl_jax.run import assembly
from arl_jax.run.trained import Trained
from arl_jax.trajectory import Trajectory

_EVALUATION = 0x6576616C  # Folded into the seed, so that no key is one of training's.


class Trials:
  """The test episodes of a run. The same `eval.seed` gives the same tasks, in order.

  Attributes:
    parts: The run's models and environment.
    count: `eval.episodes`; or all of a hosted environment's test tasks, if fewer.
    batch: The tasks that are played at once, `eval.samples` times each.
    members: The names of a mixture's environments, or of the seats.
    weights: The policy's, for each of the run's seeds.
  """

  def __init__(self, run: Trained):
    self._run, self._stored = run, run.folder.config({})
    anew = {x for x, y in run.config.aides.items() if self._stored.aides.get(x) != y}
    self.parts = assembly.parts(run.config, run.saved, anew=anew)
    config, policy, env = run.config, self.parts.origin.policy, self.parts.env
    self.count, samples = config.eval.episodes, config.eval.samples
    search = dataclasses.replace(config.search, episodes=samples)
    self._abilities = Abilities(config.memory, search, config.opponent)
    self._play: Rollout | hosted.HostedRollout
    if isinstance(env, hosted.Setting):
      self.count = min(self.count, len(env.tasks.test))
      tasks = min(
        self.count, config.rollout.groups * config.rollout.group_size // samples
      )
      at_once = config.rollout.workers * jax.process_count() // samples
      tasks = max(min(tasks, at_once or tasks), 1)
      shards = sharding.shards(policy.mesh, "batch")
      tasks = tasks - tasks % shards or tasks
    else:
      tasks = self._compiled_groups()
    batch = dataclasses.replace(config.rollout, groups=tasks, group_size=samples)
    self._play = assembly.rollout(
      self.parts, dataclasses.replace(config, rollout=batch), self._abilities
    )
    self.batch, self.weights = tasks, run.weights(policy.model, policy.mesh)
    self.members, self._scorers, self._aides = self._play.members, {}, {}
    for role in sorted(self.parts.aides.keys() - {"teacher"}):
      origin = self.parts.aides[role]
      if role in judging.ROLES:
        self._scorers[role] = Scorer(origin.policy, assembly.microbatch_tokens(config))
      self._aides[role] = origin.policy.cast(
        origin.load(jax.random.key(0))
        if role in anew
        else run.weights(origin.policy.model, policy.mesh, role)[0]
      )
    everywhere = sharding.named(policy.mesh)
    self._judge = jax.jit(self._judged, out_shardings=everywhere)
    self._compiled = jax.jit(self._compiled_batch, out_shardings=everywhere)

  def batches(self, weights: Params) -> Iterator[Trajectory]:
    """Batches on the host. Their first `count` tasks are the trials."""
    settings, play = self._run.config.eval, self._play
    key = jax.random.fold_in(jax.random.key(settings.seed), _EVALUATION)
    keys = (
      jax.random.fold_in(key, i) for i in range(math.ceil(self.count / self.batch))
    )
    if isinstance(play, Rollout):
      store = play.empty_store()
      for key in keys:
        played = jax.device_get(self._compiled(weights, self._aides, key, store))
        store = None if store is None else groups.best_store(played)
        if play.env.test_share and not np.all(
          play.env.is_test_task(played.episodes.task)
        ):
          raise UsageError(
            f"{self._run.config.env.name} has too few tasks for any to be held out. "
            "Use options that give it more, or a larger test_share."
          )
        yield played
      return
    tasks = order.shuffled((settings.seed,), len(play.env.tasks.test), 0, self.count)
    version = play.sampler.weights(weights, self._run.step)
    with contextlib.closing(play.workers()) as workers:
      for i, key in enumerate(keys):
        chosen = tasks[i * self.batch : (i + 1) * self.batch]
        batch = hosted.finished(play.start(version, key, chosen, workers, test=True))
        yield jax.device_get(self._judge(self._aides, batch.trajectory))

  def _compiled_batch(
    self, weights: Params, aides: Params, key: jax.Array, store: jax.Array | None
  ) -> Trajectory:
    assert isinstance(self._play, Rollout)
    params = self._play.env.default_params.replace(test=True)

    def choose(fresh: Tasks) -> Tasks:
      return fresh._replace(store=store)

    step, opponent = self._run.step, aides.get("opponent")
    return self._judged(aides, self._play(weights, key, params, step, choose, opponent))

  def _judged(self, aides: Params, played: Trajectory) -> Trajectory:
    return judging.rewarded(
      played, self._scorers, aides, self._run.config.algo.env_coef
    )

  def _compiled_groups(self) -> int:
    """So many that no device holds more tokens than it did in training."""
    config, stored = self._run.config, self._stored
    play = assembly.rollout(self.parts, config, self._abilities)
    assert isinstance(play, Rollout)
    mesh, batch, layout = play.policy.mesh, config.rollout, play.layout

    def held(rows: int) -> int:
      return layout.binding.prefix_size + rows * layout.row_size

    rows = batch.group_size * (1 + stored.algo.forks)
    rows += stored.search.episodes * stored.search.simulations
    devices = abs(math.prod(dataclasses.astuple(stored.mesh)))
    room = batch.groups * held(rows) * min(1, mesh.size / devices)
    each = held(config.eval.samples * (1 + config.search.simulations))
    shards = sharding.shards(mesh, "batch")
    return shards * math.ceil(min(room / each, self.count) / shards)
