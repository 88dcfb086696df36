"""Noughts and crosses, for two seats."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.envs import grid, masks, options
from arl_jax.envs.base import Outcome, Scene, TextEnv
from arl_jax.text.grammar import Command, as_bytes
from arl_jax.text.templates import Integer, Template

_SYMBOLS = ("_", "X", "O")
_SQUARE = np.arange(9).reshape(3, 3)
_LINES = np.array([*_SQUARE, *_SQUARE.T, _SQUARE.diagonal(), _SQUARE[::-1].diagonal()])
_PLACES = 3 ** np.arange(9)
_MOST_RANDOM = 4  # With more, a game could be over before it begins.


class Board(NamedTuple):
  """A position.

  Attributes:
    cells: `[9]` int32: 0 if empty, 1 for a mark of the seat to move, 2 for the other's.
    seat: The one to move.
  """

  cells: jax.Array
  seat: jax.Array


class TicTacToe(TextEnv):
  """Get three in a row. Success is not to lose; the reward is 1, 0 or -1."""

  def __init__(self, random_moves: int = 0):
    """Sets how games begin.

    Args:
      random_moves: A game starts after a random number of random moves, up to this.
    """
    options.check_range("random_moves", random_moves, 0, _MOST_RANDOM)
    super().__init__(
      instructions="Get three X in a line before O does. Cells are numbered by rows.",
      task="You are X.",
      opening=grid.picture(_SYMBOLS, 3),
      replies={"board": grid.picture(_SYMBOLS, 3)},
      commands={"mark": Template("{cell}", cell=Integer(1, 9))},
      max_turns=9,
      seats=("first", "second"),
    )
    self.random_moves = random_moves

  def start(self, key: jax.Array, params: Any) -> tuple[Board, dict[str, Any]]:
    keys = jax.random.split(key, 2)
    count = jax.random.randint(keys[0], (), 0, self.random_moves + 1)
    order = jax.random.permutation(keys[1], 9)
    cells = jnp.where(order < count, 1 + (count - order) % 2, 0)
    return Board(cells, count % 2), {}

  def begin(self, key: jax.Array, world: Board, params: Any) -> tuple[Board, Any]:
    return world, {"cells": world.cells.reshape(3, 3)}

  def scene(self, world: Board) -> Scene:
    return Scene(seat=world.seat)

  def legal(self, world: Board, params: Any) -> dict[str, Any]:
    return {"mark": {"cell": world.cells == 0}}

  def act(self, key: jax.Array, world: Board, command: Command, params: Any) -> Outcome:
    """A mark on a full cell is invalid, and the same seat moves again."""
    cell = command.slots["mark"]["cell"] - 1
    valid = world.cells[cell] == 0
    moved = Board(_turned(world.cells.at[cell].set(1)), 1 - world.seat)
    world = jax.tree.map(lambda new, old: jnp.where(valid, new, old), moved, world)
    lost = _has_lost(world.cells)
    return Outcome(
      world,
      self.say("board", cells=world.cells.reshape(3, 3)),
      success=lost | (world.cells > 0).all(),
      reward=lost * jnp.where(jnp.arange(2) == world.seat, -1, 1),
      valid=valid,
    )

  def winners(self, world: Board) -> jax.Array:
    return ~(_has_lost(world.cells) & (jnp.arange(2) == world.seat))

  def opponent(self, key: jax.Array, world: Board, params: Any) -> jax.Array:
    """Perfect play: any of the best moves, drawn evenly."""
    cell = masks.draw(key, jnp.asarray(_best_moves())[world.cells @ _PLACES])
    return jnp.array([as_bytes(str(i + 1), 1) for i in range(9)])[cell]

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The first of the best moves."""
    marks = next(x for x in reversed(seen) if "\n" in x).split()[-9:]
    return str(1 + _best_moves()[[*map(_SYMBOLS.index, marks)] @ _PLACES].argmax())


def _turned(cells: Any) -> Any:
  """As the other seat sees them."""
  return -cells % 3


def _has_lost(cells: Any) -> Any:
  return (cells[..., _LINES] == 2).all(-1).any(-1)


@functools.cache
def _best_moves() -> np.ndarray:
  """`[3**9, 9]` bool, by minimax over every board."""
  cells = np.arange(3**9)[:, None] // _PLACES % 3
  free, lost = cells == 0, _has_lost(cells)
  after = _turned(cells[:, None] + free[..., None] * np.eye(9, dtype=int)) @ _PLACES
  value = np.zeros(len(cells))
  for _ in range(10):
    worth = np.where(free, -value[after], -2)
    value = np.where(lost, -1, worth.max(-1) * free.any(-1))
  return free & (worth == worth.max(-1, keepdims=True))
