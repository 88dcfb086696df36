"""Reads CSV and TSV, as spreadsheets and people write them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from arl_jax.data.records import Located, check_columns
from arl_jax.errors import UsageError

MAX_TITLE_LINES = 20

_DELIMITERS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_NAME = re.compile(r"[^\W\d][\w.\-]{0,63}")
_NUMBER = re.compile(r"[-+]?[\d.,]+")


class _Line(NamedTuple):
  """A line near the top of the file, split by the delimiter that divides it most."""

  number: int
  delimiter: str
  cells: list[str]

  @property
  def filled(self) -> list[str]:
    return [x.strip() for x in self.cells if x.strip()]

  @property
  def plain(self) -> bool:
    """Whether it holds several names of one word each, and nothing else."""
    return len(self.filled) > 1 and all(map(_NAME.fullmatch, self.filled))

  @property
  def spaced(self) -> bool:
    """Whether a blank follows each delimiter."""
    return len(self.cells) > 1 and all(x.startswith(" ") for x in self.cells[1:])


def rows(text: str, path: str, usual: str) -> Located:
  """Each row under the header, with its values as text.

  `text` has plain line feeds. `usual` is the delimiter that the file's name suggests.
  """
  csv.field_size_limit(max(csv.field_size_limit(), len(text)))
  if (header := _header(text, path, usual)) is None:
    return
  table = _table(text, path, header)
  where, names = next(table)
  _check_names(names, where)
  last = max(i for i, name in enumerate(names) if name.strip())
  for where, cells in table:
    if cells == names:  # Files that were joined repeat their header.
      continue
    if len(cells) <= last or any(x.strip() for x in cells[last + 1 :]):
      raise UsageError(
        f"{where} has {len(cells)} values, but the header on line {header.number} has "
        f"{last + 1}. Give one for each column, in quotes if it holds a "
        f"{header.delimiter!r} or a line break."
      )
    yield where, {k: x for k, x in zip(names, cells, strict=False) if k.strip()}


def _table(text: str, path: str, header: _Line) -> Iterator[tuple[str, list[str]]]:
  reader = csv.reader(
    itertools.islice(io.StringIO(text), header.number - 1, None),
    delimiter=header.delimiter,
    skipinitialspace=header.spaced,
    strict=True,
  )
  line = header.number
  try:
    for cells in reader:
      if any(x.strip() for x in cells):
        yield f"{path}, line {line}", cells
      line = header.number + reader.line_num
  except csv.Error as error:
    raise UsageError(
      f"{path}, line {line} has a stray quote ({error}). Put the whole value in "
      "quotes, and double those inside it."
    ) from None


def _header(text: str, path: str, usual: str) -> _Line | None:
  """The first line with several cells that is no title, or else the only column's."""
  declared = _DECLARED.match(text)
  delimiters = declared[1] if declared else usual + _DELIMITERS
  lines = (
    _split(number, line, delimiters)
    for number, line in enumerate(io.StringIO(text), 1)
    if line.strip() and not (declared and number == 1)
  )
  top = list(itertools.islice((x for x in lines if x.filled), MAX_TITLE_LINES + 2))
  for line, below in itertools.zip_longest(top[: MAX_TITLE_LINES + 1], top[1:]):
    if len(line.filled) < 2:
      continue
    if below and below.plain and not line.plain:
      if len(below.filled) > len(line.cells) or line.filled[0].startswith("# "):
        continue
      if below.number > line.number + 1:
        raise UsageError(
          f"{path}: line {line.number} or line {below.number} could be the header. "
          "Remove the title, or the empty line under the header."
        )
    if line is top[0] or (line.plain and not line.spaced) or not _lone_name(top):
      return line
    break
  return top[0]._replace(delimiter=delimiters[0]) if top else None


def _lone_name(top: list[_Line]) -> bool:
  """Whether the file starts like a table with a single column."""
  first, second = top[:2]
  named = len(first.cells) == 1 and bool(_NAME.fullmatch(first.filled[0]))
  return named and second.number == first.number + 1


def _split(number: int, line: str, delimiters: str) -> _Line:
  ways = [_Line(number, x, next(csv.reader([line], delimiter=x))) for x in delimiters]
  return max(ways, key=lambda way: len(way.cells))


def _check_names(names: list[str], where: str) -> None:
  named = [x.strip() for x in names if x.strip()]
  if values := [x for x in named if _NUMBER.fullmatch(x) or len(x) > 200]:
    raise UsageError(
      f"{where} should name the columns, but holds {values[0][:30]!r}. Start the file "
      "with a header such as prompt,answer."
    )
  check_columns(named, where)
