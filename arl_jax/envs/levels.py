"""Reads Sokoban levels in the usual text format, which Boxoban's files have."""

import collections
import itertools
import pathlib
from collections.abc import Iterator

import numpy as np

from arl_jax.data import records
from arl_jax.envs.grid import MAX_SIZE
from arl_jax.errors import UsageError

MAX_BYTES = 256 * 2**20

# Each character's index in Sokoban's symbols. `-` and `_` also stand for floor.
_CODES = {" ": 0, "-": 0, "_": 0, ".": 1, "$": 2, "*": 3, "@": 4, "+": 5, "#": 6}
_WALL = _CODES["#"]


def read(path: str) -> np.ndarray:
  """`[levels, n, n]` int8, from a file or from the `.txt` files under a folder.

  A level's outer wall is left out, and walls fill it up to a common square.
  """
  root = pathlib.Path(path).expanduser()
  files = sorted(root.rglob("*.[tT][xX][tT]")) if root.is_dir() else [root]
  if sum(file.stat().st_size for file in files if file.exists()) > MAX_BYTES:
    raise UsageError(f"{path} has over {MAX_BYTES >> 20} MB. Name a part of it.")
  levels = [level for file in files for level in _levels(file)]
  if not levels:
    raise UsageError(
      f"{path} has no level. Its rows must be made of # @ + $ * . and blanks."
    )
  size = max(max(3, *level.shape) for level in levels)
  rooms = np.full((len(levels), size, size), _WALL, np.int8)
  for room, level in zip(rooms, levels, strict=True):
    room[: len(level), : level.shape[1]] = level
  return rooms


def _levels(file: pathlib.Path) -> Iterator[np.ndarray]:
  """Each run of lines that begin with a wall. Titles and comments lie between them."""
  lines = enumerate(records.read_text(file, MAX_BYTES).splitlines(), 1)
  for is_level, run in itertools.groupby(lines, lambda x: _is_row(x[1])):
    if is_level:
      numbers, rows = zip(*run, strict=True)
      yield _level([row.rstrip() for row in rows], f"{file}, line {numbers[0]}")


def _is_row(line: str) -> bool:
  return line.lstrip(" -_").startswith("#") and line.rstrip(" \t-_").endswith("#")


def _level(rows: list[str], where: str) -> np.ndarray:
  count, width = collections.Counter("".join(rows)), max(map(len, rows))
  for sign in sorted(count.keys() - _CODES.keys()):
    raise UsageError(
      f"{where}: the level has a {sign!r}. Use only # @ + $ * . and blanks."
    )
  if max(len(rows), width) > MAX_SIZE:
    raise UsageError(
      f"{where}: the level is over {MAX_SIZE} cells wide or high. Remove it."
    )
  players, boxes, targets = count["@"] + count["+"], count["$"], count["."] + count["+"]
  if players != 1 or not 0 < boxes == targets:
    raise UsageError(
      f"{where}: the level has {players} players, {boxes} boxes to place and {targets} "
      "free targets. It needs one player, and as many boxes as targets. "
      "Check for an empty line or a gap in its outer wall."
    )
  cells = [[_CODES[sign] for sign in row.ljust(width, "#")] for row in rows]
  level = np.array(cells, np.int8)
  if np.isin(level[[0, -1]], (0, _WALL), invert=True).any():
    raise UsageError(f"{where}: the level has no wall above or below. Add the row.")
  return level[1:-1, 1:-1]
