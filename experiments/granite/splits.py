"""Each recipe's training, validation and test tasks, as files.

A split depends on a hash of the question, or of its database, and never on a model.
"""

import hashlib
import json
import pathlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from arl_jax.data import load_tasks

Rows = list[dict[str, Any]]
Splits = tuple[Rows, Rows, Rows]

NAMES = "train", "validation", "test"
_CLAUSES = re.compile(r"\b(?:select|join)\b", re.IGNORECASE)


def by_hash(rows: Iterable[Any], column: str, validation: int, test: int) -> Splits:
  """Holds out the rows of so many distinct values of a column.

  >>> rows = [{"db": x} for x in "aabccd"]
  >>> ["".join(x["db"] for x in part) for part in by_hash(rows, "db", 1, 2)]
  ['aa', 'b', 'ccd']
  """
  keyed = [(hashlib.sha256(str(x[column]).encode()).digest(), dict(x)) for x in rows]
  rank = {x: i for i, x in enumerate(sorted({x for x, _ in keyed}))}

  def between(start: int, stop: int) -> Rows:
    return [row for key, row in keyed if start <= rank[key] < stop]

  held = test + validation
  return between(held, len(rank)), between(test, held), between(0, test)


def spider(data: pathlib.Path) -> Splits:
  """By database, so that no test schema has been trained on.

  Training keeps the queries with no join and no subquery, since the untrained model
  almost never gets the others right. Validation and test keep all kinds.
  """
  rows = load_tasks(data / "spider/dev.json.gz")
  kept = ({x: row[x] for x in ("db_id", "question", "query")} for row in rows)
  train, *held_out = by_hash(kept, "db_id", 2, 5)
  simple = [x for x in train if len(_CLAUSES.findall(x["query"])) == 1]
  return simple, held_out[0], held_out[1]


def bfcl(data: pathlib.Path) -> Splits:
  """The requests that need several calls."""
  name = "BFCL_v4_parallel.json"
  answers = {x["id"]: dict(x) for x in load_tasks(data / "bfcl/possible_answer" / name)}
  rows = ({**x, **answers[x["id"]]} for x in load_tasks(data / "bfcl" / name))
  return by_hash(rows, "question", 20, 100)


def written(
  split: Callable[[pathlib.Path], Splits], data: pathlib.Path, folder: pathlib.Path
) -> dict[str, str]:
  """Writes the splits into a folder, and gives their paths by name."""
  folder.mkdir(parents=True, exist_ok=True)
  paths = {name: folder / f"{name}.jsonl" for name in NAMES}
  for path, rows in zip(paths.values(), split(data), strict=True):
    path.write_text("".join(json.dumps(x) + "\n" for x in rows))
  return {name: str(x) for name, x in paths.items()}
