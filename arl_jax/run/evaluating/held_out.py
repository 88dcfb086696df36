"""Scores the examples that an offline stage has held out."""

import jax
import numpy as np

from arl_jax import sharding
from arl_jax.errors import UsageError
from arl_jax.learn.fitting import Fitter
from arl_jax.learn.state import State


class HeldOut:
  """The loss, and the stage's other figures, as means over those examples."""

  def __init__(self, fitter: Fitter):
    if not fitter.dataset.test:
      raise UsageError(
        "No example was held out. Name a file of some in --data.test_path."
      )
    self._dataset, everywhere = fitter.dataset, sharding.named(fitter.policy.mesh)
    self._measure = jax.jit(fitter.measure, out_shardings=everywhere)

  def figures(self, state: State) -> dict[str, float]:
    """Of one seed."""
    batches = self._dataset.test_batches()
    parts = [jax.device_get(self._measure(state, x)) for x in batches]
    sums, count = jax.tree.map(lambda *x: np.sum(x, dtype=float), *parts)
    return {name: float(total / count) for name, total in sums.items()}
