"""Push boxes onto targets, in levels that are made by playing backwards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from arl_jax.envs import grid, levels, solvers
from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.errors import UsageError, check_range
from arl_jax.text.grammar import Command

# Floor, box and player, each off and on a target; then a wall.
_SYMBOLS = ("_", "O", "X", "*", "P", "S", "#")
_COLOURS = (
  *((255, 255, 255), (0, 200, 0), (0, 0, 255), (0, 255, 255)),
  *((255, 0, 0), (255, 255, 0), (0, 0, 0)),
)
_TURNS, _FILE_TURNS = 5, 60  # 120 moves are usual for a Boxoban level.
_SOME_LEVELS = 200  # This many almost surely fall on both sides of a split.
_MAX_WALK = 200
_MAX_WALKS = 16
_PULL_CHANCE = 0.9
# Log-odds that make a backward walk keep pulling, and rarely retrace its last step.
_PULL_BIAS, _RETRACE_BIAS = 1.0, -3.0


class Room(NamedTuple):
  """A level in play, without its outer wall: n is `size - 2`.

  Attributes:
    walls: `[n, n]` bool.
    targets: `[n, n]` bool.
    boxes: `[n, n]` bool.
    player: `[2]` int32, row and column.
  """

  walls: jax.Array
  targets: jax.Array
  boxes: jax.Array
  player: jax.Array


class Sokoban(TextEnv):
  """Push every box onto a target, in generated levels that can be solved."""

  legend = (
    "In the picture P is red, X blue, O green, * cyan, S yellow, # black and _ white."
  )

  def __init__(
    self,
    size: int = 6,
    boxes: int = 1,
    wall_share: float = 0.3,
    max_turns: int = 0,
    moves_per_turn: int = 2,
    test_share: float = 0.2,
    difficulty: int = 0,
    path: str = "",
  ):
    """Declares the environment.

    Args:
      size: The number of rows and of columns, with the outer wall.
      wall_share: The chance of a wall in each cell that the known solution leaves free.
      max_turns: The most turns in an episode. 0 means 5, or 60 with a `path`.
      difficulty: The most moves that a level needs; 0 for as many as the turns allow.
      path: A file of levels, or a folder of them, such as Boxoban's. They then take the
        place of `size`, `boxes`, `wall_share` and `difficulty`.
    """
    self._levels = levels.read(path) if path else None
    max_turns = max_turns or (_FILE_TURNS if path else _TURNS)
    if self._levels is not None:
      if (size, boxes, wall_share, difficulty) != (6, 1, 0.3, 0):
        raise UsageError(
          "Levels from a path have their own size, boxes, wall_share and difficulty. "
          "Leave those options out."
        )
      size, difficulty = self._levels.shape[1] + 2, 1
    check_range("size", size, 5, grid.MAX_SIZE)
    check_range(f"At size {size}, boxes", boxes, 1, (size - 2) ** 2 // 4)
    check_range("wall_share", wall_share, 0, 1)
    check_test_share(test_share)
    hardest = min(max_turns * moves_per_turn, _MAX_WALK)
    check_range("difficulty", difficulty, 0, max(hardest, 0))
    super().__init__(
      instructions=(
        "You are P in a walled room. Push each box X onto a target O. You cannot pull. "
        "# is a wall, _ is floor, * is a box on a target, S is you on a target."
      ),
      task=grid.picture(_SYMBOLS, size - 2),
      replies={"room": grid.picture(_SYMBOLS, size - 2)},
      commands=grid.move_commands(moves_per_turn),
      max_turns=max_turns,
      difficulty=difficulty or hardest,
      test_share=test_share,
    )
    self.size, self.boxes, self.wall_share = size, boxes, float(wall_share)
    self.moves_per_turn = moves_per_turn
    if self._levels is not None and test_share:
      hashes = jax.vmap(lambda x: self.task_hash(_room(x)))(self._levels[:_SOME_LEVELS])
      if len(set(self.is_test_task(hashes).tolist())) < 2:
        raise UsageError(f"{path} has too few levels to split. Set test_share to 0.")

  def start(self, key: jax.Array, params: Any) -> tuple[Room, dict[str, Any]]:
    if self._levels is None:
      room = self._generate(key, params.difficulty)
    else:
      room = _room(jax.random.choice(key, jnp.asarray(self._levels)))
    return room, {"cells": _cells(room)}

  def act(self, key: jax.Array, world: Room, command: Command, params: Any) -> Outcome:
    room = grid.make_moves(key, world, command, _push, _solved)
    return Outcome(room, self.say("room", cells=_cells(room)), success=_solved(room))

  def progress(self, world: Room, params: Any) -> jax.Array:
    """Rises as the boxes come nearer to targets, walls aside."""
    places = jnp.indices(world.boxes.shape).reshape(2, -1)
    apart = jnp.abs(places[:, :, None] - places[:, None]).sum(0)
    nearest = jnp.min(apart, 1, where=world.targets.ravel(), initial=apart.max())
    return 1 - jnp.mean(nearest, where=world.boxes.ravel()) / apart.max()

  def render(self, world: Room, params: Any) -> jax.Array:
    return grid.render(_cells(world), _COLOURS)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The next moves of a shortest solution."""
    return " ".join(solvers.pushes(grid.last_picture(seen))[: self.moves_per_turn])

  def _generate(self, key: jax.Array, moves: jax.Array) -> Room:
    """Takes the backward walk that moved the most boxes, and builds walls around it."""
    walk_key, wall_key = jax.random.split(key)
    walks = min(4 * self.boxes - 3, _MAX_WALKS)
    keys = jax.random.split(walk_key, walks)
    rooms = jax.vmap(self._walk_back, (0, None))(keys, moves)
    best = jnp.argmax(_misplaced(rooms))
    room = jax.tree.map(lambda x: x[best], rooms)
    built = jax.random.bernoulli(wall_key, self.wall_share, room.walls.shape)
    return room._replace(walls=room.walls & built)

  def _walk_back(self, key: jax.Array, moves: jax.Array) -> Room:
    """A room at most `moves` from solved, with a wall in each cell never used."""
    first_key, length_key, key = jax.random.split(key, 3)
    first = _first_pull(first_key, self.size - 2, self.boxes)

    def step(carry: tuple[Room, jax.Array, Room], drawn: Any) -> tuple[Any, None]:
      (room, previous, best), (noise, counts) = carry, drawn
      room, direction = _step_back(room, previous, noise)
      # A walk can drag boxes onto targets again, so its end is not always its best.
      better = counts & (_misplaced(room) >= _misplaced(best))
      best = optax.tree.where(better, room, best)
      return (room, direction, best), None

    # With a fixed length, nearly all shortest solutions would have the same parity.
    length = jax.random.randint(length_key, (), (moves + 1) // 2, moves + 1)
    most = self.difficulty
    drawn = jax.random.uniform(key, (most - 1, 2)), jnp.arange(1, most) < length
    return jax.lax.scan(step, (*first, first[0]), drawn)[0][2]


def _first_pull(key: jax.Array, n: int, boxes: int) -> tuple[Room, jax.Array]:
  """A room that one push solves, and the direction of the pull that undid it."""
  keys = jax.random.split(key, 3)
  direction = jax.random.randint(keys[0], (), 0, 4)
  step = jnp.asarray(grid.STEPS)[direction]
  low, high = 2 * (step < 0), n - 2 * (step > 0)
  place = jax.random.randint(keys[1], (2,), low, high)
  target, box, player = (grid.at(place + i * step, n) for i in range(3))
  used, others = target | box | player, jnp.zeros((n, n), bool)
  if boxes > 1:
    order = jnp.where(used, -1, jax.random.uniform(keys[2], (n, n)))
    chosen = jax.lax.top_k(order.ravel(), boxes - 1)[1]
    others = others.ravel().at[chosen].set(True).reshape(n, n)
  room = Room(~(used | others), target | others, box | others, place + 2 * step)
  return room, direction


def _step_back(
  room: Room, previous: jax.Array, noise: jax.Array
) -> tuple[Room, jax.Array]:
  """One random move in reverse, drawn with `[2]` uniform numbers. It clears walls."""
  n = len(room.walls)
  look = jax.vmap(lambda step: grid.at(room.player + step, n))
  ahead, behind = look(grid.STEPS), look(-grid.STEPS)
  free = (ahead & ~room.boxes).any((1, 2))
  can_pull = (behind & room.boxes).any((1, 2))
  retraces = jnp.arange(4) == (previous + 2) % 4
  weight = jnp.cumsum(free * jnp.exp(_PULL_BIAS * can_pull + _RETRACE_BIAS * retraces))
  direction = jnp.argmax(weight > noise[0] * weight[-1])
  moves = free[direction]
  pulls = moves & can_pull[direction] & (noise[1] < _PULL_CHANCE)
  boxes = room.boxes ^ (pulls & (behind[direction] | grid.at(room.player, n)))
  player = room.player + moves * jnp.asarray(grid.STEPS)[direction]
  return Room(room.walls & ~grid.at(player, n), room.targets, boxes, player), direction


def _push(key: jax.Array, room: Room, direction: jax.Array) -> Room:
  step, n = jnp.asarray(grid.STEPS)[direction], len(room.walls)
  near, far = grid.at(room.player + step, n), grid.at(room.player + 2 * step, n)
  free = ~room.walls & ~room.boxes
  pushes = (near & room.boxes).any() & (far & free).any()
  moves = pushes | (near & free).any()
  return room._replace(
    boxes=room.boxes ^ (pushes & (near | far)), player=room.player + moves * step
  )


def _misplaced(room: Room) -> jax.Array:
  return (room.boxes & ~room.targets).sum((-2, -1))


def _solved(room: Room) -> jax.Array:
  return _misplaced(room) == 0


def _room(cells: jax.Array) -> Room:
  player = jnp.argwhere(cells // 2 == 2, size=1)[0]
  return Room(cells == 6, cells % 2 == 1, cells // 2 == 1, player)


def _cells(room: Room) -> jax.Array:
  player = grid.at(room.player, len(room.walls))
  return room.targets + 2 * room.boxes + 4 * player + 6 * room.walls
