"""Reads a file of tasks."""

import gzip
import json
import pathlib
from collections.abc import Mapping
from typing import Any


class Row(dict[str, Any]):
  """A task as its file has it.

  Attributes:
    where: Its place in the file, for messages.
  """

  where = ""


def load_tasks(path: str, columns: Mapping[str, str] | None = None) -> list[Row]:
  """The tasks in a JSON or JSON Lines file."""
  data = pathlib.Path(path).read_bytes()
  text = (gzip.decompress(data) if str(path).endswith(".gz") else data).decode()
  lines = [x for x in text.split("\n") if x.strip()]
  values = json.loads(text) if text.startswith("[") else map(json.loads, lines)
  rows = [Row(x, **{k: x[v] for k, v in (columns or {}).items()}) for x in values]
  for i, row in enumerate(rows, 1):
    row.where = f"{path}, line {i}"
  return rows
