"""Runs a model's SQL on a read-only database, and compares it by execution match."""

import collections
import contextlib
import os
import pathlib
import re
import sqlite3
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from arl_jax.errors import UsageError

MAX_ROWS = 100_000
MAX_VALUE_BYTES = 2**20
MAX_RESULT_BYTES = 2**25
MAX_MEMORY = 2**28

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_PRAGMAS = ("table_info", "table_xinfo", "table_list", "foreign_key_list", "index_list")
_BLOCKED_FUNCTIONS = ("load_extension", "fts3_tokenizer")
_FENCED = re.compile(r"```(?:sql(?:ite)?\b)?(.*?)(?:```|$)", re.DOTALL | re.IGNORECASE)
_TOKEN = re.compile(
  r"""--[^\n]*|/\*.*?(?:\*/|$)|('[^']*'|"[^"]*"|`[^`]*`|\[[^\]\[]*\]|\w+|\S)""",
  re.DOTALL,
)


class QueryError(Exception):
  """A query that failed. The message is for the agent."""


class Result(NamedTuple):
  columns: list[str]
  rows: list[tuple[Any, ...]]

  @property
  def vacuous(self) -> bool:
    """Whether it is what an empty table gives: no rows, or one row of 0 and NULL."""
    return len(self.rows) < 2 and all(x in (0, None) for r in self.rows for x in r)


class Database:
  """An SQLite file, open for reading. A query gets `timeout` seconds of CPU time."""

  def __init__(self, path: str | os.PathLike[str], timeout: float = 5.0) -> None:
    self._timeout = timeout
    address = pathlib.Path(path).expanduser().resolve().as_uri()
    try:
      self._connection = db = sqlite3.connect(
        f"{address}?mode=ro", uri=True, isolation_level=None, check_same_thread=False
      )
      self.tables: list[str] = [
        name
        for (name,) in db.execute(
          "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') "
          "AND name NOT GLOB 'sqlite_*' ORDER BY name"
        )
      ]
    except sqlite3.Error as error:
      raise UsageError(f"Cannot read {path}: {error}. Name an SQLite file.") from None
    db.text_factory = lambda data: data.decode(errors="replace")
    # Sorts then run in memory, where the heap limit applies, and not on the disk.
    db.executescript(
      "PRAGMA query_only = 1; PRAGMA temp_store = MEMORY; "
      f"PRAGMA hard_heap_limit = {MAX_MEMORY}"
    )
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    if sys.version_info >= (3, 12):  # Spider puts strings in double quotes.
      db.setconfig(sqlite3.SQLITE_DBCONFIG_DQS_DML, True)
    db.set_authorizer(_authorize)

  def run(self, query: str) -> Result:
    """The result of one statement, or a `QueryError`."""
    deadline = time.thread_time() + self._timeout
    self._connection.set_progress_handler(lambda: time.thread_time() > deadline, 1000)
    rows, size = [], 0
    try:
      with contextlib.closing(self._connection.execute(query)) as cursor:
        if cursor.description is None:
          raise QueryError("That is not a query. Start with SELECT.")
        for row in cursor:
          rows.append(row)
          size += sum(map(sys.getsizeof, row))
          if len(rows) > MAX_ROWS or size > MAX_RESULT_BYTES:
            raise QueryError("The result is too large. Add WHERE or LIMIT.")
        return Result([x[0] for x in cursor.description], rows)
    except MemoryError:
      raise QueryError("The query needs too much memory.") from None
    except (sqlite3.Error, ValueError) as error:
      if str(error) == "interrupted":
        raise QueryError("The query took too long.") from None
      if re.search("not authorized|authorization denied|readonly", str(error)):
        raise QueryError("The database is read-only. Use SELECT.") from None
      raise QueryError(f"{str(error)[:200].rstrip('.')}.") from None

  def columns(self, table: str) -> list[tuple[str, str]]:
    """The name and the type of each column, for one of `tables`."""
    quoted = table.replace('"', '""')
    return [x[1:3] for x in self.run(f'PRAGMA table_info("{quoted}")').rows]

  def matches(self, query: str, gold: str) -> bool:
    """Like `sql_match`, but raises `QueryError` if `query` fails."""
    try:
      right = self.run(gold)
    except QueryError as error:
      raise UsageError(f"The gold query fails: {error} Correct it.") from None
    predicted = self.run(query)
    if right.vacuous:
      return tokens(query) == tokens(gold)
    return _same(predicted, right, _orders(gold))

  def close(self) -> None:
    self._connection.close()


def sql_match(response: str, answer: str, database: str | os.PathLike[str]) -> bool:
  """Whether the query in a response gives the same rows as the gold query.

  Rows may come in any order unless the gold query orders them, and columns in any
  order. Where the gold result is empty, or one row of 0 and NULL, it proves nothing,
  and only the gold query itself is right.

  Args:
    response: A query, bare or in a Markdown code block.
    answer: The gold query.
    database: An SQLite file, which is only read.
  """
  with contextlib.closing(Database(database)) as opened:
    try:
      return opened.matches(unfenced(response), answer)
    except QueryError:
      return False


def unfenced(text: str) -> str:
  """The last Markdown code block that is not empty, or else the whole text."""
  blocks = [x for x in _FENCED.findall(text) if x.strip()]
  return (blocks[-1] if blocks else text).strip()


def tokens(query: str) -> list[str]:
  """A query's tokens, in lower case unless quoted, without comments."""
  found = [x for x in _TOKEN.findall(query) if x not in ("", ";")]
  return [x if x[0] in "'\"" else x.lower() for x in found]


def _authorize(action: int, first: str | None, second: str | None, *_: Any) -> int:
  allowed = (
    action in _READING
    or (action == sqlite3.SQLITE_FUNCTION and second not in _BLOCKED_FUNCTIONS)
    or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _PRAGMAS)
    # SQLite asks for this to set up json_each and similar tables, and writes nothing.
    or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
  )
  return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _orders(query: str) -> bool:
  """Whether there is an ORDER BY outside all parentheses."""
  depth = 0
  for token in tokens(query):
    depth += (token == "(") - (token == ")")
    if token == "order" and not depth:
      return True
  return False


def _same(predicted: Result, right: Result, ordered: bool) -> bool:
  if (len(predicted.rows), len(predicted.columns)) != (
    len(right.rows),
    len(right.columns),
  ):
    return False
  ours, theirs = _by_column(predicted), _by_column(right)
  if ordered:
    return collections.Counter(ours) == collections.Counter(theirs)

  def bag(columns: Sequence[tuple[Any, ...]]) -> collections.Counter[Any]:
    return collections.Counter(zip(*columns, strict=True))

  def extends(chosen: list[tuple[Any, ...]], left: collections.Counter[Any]) -> bool:
    """Whether the columns that are left can follow `chosen` to give the gold rows."""
    if not left:
      return True
    wanted = bag(theirs[: len(chosen) + 1])
    return any(
      bag([*chosen, x]) == wanted
      and extends([*chosen, x], left - collections.Counter([x]))
      for x in left
    )

  return extends([], collections.Counter(ours))


def _by_column(result: Result) -> list[tuple[Any, ...]]:
  # A sum of floats depends on the order of its terms, in its last digits.
  return [
    tuple(float(f"{x:.12g}") if isinstance(x, float) and x % 1 else x for x in column)
    for column in zip(*result.rows, strict=True)
  ]
