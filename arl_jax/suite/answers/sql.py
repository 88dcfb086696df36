"""Questions about a database, answered by exploring it and submitting a query."""

import contextlib
import hashlib
import logging
import os
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from arl_jax._utils.strings import truncate_end
from arl_jax.errors import InfrastructureError, UsageError, check_range, unknown
from arl_jax.graders.sql import Database, QueryError, Result, tokens, unfenced
from arl_jax.hosted.base import HostedEnv, Step, Task, column

_RULES = """\
Answer the question with an SQLite query. Reply with one command:
DESCRIBE table - list its columns
SELECT ... - run a query
submit - give your last query as the answer"""
_HINT = "Reply with DESCRIBE table, SELECT ... or submit."
_SUBMIT = re.compile(r"submit\b[\s:.;]*(.*)", re.IGNORECASE | re.DOTALL)
_DESCRIBE = re.compile(r"desc(?:ribe)?\s+(.+)", re.IGNORECASE | re.DOTALL)
_QUOTES = "\"'`[]"
_CELL_CHARS = 60


class Sql(HostedEnv):
  """Explore an SQLite database, then submit the query that answers a question.

  Args:
    database_dir: The folder of the databases; by default, beside the task file.
    show_columns: Whether the first message lists each table's columns.
    held_out_share: The fraction of the databases whose tasks are for testing.
    keep_empty: Whether to keep tasks whose gold result is empty, or only 0 and NULL.
    skip_broken: Whether a task whose gold query fails is skipped, and not an error.
    timeout: The seconds of CPU time that one query may take.
    max_rows: How many rows of a result are shown.
    max_chars: A longer observation is truncated.
  """

  def __init__(
    self,
    database_dir: str = "",
    show_columns: bool = False,
    held_out_share: float = 0.2,
    keep_empty: bool = False,
    skip_broken: bool = False,
    timeout: float = 5.0,
    max_rows: int = 5,
    max_chars: int = 500,
    max_turns: int = 8,
  ) -> None:
    check_range("held_out_share", held_out_share, 0, 0.5)
    check_range("timeout", timeout, 0.01, 600)
    check_range("max_rows", max_rows, 1, 1000)
    check_range("max_chars", max_chars, 100, 100_000)
    check_range("max_turns", max_turns, 1, 1000)
    self._folders = [pathlib.Path(database_dir).expanduser()] if database_dir else []
    if self._folders and not os.path.isdir(self._folders[0]):
      raise UsageError(f"database_dir {database_dir} is not a folder. Check the path.")
    self._beside = not database_dir
    self._show_columns, self._share = show_columns, held_out_share
    self._keep_empty, self._skip_broken = keep_empty, skip_broken
    self._timeout, self._max_rows, self._max_chars = timeout, max_rows, max_chars
    self.max_turns = max_turns
    self._open: Database | None = None

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    if self._beside:
      home = pathlib.Path(path).expanduser().parent
      self._folders = [home / "database", home / "test_database", home]
    found = super().load(path, columns)
    if not (tasks := [x for x in found if x]):
      raise UsageError(
        f"No gold query in {path} returns anything. Check that the databases have rows."
      )
    if len(tasks) < len(found):
      logging.getLogger(__name__).warning(
        "Left out %d of the %d tasks in %s, whose gold query %s.",
        len(found) - len(tasks),
        len(found),
        path,
        "fails or finds nothing" if self._skip_broken else "finds nothing",
      )
    names = sorted({x["db"] for x in tasks}, key=_hash)
    if self._share and len(names) > 1:
      held = names[: max(1, round(self._share * len(names)))]
      return [{**x, "held_out": x["db"] in held} for x in tasks]
    return tasks

  def parse(self, row: Mapping[str, Any]) -> Task:
    """The task in a row, or `{}` if the row is to be skipped."""
    # `query` is the English in InterCode's file and the SQL in Spider's, whose `sql` is
    # a parse tree.
    row = {k: x for k, x in row.items() if k != "sql" or isinstance(x, str)}
    english = ["query"] if "gold" in row or "sql" in row else []
    prompt = str(column(row, "prompt", "question", *english))
    gold = str(column(row, "gold", "sql", "query", "answer"))
    name = str(column(row, "db", "db_id", "database")).strip()
    file = self._find(name)
    with contextlib.closing(Database(file, self._timeout)) as database:
      try:
        vacuous = database.run(gold).vacuous
      except QueryError as error:
        if self._skip_broken:
          return {}
        raise UsageError(
          f"Its gold query fails: {error} Correct it, or set the option skip_broken."
        ) from None
    if vacuous and not self._keep_empty:
      return {}
    return {"prompt": prompt, "gold": gold, "db": name, "file": file}

  def identity(self, task: Task) -> str:
    return f"{task['db']}: {task['prompt']}"

  def held_out(self, task: Task) -> bool | None:
    return task.get("held_out")

  def texts(self) -> Iterable[str]:
    return (_RULES, _HINT)

  def prompt_of(self, task: Task) -> str:
    return task["prompt"].strip()

  def reset(self, task: Task, seed: int) -> str:
    self.close()
    try:
      self._open = Database(task["file"], self._timeout)
    except UsageError as error:
      raise InfrastructureError(str(error)) from None
    self._gold, self._last, self._turn = task["gold"], "", 0
    self._described: set[str] = set()
    return f"{_RULES}\nTables: {self._tables()}\nQuestion: {task['prompt']}"

  def step(self, action: str) -> Step:
    self._turn += 1
    command = action.strip() if _SUBMIT.match(action.strip()) else unfenced(action)
    try:
      if match := _SUBMIT.fullmatch(command):
        return self._submit(unfenced(match[1]) or self._last)
      found = self._explore(command.rstrip("; \n"))
      return Step(truncate_end(found, self._max_chars), info={"answer": ""})
    except QueryError as error:
      text = truncate_end(f"Error: {error}", self._max_chars)
      return Step(text, info={"valid": False})

  def expert(self) -> str:
    if self._last == self._gold.strip().rstrip("; \n"):
      return "submit"
    spare = self.max_turns - self._turn - 2
    if spare > 0 and not self._show_columns:
      tables = {x.lower(): x for x in self._database.tables if x not in self._described}
      for word in tokens(self._gold):
        if table := tables.get(word.strip(_QUOTES).lower()):
          return f"DESCRIBE {table}"
    return self._gold if spare >= 0 else f"submit {self._gold}"

  def close(self) -> None:
    if self._open:
      self._open.close()
    self._open = None

  @property
  def _database(self) -> Database:
    assert self._open, "Call reset first."
    return self._open

  def _find(self, name: str) -> str:
    endings = (".sqlite", ".sqlite3", ".db")
    places = [*(f"{x}{end}" for x in (f"{name}/{name}", name) for end in endings), name]
    for file in (folder / x for folder in self._folders for x in places):
      if os.path.isfile(file):
        return str(file.resolve())
    known = [
      x.stem for f in self._folders for end in endings for x in f.glob(f"*/*{end}")
    ]
    hint = (
      f"Put {name}/{name}.sqlite or {name}.sqlite in a folder 'database' beside the "
      "task file, or name its folder in the option database_dir."
    )
    raise unknown("database", name, set(known) - {name}, hint)

  def _explore(self, command: str) -> str:
    words = tokens(command)
    if words == ["show", "tables"]:
      return self._tables()
    if match := _DESCRIBE.fullmatch(command):
      tables = {x.lower(): x for x in self._database.tables}
      if not (table := tables.get(match[1].strip(_QUOTES).lower())):
        raise QueryError(f"No such table. There are: {', '.join(tables.values())}")
      self._described.add(table)
      return ", ".join(" ".join(x).strip() for x in self._database.columns(table))
    if not words or words[0] not in ("select", "with", "values", "pragma"):
      raise QueryError(f"The database is read-only. {_HINT}")
    # Cleared first, so that `submit` after a failure does not send an older query.
    self._last = ""
    result = self._database.run(command)
    self._last = command
    return self._show(result)

  def _submit(self, query: str) -> Step:
    if not query:
      raise QueryError("Run a query that works, then submit.")
    try:
      right = self._database.matches(query, self._gold)
    except UsageError as error:
      raise InfrastructureError(str(error)) from None
    info = {"answer": query.rstrip("; \n")}
    return Step("Correct." if right else "Wrong.", float(right), True, info=info)

  def _tables(self) -> str:
    names = self._database.tables
    if self._show_columns:
      columns = ([x for x, _ in self._database.columns(table)] for table in names)
      names = [f"{t}({', '.join(x)})" for t, x in zip(names, columns, strict=True)]
    return truncate_end(", ".join(names), 4 * self._max_chars)

  def _show(self, result: Result) -> str:
    shown = [result.columns, *result.rows[: self._max_rows]]
    table = "\n".join(" | ".join(map(_cell, row)) for row in shown)
    count = f"\n({len(result.rows)} row{'s' * (len(result.rows) != 1)})"
    return truncate_end(table, self._max_chars - len(count)) + count


def _cell(value: Any) -> str:
  if isinstance(value, bytes):
    return f"<{len(value)} bytes>"
  text = "NULL" if value is None else " ".join(str(value).split())
  return truncate_end(text, _CELL_CHARS)


def _hash(name: str) -> bytes:
  return hashlib.sha256(name.encode()).digest()
