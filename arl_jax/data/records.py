"""Reads a file of JSON objects."""

import gzip
import json
import pathlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from arl_jax.errors import UsageError, located

MAX_BYTES = 2**31
MAX_DEPTH = 100

Record = dict[str, Any]
Located = Iterator[tuple[str, Record]]
"""Records, each after its location for error messages, such as `a.csv, line 3`."""

_BLANKS = re.compile(r"\s*")


class _Number(str):
  """A number, as it was written."""


def read_text(path: str | pathlib.Path, most: int) -> str:
  """The text of a UTF-8 file of at most `most` bytes. A .gz file is decompressed."""
  file = pathlib.Path(path).expanduser()
  packed = file.suffix.lower() == ".gz"
  try:
    size = _unpacked_size(file, most) if packed else file.stat().st_size
    check_size(size, most, path)
    with (gzip.open if packed else open)(file, "rt", encoding="utf-8-sig") as stream:
      return stream.read()
  except (gzip.BadGzipFile, EOFError, zlib.error):
    raise UsageError(
      f"{path} is not a whole gzip file. Fetch it again, or take .gz off its name."
    ) from None
  except OSError as error:
    raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
  except UnicodeError:
    raise UsageError(f"{path} is not UTF-8 text. Save it as that.") from None


def read(path: str) -> Located:
  """Each object in a file of JSON Lines, or in a JSON list.

  Keys are in lower case, and entries whose value is null are left out.
  """
  # Numbers stay as written, so that an answer such as 1.10 is still that text.
  decoder = json.JSONDecoder(
    parse_int=_Number,
    parse_float=_Number,
    object_pairs_hook=lambda x: unique(x, key_of),
  )
  found = list(objects(read_text(path, MAX_BYTES), path, decoder))
  if not found:
    raise UsageError(f"{path} is empty. Write one JSON object on each line.")
  for where, value in found:
    yield where, fields(value)


def fields(value: Any) -> Record:
  """An object's entries, as `read` describes them."""
  return {key_of(key): x for key, x in _object(value).items() if x is not None}


def with_numbers(value: Any) -> Any:
  """A value from `read`, in which numbers are numbers again."""
  if isinstance(value, dict):
    return {key: with_numbers(x) for key, x in value.items()}
  if isinstance(value, list):
    return [*map(with_numbers, value)]
  return json.loads(value) if isinstance(value, _Number) else value


def key_of(name: str) -> str:
  """The form in which names of columns are compared."""
  return name.strip().lower()


def unique(pairs: Iterable[tuple[str, Any]], fold: Callable[[str], str]) -> Record:
  """The pairs as a dictionary. A `KeyError` names a key that `fold` gives twice."""
  seen, record = set(), {}
  for key, value in pairs:
    if (name := fold(key)) in seen:
      raise KeyError(name)
    seen.add(name)
    record[key] = value
  return record


def check_columns(names: Iterable[str], where: str) -> None:
  """Refuses column names that are the same by `key_of`."""
  try:
    unique(((name, None) for name in names), key_of)
  except KeyError as error:
    raise UsageError(f"{where} has two columns {error}. Rename one.") from None


def check_size(size: int, most: int, name: object) -> None:
  if size > most:
    raise UsageError(f"{name} is over {most:,} bytes. Use a part of it.")


def objects(text: str, path: str, decoder: json.JSONDecoder) -> Located:
  """Like `read`, from text, and with the keys and values that `decoder` gives."""
  listed = text.startswith("[", _skip(text, 0))
  for where, value in (_items if listed else _lines)(text, path, decoder):
    with located(where):
      yield where, _object(value)


def _lines(text: str, path: str, decoder: json.JSONDecoder) -> Located:
  # Not splitlines, which also breaks at a U+2028 inside a string.
  for number, line in enumerate(text.split("\n"), 1):
    if line := line.strip():
      where = f"{path}, line {number}"
      try:
        value, end = _decode(line, 0, decoder, where)
        if end < len(line):
          raise json.JSONDecodeError("Extra data", line, end)
      except json.JSONDecodeError as error:
        raise _bad(where, f"is not JSON ({error.msg})") from None
      yield where, value


def _items(text: str, path: str, decoder: json.JSONDecoder) -> Located:
  at = _skip(text, text.index("[") + 1)
  line, counted, item = 1, 0, 0
  try:
    while not text.startswith("]", at):
      if item:
        if not text.startswith(",", at):
          raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        at = _skip(text, at + 1)
      line, counted, item = line + text.count("\n", counted, at), at, item + 1
      where = f"{path}, line {line}, item {item}"
      value, end = _decode(text, at, decoder, where)
      yield where, value
      at = _skip(text, end)
    if (at := _skip(text, at + 1)) < len(text):
      raise json.JSONDecodeError("Extra data after the list", text, at)
  except json.JSONDecodeError as error:
    raise _bad(f"{path}, line {error.lineno}", f"is not JSON ({error.msg})") from None


def _decode(
  text: str, start: int, decoder: json.JSONDecoder, where: str
) -> tuple[Any, int]:
  try:
    value, end = decoder.raw_decode(text, start)
    if not _too_deep(value):
      return value, end
  except RecursionError:
    pass
  except KeyError as error:
    raise _bad(where, f"has an object with two keys {error}") from None
  raise UsageError(f"{where} is nested too deeply. Keep to {MAX_DEPTH} levels.")


def _too_deep(value: Any) -> bool:
  level = [value]
  for _ in range(MAX_DEPTH + 1):
    if not (level := [x for x in level if isinstance(x, dict | list)]):
      return False
    level = [y for x in level for y in (x.values() if isinstance(x, dict) else x)]
  return True


def _object(value: Any) -> Record:
  if not isinstance(value, dict):
    raise UsageError(f"Expected an object in braces, not {str(value)[:30]!r}.")
  return value


def _bad(where: str, cause: str) -> UsageError:
  return UsageError(f"{where} {cause}. Write one JSON object on each line.")


def _skip(text: str, at: int) -> int:
  return blanks.end() if (blanks := _BLANKS.match(text, at)) else at


def _unpacked_size(file: pathlib.Path, most: int) -> int:
  """Counts decompressed bytes until past `most`, since gzip's stored size can lie."""
  size = 0
  with gzip.open(file) as stream:
    while size <= most and (chunk := stream.read(2**20)):
      size += len(chunk)
  return size
