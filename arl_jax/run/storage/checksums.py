"""Checksums of a checkpoint's files. Orbax has none, and loads a flipped bit as is."""

import concurrent.futures
import json
import zlib
from collections.abc import Iterator

from etils import epath

CHECKSUMS = "checksums.json"

_CHUNK = 2**24
_SMALL = 2**20  # Orbax's metadata is smaller than this.


def write(folder: epath.Path) -> None:
  """Records each file's size and CRC-32, atomically."""
  names, thorough = sorted(_names(folder)), not in_bucket(folder)
  with concurrent.futures.ThreadPoolExecutor() as pool:
    checksums = pool.map(lambda name: _checksum(folder / name, thorough), names)
    text = json.dumps(dict(zip(names, checksums, strict=True)))
  partial = folder / f".{CHECKSUMS}.partial"
  partial.write_text(text)
  partial.replace(folder / CHECKSUMS)


def damage(folder: epath.Path, *, thorough: bool) -> str:
  """How a folder differs from the checksums that `write` left; empty if it does not.

  Large files are read only if `thorough`, and never in a bucket, which checks its own.
  """
  try:
    stored = json.loads((folder / CHECKSUMS).read_bytes())
    expected = {name: list(x) for name, x in stored.items()}
  except (OSError, ValueError, AttributeError, TypeError):
    return f"{CHECKSUMS} cannot be read"

  def compare(name: str) -> str:
    try:
      found = _checksum(folder / name, thorough and not in_bucket(folder))
    except OSError:
      return f"{name} is missing or unreadable"
    same = all(x == y for x, y in zip(found, expected[name], strict=False))
    return "" if same else f"{name} is not as it was written"

  with concurrent.futures.ThreadPoolExecutor() as pool:
    return next(filter(None, pool.map(compare, expected)), "")


def in_bucket(path: epath.Path) -> bool:
  """Whether a path is in a cloud bucket, and not on a mounted disk."""
  return "://" in str(path)


def _checksum(path: epath.Path, thorough: bool) -> list[int]:
  """A file's size and CRC-32; only the size for a large file, unless `thorough`."""
  size, crc = path.stat().length, 0
  if size > _SMALL and not thorough:
    return [size]
  with path.open("rb") as file:
    while chunk := file.read(min(size + 1, _CHUNK)):
      crc = zlib.crc32(chunk, crc)
  return [size, crc]


def _names(folder: epath.Path) -> Iterator[str]:
  for item in folder.iterdir():
    if item.is_dir():
      yield from (f"{item.name}/{name}" for name in _names(item))
    else:
      yield item.name
