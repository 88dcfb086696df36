"""Plays a trained run's held-out tasks, one episode each, in either kind of rollout."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np

from arl_jax import sharding
from arl_jax.data import order
from arl_jax.errors import UsageError
from arl_jax.learn import judging
from arl_jax.learn.scoring import Scorer
from arl_jax.models.interface import Params
from arl_jax.rollout import hosted
from arl_jax.rollout.compiled import Rollout
from arl_jax.run import assembly
from arl_jax.run.trained import Trained
from arl_jax.trajectory import Trajectory

_EVALUATION = 0x6576616C  # Folded into the seed, so that no key is one of training's.


class Trials:
  """The test episodes of a run. The same `eval.seed` gives the same tasks, in order.

  Attributes:
    parts: The run's models and environment.
    count: `eval.episodes`; or all of a hosted environment's test tasks, if fewer.
    batch: The episodes that are played at once.
    weights: The policy's, for each of the run's seeds.
  """

  def __init__(self, run: Trained):
    self._run, self.parts = run, assembly.parts(run.config, run.saved)
    config, policy, env = run.config, self.parts.origin.policy, self.parts.env
    self.count = config.eval.episodes
    self._play: Rollout | hosted.HostedRollout
    if isinstance(env, hosted.Setting):
      self.count = min(self.count, len(env.tasks.test))
      groups = min(self.count, config.rollout.groups * config.rollout.group_size)
      groups = min(groups, config.rollout.workers * jax.process_count() or groups)
      shards = sharding.shards(policy.mesh, "batch")
      groups = groups - groups % shards or groups
    else:
      groups = self._compiled_groups()
    batch = dataclasses.replace(config.rollout, groups=groups, group_size=1)
    self._play = assembly.rollout(
      self.parts, dataclasses.replace(config, rollout=batch)
    )
    self.batch, self.weights = groups, run.weights(policy.model, policy.mesh)
    self._scorers, self._aides = {}, {}
    for role in sorted(self.parts.aides.keys() - {"teacher"}):
      judge = self.parts.aides[role].policy
      self._scorers[role] = Scorer(judge, assembly.microbatch_tokens(config))
      self._aides[role] = judge.cast(run.weights(judge.model, policy.mesh, role)[0])
    everywhere = sharding.named(policy.mesh)
    self._judge = jax.jit(self._judged, out_shardings=everywhere)
    self._compiled = jax.jit(self._compiled_batch, out_shardings=everywhere)

  def batches(self, weights: Params) -> Iterator[Trajectory]:
    """Batches on the host. The first `count` of their episodes are the trials."""
    settings, play = self._run.config.eval, self._play
    key = jax.random.fold_in(jax.random.key(settings.seed), _EVALUATION)
    keys = (
      jax.random.fold_in(key, i) for i in range(math.ceil(self.count / self.batch))
    )
    if isinstance(play, Rollout):
      for key in keys:
        played = jax.device_get(self._compiled(weights, self._aides, key))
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
    self, weights: Params, aides: Params, key: jax.Array
  ) -> Trajectory:
    assert isinstance(self._play, Rollout)
    params = self._play.env.default_params.replace(test=True)
    return self._judged(aides, self._play(weights, key, params, self._run.step))

  def _judged(self, aides: Params, played: Trajectory) -> Trajectory:
    return judging.rewarded(
      played, self._scorers, aides, self._run.config.algo.env_coef
    )

  def _compiled_groups(self) -> int:
    """So many that no device holds more tokens than it did in training."""
    config, play = self._run.config, assembly.rollout(self.parts, self._run.config)
    assert isinstance(play, Rollout)
    mesh, batch = play.policy.mesh, config.rollout
    devices = abs(math.prod(dataclasses.astuple(self._run.folder.config({}).mesh)))
    tokens = play.binding.prefix_size + batch.group_size * play.row_size
    room = batch.groups * tokens * min(1, mesh.size / devices)
    shards = sharding.shards(mesh, "batch")
    return shards * math.ceil(min(room / play.longest, self.count) / shards)
