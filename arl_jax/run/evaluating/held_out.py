"""Scores the examples that an offline stage has held out."""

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
  """The loss, and the stage's other figures, as means over those examples."""

  def __init__(self, trainer: OfflineTrainer):
    if not trainer.dataset.test:
      raise UsageError(
        "No example was held out. Name a file of some in --data.test_path."
      )
    self._dataset, everywhere = trainer.dataset, sharding.named(trainer.policy.mesh)
    self._measure = jax.jit(trainer.measure, out_shardings=everywhere)

  def figures(self, states: Sequence[TrainState]) -> dict[str, Any]:
    """The means over the seeds' states; with several, also each one's, in `by_seed`."""
    each = [self._of_seed(state) for state in states]
    means = {name: statistics.fmean(x[name] for x in each) for name in each[0]}
    return means | ({"by_seed": each} if len(each) > 1 else {})

  def _of_seed(self, state: TrainState) -> dict[str, float]:
    batches = self._dataset.test_batches()
    parts = [jax.device_get(self._measure(state, x)) for x in batches]
    sums, count = jax.tree.map(lambda *x: np.sum(x, dtype=float), *parts)
    return {name: float(total / count) for name, total in sums.items()}
