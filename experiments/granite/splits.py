"""Each recipe's training, validation and test tasks, as files.

A split depends on a hash of the question, or of its database, and never on a model.
"""

import dataclasses
import hashlib
import json
import pathlib
import re
import tarfile
from collections.abc import Callable, Iterable
from typing import Any

from arl_jax.data import load_tasks

Rows = list[dict[str, Any]]
Splits = tuple[Rows, Rows, Rows]

NAMES = "train", "validation", "test"
_CLAUSES = re.compile(r"\b(?:select|join)\b", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Games:
  """An archive of ALFWorld's games, and the name of each split's folder in it."""

  archive: pathlib.Path
  folders: tuple[str, str, str]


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


def gsm8k(data: pathlib.Path) -> Splits:
  """The published test split, and 200 of the training problems for validation.

  Training keeps the problems whose solution has two lines, which are the
  shortest. Validation and test keep all kinds.
  """
  rows = load_tasks(data / "gsm8k/train.jsonl")
  train, validation, _ = by_hash(rows, "question", 200, 0)
  short = [x for x in train if x["answer"].count("\n") == 2]
  return short, validation, [dict(x) for x in load_tasks(data / "gsm8k/test.jsonl")]


def _answered(data: pathlib.Path, category: str) -> Rows:
  name = f"BFCL_v4_{category}.json"
  answers = {x["id"]: dict(x) for x in load_tasks(data / "bfcl/possible_answer" / name)}
  return [{**x, **answers[x["id"]]} for x in load_tasks(data / "bfcl" / name)]


def bfcl(data: pathlib.Path) -> Splits:
  """The requests that need several calls."""
  return by_hash(_answered(data, "parallel"), "question", 20, 100)


def bfcl_simple(data: pathlib.Path) -> Splits:
  """The requests that need one call, by the function's name."""
  rows = _answered(data, "simple_python")
  return by_hash(({"name": x["function"][0]["name"]} | x for x in rows), "name", 30, 90)


def alfworld(data: pathlib.Path) -> Games:
  """Three published splits of games. The test's rooms are in neither of the others."""
  return Games(
    data / "alfworld/games.tar.xz", ("valid_train", "valid_seen", "valid_unseen")
  )


def written(
  split: Callable[[pathlib.Path], Splits | Games],
  data: pathlib.Path,
  folder: pathlib.Path,
) -> dict[str, str]:
  """Writes the splits into a folder, and gives their paths by name."""
  folder.mkdir(parents=True, exist_ok=True)
  if isinstance(parts := split(data), Games):
    with tarfile.open(parts.archive, "r|xz") as archive:
      archive.extractall(folder, filter="data")
    paths = [folder / "json_2.1.1" / x for x in parts.folders]
  else:
    paths = [folder / f"{name}.jsonl" for name in NAMES]
    for path, rows in zip(paths, parts, strict=True):
      path.write_text("".join(json.dumps(x) + "\n" for x in rows))
  return dict(zip(NAMES, map(str, paths), strict=True))
