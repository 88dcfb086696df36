"""Keeps the experts that each token went through, for the learner to replay."""

from typing import Any

import numpy as np

from arl_jax.engine.scheduler import Plan
from arl_jax.engine.sequence import Sequence
from arl_jax.engine.sizes import Sizes


class RouteTable:
  """One shard's routes on the host, by page, so that shared pages have them too."""

  def __init__(self, sizes: Sizes, routes: Any):
    """`routes` has the shape and dtype of one token's."""
    self._table = np.zeros((sizes.pages, sizes.page, *routes.shape), routes.dtype)

  def record(self, plan: Plan, read: Any, first: Any, later: Any) -> None:
    """Takes a shard's part of `Written`, before the sequences' `read` has moved on.

    A token that is read again keeps the routes that its successor was sampled with.
    """
    slot = 0
    for row, (sequence, count) in enumerate(plan.items()):
      more = later[row, 1 : 1 + read[row] - sequence.read - count]
      routes = np.concatenate([first[slot : slot + count], more])
      self._table[self._places(sequence, sequence.read, read[row])] = routes
      slot += count
    for sequence, stop in zip(plan, read, strict=False):
      if stop > sequence.routed:
        sequence.routes.append(
          self._table[self._places(sequence, sequence.routed, stop)]
        )
        sequence.routed = int(stop)

  def _places(self, sequence: Sequence, start: int, stop: int) -> Any:
    page, offset = divmod(np.arange(start, stop), self._table.shape[1])
    return np.array(sequence.pages)[page], offset
