"""Cross a random lake without falling into a hole."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs import grid, solvers
from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command

_SYMBOLS = ("_", "H", "G", "P")
_COLOURS = ((255, 255, 255), (0, 0, 0), (0, 200, 0), (255, 0, 0))


class Lake(NamedTuple):
  """A map and the player on it.

  Attributes:
    holes: `[size, size]` bool.
    goal: `[2]` int32, row and column.
    player: `[2]` int32.
  """

  holes: jax.Array
  goal: jax.Array
  player: jax.Array


class FrozenLake(TextEnv):
  """Walk to the goal on a random map with holes, slippery or not."""

  legend = "In the picture P is red, G green, H black and _ white."

  def __init__(
    self,
    size: int = 4,
    slippery: bool = False,
    hole_share: float = 0.2,
    max_turns: int = 10,
    moves_per_turn: int = 1,
    test_share: float = 0.2,
    difficulty: int = 0,
  ):
    """Declares the environment.

    Args:
      size: The number of rows and of columns.
      slippery: Whether a move goes ahead or to either side, each with probability 1/3.
      hole_share: The probability that a cell is a hole.
      difficulty: The distance to the goal, in moves. The top level, `size - 1`, means
        at least that far; 0 selects the top level.
    """
    check_range("size", size, 3, grid.MAX_SIZE)
    check_range("hole_share", hole_share, 0, 0.9)
    check_test_share(test_share)
    check_range("difficulty", difficulty, 0, hardest := size - 1)
    rules = "You are P on a frozen lake. Walk over the ice _ to G. Avoid the holes H."
    super().__init__(
      instructions=rules + " You may slip to either side." * slippery,
      task=grid.picture(_SYMBOLS, size),
      replies={"map": grid.picture(_SYMBOLS, size)},
      commands=grid.move_commands(moves_per_turn),
      max_turns=max_turns,
      difficulty=difficulty or hardest,
      test_share=test_share,
    )
    self.size, self.slippery, self.hole_share = size, slippery, float(hole_share)
    self.moves_per_turn = moves_per_turn
    self.max_moves = max_turns * moves_per_turn

  def start(self, key: jax.Array, params: Any) -> tuple[Lake, dict[str, Any]]:
    """Scatters holes, then puts the goal where the player can get in time."""
    size, keys = self.size, jax.random.split(key, 4)
    player = jax.random.randint(keys[0], (2,), 0, size)
    here = grid.at(player, size)
    way_out = grid.at(grid.pick(keys[1], _neighbours(here)), size)
    holes = jax.random.bernoulli(keys[2], self.hole_share, (size, size))
    holes &= ~(here | way_out)
    distance = _distances(here, holes, min(self.max_moves, size * size))
    least = jnp.minimum(params.difficulty, distance.max())
    further = (params.difficulty == size - 1) & (distance > least)
    goal = grid.pick(keys[3], (distance == least) | further)
    lake = Lake(holes, goal, player)
    return lake, {"cells": self._cells(lake)}

  def act(self, key: jax.Array, world: Lake, command: Command, params: Any) -> Outcome:
    lake = grid.make_moves(
      key, world, command, self._move, lambda lake: _arrived(lake) | _fallen(lake)
    )
    reply = self.say("map", cells=self._cells(lake))
    return Outcome(lake, reply, success=_arrived(lake), failure=_fallen(lake))

  def progress(self, world: Lake, params: Any) -> jax.Array:
    """Rises linearly as the path to the goal gets shorter."""
    cells = self.size * self.size
    moves = _distances(grid.at(world.goal, self.size), world.holes, cells)
    return 1 - moves[world.player[0], world.player[1]] / moves.max()

  def render(self, world: Lake, params: Any) -> jax.Array:
    return grid.render(self._cells(world), _COLOURS)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """A shortest path; on slippery ice, the move most likely to get there in time."""
    cells = grid.last_picture(seen)
    if self.slippery:
      return solvers.across_slippery_ice(cells, self.max_turns - len(said))
    return " ".join(solvers.across_ice(cells)[: self.moves_per_turn])

  def _move(self, key: jax.Array, lake: Lake, direction: jax.Array) -> Lake:
    if self.slippery:
      direction = (direction + jax.random.randint(key, (), -1, 2)) % 4
    player = lake.player + jnp.asarray(grid.STEPS)[direction]
    return lake._replace(player=jnp.clip(player, 0, self.size - 1))

  def _cells(self, lake: Lake) -> jax.Array:
    player, goal = (grid.at(x, self.size) for x in (lake.player, lake.goal))
    layers = [player, goal, lake.holes]
    return jnp.select(layers, [_SYMBOLS.index(symbol) for symbol in "PGH"])


def _arrived(lake: Lake) -> jax.Array:
  return (lake.player == lake.goal).all()


def _fallen(lake: Lake) -> jax.Array:
  return lake.holes[lake.player[0], lake.player[1]]


def _neighbours(cells: jax.Array) -> jax.Array:
  wide = jnp.pad(cells, 1)
  return wide[:-2, 1:-1] | wide[2:, 1:-1] | wide[1:-1, :-2] | wide[1:-1, 2:]


def _distances(start: jax.Array, holes: jax.Array, limit: int) -> jax.Array:
  """The fewest moves to each cell; -1 where that is more than `limit`."""

  def spread(moves: jax.Array, distance: jax.Array) -> jax.Array:
    fresh = _neighbours(distance >= 0) & (distance < 0) & ~holes
    return jnp.where(fresh, moves, distance)

  return jax.lax.fori_loop(1, limit + 1, spread, start.astype(jnp.int32) - 1)
