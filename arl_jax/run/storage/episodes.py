"""Reads a run's stored episodes."""

import functools
import json
import pathlib
from collections.abc import Iterator
from typing import Any

from arl_jax.config.sources import FORMAT_VERSION
from arl_jax.errors import UsageError
from arl_jax.run.storage import episode_format
from arl_jax.run.storage.folder import RunFolder

EPISODES = "episodes"
MAX_LINE_BYTES = 2**28

Record = dict[str, Any]


def files(folder: RunFolder, *, required: bool = False) -> list[pathlib.Path]:
  """A run's files of episodes, one for each stored step, in order."""
  paths = [x for x in (folder.local / EPISODES).glob("*.jsonl") if x.stem.isdecimal()]
  if required and not any(x.stat().st_size for x in paths if x.is_file()):
    raise UsageError(
      f"{folder} has no stored episodes. A run stores some if it plays an environment "
      "and --train.episodes_every is above 0."
    )
  return sorted(paths, key=lambda x: int(x.stem))


def name_of(folder: RunFolder, path: pathlib.Path) -> str:
  """The path of one of `files`, as messages show it."""
  return f"{folder}/{EPISODES}/{path.name}"


def read(folder: RunFolder) -> Iterator[Record]:
  """All of a run's stored episodes, in the order of their steps.

  Raises:
    UsageError: A line is damaged, over `MAX_LINE_BYTES`, or of another format.
  """
  for path in files(folder):
    yield from read_file(folder, path)


def read_file(folder: RunFolder, path: pathlib.Path) -> Iterator[Record]:
  """Like `read`, for one of `files`."""
  name = name_of(folder, path)
  try:
    with path.open("rb") as file:
      lines = iter(functools.partial(file.readline, MAX_LINE_BYTES + 1), b"")
      for number, line in enumerate(lines, 1):
        yield _parsed(line, f"{name}, line {number}")
  except OSError as error:
    raise UsageError(f"Cannot read {name}: {error.strerror}. Check it.") from None


def _parsed(line: bytes, where: str) -> Record:
  fix = "Restore the file, or remove that line."
  if len(line) > MAX_LINE_BYTES:
    raise UsageError(f"{where} is over {MAX_LINE_BYTES:,} bytes. {fix}")
  try:
    record = json.loads(line)
  except (ValueError, RecursionError):
    raise UsageError(f"{where} is not JSON. {fix}") from None
  version = record.get("format_version") if isinstance(record, dict) else None
  if version not in (None, FORMAT_VERSION):
    raise UsageError(
      f"{where} has format version {str(version)[:20]}; this arl_jax reads "
      f"{FORMAT_VERSION}. Upgrade arl_jax."
    )
  if damage := episode_format.damage(record):
    raise UsageError(f"{where} is no whole episode: {damage}. {fix}")
  return record
