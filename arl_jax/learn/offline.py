"""The offline step: take a batch of examples, and update."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax import sharding
from arl_jax.config.root import Config
from arl_jax.learn import offline_losses
from arl_jax.learn.dataset import Batch, Dataset
from arl_jax.learn.forward import Scores
from arl_jax.learn.loader import ModelLoader
from arl_jax.learn.state import TrainState
from arl_jax.learn.trainer import Metrics, Trainer


class OfflineTrainer(Trainer):
  """Learns from the examples in `dataset`."""

  def __init__(self, config: Config, dataset: Dataset, loader: ModelLoader):
    self.dataset = dataset
    super().__init__(config, loader, {}, dataset.rows_each)

  def inputs(self, step: int, seed: int) -> tuple[Batch]:
    return (self.dataset.batch(step, seed),)

  def advance(
    self, state: TrainState, *inputs: Any
  ) -> tuple[TrainState, Metrics, None]:
    """Learns from a batch of examples, in one optimizer update."""
    batch = sharding.constrain(self.policy.mesh, inputs[0], "batch")
    count = offline_losses.units(self._algorithm, batch.tokens.sampled).sum().clip(1)

    def loss(scores: Scores, targets: Any, mask: jax.Array) -> tuple[jax.Array, Any]:
      sums = offline_losses.sums(self._algorithm, scores, targets, mask)
      return sums.pop("loss") / count, sums

    with self.policy.precision():
      rows = batch.prefixes, batch.tokens, self._targets(state, batch)
      state, metrics, sums = self._optimizer_step(state, loss, *rows)
    metrics |= {name: total / count for name, total in sums.items()}
    metrics["examples"] = jnp.asarray(self.dataset.batch_size)
    metrics["trained_tokens"] = batch.tokens.sampled.sum()
    return *self._finish(state, metrics), None

  def measure(self, state: TrainState, batch: Batch) -> tuple[Metrics, jax.Array]:
    """The loss and other figures summed over a batch, and what to divide them by."""
    algorithm, mask = self._algorithm, batch.tokens.sampled
    batch = sharding.constrain(self.policy.mesh, batch, "batch")
    with self.policy.precision():
      weights = self.policy.cast(state.weights)
      scores = self._forward.scores(weights, batch.prefixes, batch.tokens)
      sums = offline_losses.sums(algorithm, scores, self._targets(state, batch), mask)
    return sums, offline_losses.units(algorithm, mask).sum()

  def describe(self) -> str:
    data = self.dataset
    return (
      f"takes {data.batch_size} of {len(data.train):,} examples of up to "
      f"{data.longest} tokens ({len(data.test):,} more are held out)"
    )

  def _fingerprints(self) -> dict[str, int]:
    return {"examples": self.dataset.fingerprint}

  def _targets(self, state: TrainState, batch: Batch) -> offline_losses.Targets:
    reference = functools.partial(self._reference, state, batch.prefixes)
    drift = jnp.zeros(len(batch.labels))
    if (wrong := batch.mismatched) is not None:
      own = self._forward.scores(self.policy.cast(state.weights), batch.prefixes, wrong)
      drift = (own.log_prob - reference(wrong)).sum(-1)
      drift = jnp.full_like(drift, drift.mean(where=wrong.sampled.any(-1)))
    return offline_losses.Targets(batch.labels, reference(batch.tokens), drift)
