"""What the grid worlds share: directions, pictures, and turns of several moves."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from arl_jax.envs import masks
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Repeat, Template, Words

World = TypeVar("World")

DIRECTIONS = ("left", "down", "right", "up")
"""In turning order, so the neighbours of a direction are at right angles to it."""

STEPS = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]], np.int32)
"""`[4, 2]`, what each direction adds to a (row, column) place."""

MAX_SIZE = 32
MAX_MOVES_PER_TURN = 64
_TILE = 8


def picture(symbols: Sequence[str], size: int) -> Template:
  """A square of symbols. Its slot `cells` takes `[size, size]` indices into them."""
  return Template(
    "{cells}", cells=Repeat(Repeat(Words(*symbols), size), size, separator="\n")
  )


def render(cells: jax.Array, colours: Sequence[Sequence[int]]) -> jax.Array:
  """`[height, width, 3]` uint8: each cell as a square in its symbol's colour."""
  image = jnp.array(colours, jnp.uint8)[cells]
  return image.repeat(_TILE, 0).repeat(_TILE, 1)


def last_picture(seen: Sequence[str]) -> np.ndarray:
  """The symbols of the latest `picture` among observations."""
  text = next(text for text in reversed(seen) if "\n" in text)
  return np.array([line.split() for line in text.splitlines()])


def at(place: jax.Array, size: int) -> jax.Array:
  """`[size, size]` bool, true only at `place`; nowhere if that is off the grid."""
  line = jnp.arange(size)
  return (line[:, None] == place[0]) & (line == place[1])


def pick(key: jax.Array, allowed: jax.Array) -> jax.Array:
  """`[2]` int32, a place drawn uniformly from the true cells of a square mask."""
  return jnp.stack(jnp.divmod(masks.draw(key, allowed), len(allowed)))


def move_commands(moves_per_turn: int) -> dict[str, Template]:
  """The one command of a grid world: up to `moves_per_turn` directions."""
  check_range("moves_per_turn", moves_per_turn, 1, MAX_MOVES_PER_TURN)
  word = Words(*DIRECTIONS)
  moves = word if moves_per_turn == 1 else Repeat(word, moves_per_turn, least=1)
  return {"move": Template("{moves}", moves=moves)}


def make_moves(
  key: jax.Array,
  world: World,
  command: Command,
  move: Callable[[jax.Array, World, jax.Array], World],
  is_over: Callable[[World], jax.Array],
) -> World:
  """Applies `move(key, world, direction)` for each direction, until `is_over`."""
  moves = command.slots["move"]["moves"]
  directions, count = moves if isinstance(moves, tuple) else (moves[None], 1)

  def one(world: World, i: jax.Array) -> tuple[World, None]:
    moved = move(jax.random.fold_in(key, i), world, directions[i])
    going = (i < count) & ~is_over(world)
    return optax.tree.where(going, moved, world), None

  return jax.lax.scan(one, world, jnp.arange(len(directions)))[0]
