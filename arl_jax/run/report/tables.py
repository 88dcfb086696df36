"""The report's tables: the runs, their settings and their evaluations."""

import json
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from arl_jax.config import root as configs
from arl_jax.run.report.runs import Run
from arl_jax.run.storage import metrics

Table = dict[str, list[str]]
"""For each row's name, a cell for each run."""

_RECENT = 10  # Steps.
_LONGEST_CELL = 400
# Hidden keys of `eval.json`. Of the config sections, `changed` shows what matters.
_RAW = ("format_version", "by_seed", "won", *configs.SECTIONS.keys() - {"tasks"})


def overview(run: Run) -> dict[str, str]:
  """A run's row in the overview table."""
  config, name = run.config, metrics.headline(run.config)
  recent = [x[name] for x in run.lines[-_RECENT:] if x.get(name) is not None]
  done, planned = run.lines[-1]["step"] if run.lines else 0, config.train.steps
  scored = "success" if "success" in run.result else "loss"
  tested = dict(_metrics(run.result)).get(scored)
  if tested and run.result.get("step", done) != done:
    tested += f" at step {run.result['step']}"
  if tested and (run.result.get("changed") or run.result.get("choose", "all") != "all"):
    tested += ", under other conditions"
  mean = f"{name} {_cell(statistics.fmean(recent))}" if recent else ""
  return {
    "Task": os.path.basename(config.data.path or config.env.name),
    "Model": os.path.basename(config.model.name),
    "Method": config.algo.name,
    "Seeds": str(config.seeds),
    "Steps": f"{done:,}" + f" of {planned:,}" * (done < planned),
    f"Last {_RECENT} steps": mean,
    "Evaluation": f"{scored} {tested}" if tested else "",
  }


def settings(runs: Sequence[Run]) -> Table:
  """Every setting but the folder."""
  each = [configs.flatten(run.config) for run in runs]
  return {name: [_text(x[name]) for x in each] for name in each[0] if name != "workdir"}


def evaluations(runs: Sequence[Run]) -> Table:
  """The results in the runs' `eval.json`."""
  each = [dict(_metrics(run.result)) for run in runs]
  names = [name for own in each for name, text in own.items() if text]
  return {name: [x.get(name, "") for x in each] for name in names}


def _metrics(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
  """Each metric with its interval. Long lists, such as per-task ones, are left out."""
  for name, value in result.items():
    if name in _RAW or (name.endswith("_ci") and name[:-3] in result):
      continue
    if len(text := _cell(value)) <= _LONGEST_CELL:
      if isinstance(ends := result.get(f"{name}_ci"), list):
        text += f" ({' to '.join(map(_cell, ends))})"
      yield name, text


def _cell(value: Any) -> str:
  if isinstance(value, dict):
    parts = [x for x in _metrics(value) if x[1] and (x[1] != "0" or _has_zero(x[0]))]
    return ", ".join(f"{'k=' * name.isdigit()}{name}: {text}" for name, text in parts)
  if isinstance(value, float):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
  return "" if value is None else _text(value)


def _has_zero(name: str) -> bool:
  """Whether a 0 is shown: yes for pass@k or a setting, no for a count."""
  return name.isdigit() or "." in name


def _text(value: Any) -> str:
  if isinstance(value, str):
    return value
  return json.dumps(value, ensure_ascii=False, default=str)
