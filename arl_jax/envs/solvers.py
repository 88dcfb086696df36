"""Exact solvers of the grid worlds. Each reads only the picture that an agent sees."""

import heapq
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from arl_jax.envs.grid import DIRECTIONS, STEPS
from arl_jax.errors import UsageError

_Node = TypeVar("_Node", bound=Hashable)
_Room = tuple[complex, frozenset[complex]]  # The player, and the boxes.
_MOST_NODES = 2_000_000
_STEPS = [complex(*step) for step in STEPS]


def across_ice(cells: np.ndarray) -> list[str]:
  """A shortest path from P to G that enters no H."""
  ice, (start,), goals = _places(cells, "_GP"), _places(cells, "P"), _places(cells, "G")
  return _shortest(
    start,
    lambda at, step: at + step if at + step in ice else at,
    lambda at: at not in goals,
  )


def across_slippery_ice(cells: np.ndarray, moves: int) -> str:
  """The move most likely to reach G within `moves` moves, by backward induction."""
  ahead = np.indices(cells.shape)[:, None] + STEPS.T[..., None, None]
  rows, columns = np.clip(ahead, 0, len(cells) - 1)  # Each [direction, row, column].
  chance = (cells == "G").astype(float)
  for _ in range(moves):
    landed = chance[rows, columns]
    by_move = np.mean([np.roll(landed, slip, 0) for slip in (-1, 0, 1)], 0)
    chance = np.where(np.isin(cells, ["G", "H"]), cells == "G", by_move.max(0))
  return DIRECTIONS[by_move[:, cells == "P"].argmax()]


def pushes(cells: np.ndarray) -> list[str]:
  """A shortest solution of a Sokoban room."""
  floor, targets = _places(cells, "_OX*PS"), _places(cells, "O*S")
  (player,) = _places(cells, "PS")
  # The fewest pushes from each cell to a target, found by pulling a lone box away.
  away, front = dict.fromkeys(targets, 0), list(targets)
  for at in front:
    for step in _STEPS:
      if at + step not in away and {at + step, at + 2 * step} <= floor:
        away[at + step] = away[at] + 1
        front.append(at + step)

  def move(room: _Room, step: complex) -> _Room:
    near, boxes = room[0] + step, room[1]
    if near not in boxes:
      return (near, boxes) if near in floor else room
    free = near + step in away and near + step not in boxes
    return (near, boxes ^ {near, near + step}) if free else room

  def at_least(room: _Room) -> int:
    return sum(away.get(box, 1) for box in room[1])

  return _shortest((player, _places(cells, "X*")), move, at_least)


def _places(cells: np.ndarray, symbols: str) -> frozenset[complex]:
  """The cells with one of these symbols, each as row + column * 1j."""
  return frozenset(complex(*at) for at in np.argwhere(np.isin(cells, list(symbols))))


def _shortest(
  start: _Node,
  move: Callable[[_Node, complex], _Node],
  at_least: Callable[[_Node], int],
) -> list[str]:
  """A* search, by a bound on the moves left that is 0 only at a goal.

  If no goal can be reached, it returns an arbitrary move.
  """
  queue, fewest = [(at_least(start), b"", start)], {start: 0}
  while queue:
    total, path, node = heapq.heappop(queue)
    if path and total == len(path):
      return [DIRECTIONS[i] for i in path]
    for i, step in enumerate(_STEPS):
      after, moves = move(node, step), len(path) + 1
      if moves < fewest.get(after, moves + 1):
        fewest[after] = moves
        heapq.heappush(queue, (moves + at_least(after), path + bytes([i]), after))
    if len(fewest) > _MOST_NODES:
      raise UsageError("This level is too large for the expert. Use fewer boxes.")
  return [DIRECTIONS[0]]
