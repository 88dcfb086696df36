"""Reads the runs for a report. They may still be training."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from arl_jax.config.root import Config
from arl_jax.errors import UsageError
from arl_jax.run.evaluating import evaluation
from arl_jax.run.storage import metrics
from arl_jax.run.storage.checkpoints import Checkpoints
from arl_jax.run.storage.folder import CHECKPOINTS, RunFolder

# A colour-blind-safe palette, as far as eight colours can be.
_COLOURS = (
  *("#0072b2", "#d55e00", "#009e73", "#cc79a7"),
  *("#e69f00", "#56b4e9", "#5d3a9b", "#555555"),
)


class Run(NamedTuple):
  """A run, without its episodes.

  Attributes:
    name: The part of its path that differs from the other runs' paths.
    lines: The lines of its `metrics.jsonl`.
    result: Its `eval.json`; empty if it has none.
    checkpoints: The steps of its checkpoints, in order.
  """

  name: str
  colour: str
  folder: RunFolder
  config: Config
  lines: list[metrics.Line]
  result: dict[str, Any]
  checkpoints: list[int]


def read(workdirs: Sequence[str | os.PathLike[str]]) -> list[Run]:
  """The runs in these folders, each once."""
  if not workdirs:
    raise UsageError("Name a run's folder, as in --workdir=runs/a.")
  folders = {str(x.path): x for x in map(RunFolder, workdirs)}
  shared = os.path.commonpath([os.path.abspath(os.path.dirname(x)) for x in folders])
  return [
    Run(
      os.path.relpath(path, shared),
      _COLOURS[i % len(_COLOURS)],
      folder,
      folder.config({}),
      metrics.read(folder),
      _result(folder),
      Checkpoints(folder.path / CHECKPOINTS).steps,
    )
    for i, (path, folder) in enumerate(folders.items())
  ]


def _result(folder: RunFolder) -> dict[str, Any]:
  try:
    result = json.loads((folder.local / evaluation.RESULT).read_bytes())
  except FileNotFoundError:
    return {}
  except (OSError, ValueError):
    result = None
  if not isinstance(result, dict):
    raise UsageError(
      f"{folder}/{evaluation.RESULT} is damaged. Remove it, or write it again with "
      f"`arl-jax eval --workdir={folder}`."
    )
  return result
