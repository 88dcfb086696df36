"""Noughts and crosses, for two seats."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from arl_jax.envs import grid, masks
from arl_jax.envs.base import Outcome, Scene, TextEnv
from arl_jax.text.grammar import Command, as_bytes
from arl_jax.text.templates import Integer, Template

_SYMBOLS = ("_", "X", "O")
_SQUARE = np.arange(9).reshape(3, 3)
_LINES = np.array([*_SQUARE, *_SQUARE.T, _SQUARE.diagonal(), _SQUARE[::-1].diagonal()])
_PLACES = 3 ** np.arange(9)


class Board(NamedTuple):
  """A position.

  Attributes:
    cells: `[9]` int32: 0 if empty, 1 for a mark of the seat to move, 2 for the other's.
    seat: The seat to move.
  """

  cells: jax.Array
  seat: jax.Array


class TicTacToe(TextEnv):
  """Get three in a row. Success is not to lose; the reward is 1, 0 or -1."""

  def __init__(self, show_board: bool = False):
    """`show_board` adds the whole board to each observation of a move."""
    cell, board = Integer(1, 9), grid.picture(_SYMBOLS, 3)
    move = Template("O takes {cell}", cell=cell)
    if show_board:
      move = Template("O takes {cell}\n{board}", cell=cell, board=board)
    super().__init__(
      instructions="Get three X in a line before O does. Cells are numbered by rows.",
      task="You are X.",
      opening="You begin.",
      replies={"move": move},
      commands={"mark": Template("{cell}", cell=cell)},
      max_turns=9,
      invalid_penalty=1.0,  # Or using up the turns would cost less than a loss.
      seats=("first", "second"),
    )
    self.show_board = show_board

  def start(self, key: jax.Array, params: Any) -> tuple[Board, dict[str, Any]]:
    return Board(jnp.zeros(9, jnp.int32), jnp.int32(0)), {}

  def scene(self, world: Board) -> Scene:
    return Scene(seat=world.seat)

  def legal(self, world: Board, params: Any) -> dict[str, Any]:
    return {"mark": {"cell": world.cells == 0}}

  def act(self, key: jax.Array, world: Board, command: Command, params: Any) -> Outcome:
    """A mark on a full cell is invalid, and the same seat moves again."""
    cell = command.slots["mark"]["cell"] - 1
    valid = world.cells[cell] == 0
    moved = Board(_turned(world.cells.at[cell].set(1)), 1 - world.seat)
    world = optax.tree.where(valid, moved, world)
    lost = _has_lost(world.cells)
    board = {"board": {"cells": world.cells.reshape(3, 3)}} if self.show_board else {}
    return Outcome(
      world,
      jnp.where(valid, self.say("move", cell=cell + 1, **board), self.say("invalid")),
      success=lost | (world.cells > 0).all(),
      reward=lost * jnp.where(jnp.arange(2) == world.seat, -1, 1),
      valid=valid,
    )

  def winners(self, world: Board) -> jax.Array:
    return ~(_has_lost(world.cells) & (jnp.arange(2) == world.seat))

  def opponent(self, key: jax.Array, world: Board, params: Any) -> jax.Array:
    """Perfect play: any of the best moves, drawn uniformly."""
    cell = masks.draw(key, jnp.asarray(_best_moves())[world.cells @ _PLACES])
    return jnp.array([as_bytes(str(i + 1), 1) for i in range(9)])[cell]

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The first of the best moves."""
    cells = np.zeros(9, int)
    for command, reply in zip(said, seen[1:], strict=True):
      if reply.startswith("O takes"):
        cells[int(command.rstrip(".")) - 1] = 1
    cells[[int(x) - 1 for x in re.findall(r"O takes (\d)", " ".join(seen))]] = 2
    return str(1 + _best_moves()[cells @ _PLACES].argmax())


def _turned(cells: Any) -> Any:
  """The cells as the other seat sees them."""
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
