"""Scores the held-out examples of an offline stage (SFT, DPO and the like)."""

import statistics
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from arl_jax import sharding
from arl_jax.errors import UsageError
from arl_jax.learn.offline import OfflineTrainer
from arl_jax.learn.state import TrainState


class HeldOut:
  """The mean loss and the stage's other metrics, over the held-out examples."""

  def __init__(self, trainer: OfflineTrainer):
    if not trainer.dataset.test:
      raise UsageError(
        "No example was held out. Name a file of some in --data.test_path."
      )
    self._dataset, replicated = trainer.dataset, sharding.named(trainer.policy.mesh)
    self._measure = jax.jit(trainer.measure, out_shardings=replicated)

  def figures(self, states: Sequence[TrainState]) -> dict[str, Any]:
    """The means over the seeds. With several, `by_seed` has each seed's metrics."""
    each = [self._of_seed(state) for state in states]
    means = {name: statistics.fmean(x[name] for x in each) for name in each[0]}
    return means | ({"by_seed": each} if len(each) > 1 else {})

  def _of_seed(self, state: TrainState) -> dict[str, float]:
    batches = self._dataset.test_batches()
    parts = [jax.device_get(self._measure(state, x)) for x in batches]
    sums, count = jax.tree.map(lambda *x: np.sum(x, dtype=float), *parts)
    return {name: float(total / count) for name, total in sums.items()}
