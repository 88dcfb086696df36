"""Training runs as steps of an experiment, which can be stopped and taken up again."""

import json
import pathlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from absl import app
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import arl_jax
from arl_jax.run.evaluating import intervals


def evaluated(
  preset: str, overrides: Mapping[str, Any], name: str = "result"
) -> dict[str, Any]:
  """Trains and evaluates, unless the folder has a result of this name for that."""
  config = arl_jax.load_config(preset, overrides)
  path = pathlib.Path(config.workdir, f"{name}.json")
  asked = repr(arl_jax.load_config(preset, {**overrides, "workdir": ""}))
  if not path.exists() or json.loads(path.read_text())["config"] != asked:
    started = time.monotonic()
    arl_jax.train(config)
    result = {"train_seconds": time.monotonic() - started}
    result |= arl_jax.evaluate(config.workdir)
    if result["step"] != config.train.steps:
      raise app.UsageError(f"{config.workdir} has trained too far. Remove it.")
    path.write_text(json.dumps(result | {"config": asked}))
    jax.clear_caches()  # Or every run's programs would stay in memory.
  return json.loads(path.read_text())


def by_seed(result: Mapping[str, Any], name: str) -> np.ndarray:
  """One figure of an evaluation, for each seed."""
  return np.array([x[name] for x in result.get("by_seed", [result])])


def mean(values: np.ndarray, digits: int = 2) -> str:
  """A cell of a table: the mean, with its 95% interval if there are several."""
  if len(values) == 1:
    return f"{values[0]:.{digits}f}"
  half = intervals.of_mean(values)[1] - values.mean()
  return f"{values.mean():.{digits}f} ± {half:.{digits}f}"


def log(workdir: pathlib.Path) -> list[dict[str, Any]]:
  """A run's metrics."""
  return list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()))


def panels(titles: Sequence[str], columns: int) -> tuple[Figure, dict[str, Axes]]:
  """Empty plots of success against episodes, by title."""
  columns = min(columns, len(titles))
  rows = -(-len(titles) // columns)
  figure = Figure(figsize=(11, 2.2 * rows + 0.6), dpi=100, layout="constrained")
  made = {x: figure.add_subplot(rows, columns, i + 1) for i, x in enumerate(titles)}
  for title, axes in made.items():
    axes.set(title=title, ylim=(0, 1))
    axes.grid(alpha=0.3)
  figure.supxlabel("Thousands of episodes played")
  figure.supylabel("Training success")
  return figure, made


def thousands(lines: Sequence[Mapping[str, Any]]) -> np.ndarray:
  """The episodes played up to each line of a log, in thousands."""
  return np.cumsum([line["episodes"] for line in lines]) / 1000


def write_table(
  out: pathlib.Path, header: Sequence[str], rows: list[list[str]]
) -> None:
  """Prints a Markdown table, and keeps it as `table.md`."""
  lines = [header, ["---"] * len(header), *rows]
  table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
  (out / "table.md").write_text(table)
  print(table)
