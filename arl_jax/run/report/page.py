"""Renders the report and writes it."""

import base64
import hashlib
import importlib.resources
import os
from collections.abc import Sequence

import jinja2
import plotly.offline
from etils import epath

from arl_jax.errors import UsageError
from arl_jax.run.report import charts, runs, samples, tables
from arl_jax.run.training import monitors

REPORT = "report.html"
EPISODE_BYTES = 16_000_000
"""The size limit on the episodes of all runs together."""


def write(
  workdirs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] = ""
) -> str:
  """Writes the report on one or more runs, and returns its path.

  It loads no weights and no environment. By default, `out` is `report.html` in the
  first run's folder.

  Raises:
    UsageError: A folder holds no run, or the file cannot be written.
  """
  if out and not os.fspath(out).lower().endswith((".html", ".htm")):
    raise UsageError(f"The report is an HTML file, and {out} is not. End it in .html.")
  found = runs.read(workdirs)
  path = epath.Path(out).expanduser() if out else found[0].folder.path / REPORT
  contents = _render(found).encode(errors="replace")
  try:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
  except OSError as error:
    raise UsageError(
      f"Cannot write {path}: {error.strerror}. Name another file in --out."
    ) from None
  return os.fspath(out) or os.path.join(str(found[0].folder), REPORT)


def _render(found: Sequence[runs.Run]) -> str:
  alarms = [monitors.scan(run.lines, run.config) for run in found]
  figures = charts.by_section(found, alarms)
  stored = [samples.gather(run, EPISODE_BYTES // len(found)) for run in found]
  browsed = [
    {
      "name": run.name,
      "groups": groups,
      "checkpoints": run.checkpoints,
      "epochs": run.config.algo.epochs,
      "keep": run.config.algo.keep,
      "ratio": run.config.algo.ratio,
    }
    for run, (groups, _) in zip(found, stored, strict=True)
    if groups
  ]
  scripts = [plotly.offline.get_plotlyjs(), _asset("charts.js"), _asset("episodes.js")]
  templates = jinja2.Environment(
    autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
  )
  templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
  return templates.from_string(_asset("page.html")).render(
    runs=found,
    overviews=[tables.overview(run) for run in found],
    settings=tables.settings(found),
    evaluations=tables.evaluations(found),
    alarms=[(run, x) for run, own in zip(found, alarms, strict=True) for x in own],
    windows=sorted({charts.window(run) for run in found}),
    points=charts.POINTS,
    figures=figures,
    browsed=browsed,
    notes=[(run, x) for run, (_, own) in zip(found, stored, strict=True) for x in own],
    style=_asset("page.css"),
    scripts=scripts,
    hashes=[
      base64.b64encode(hashlib.sha256(x.encode()).digest()).decode() for x in scripts
    ],
  )


def _asset(name: str) -> str:
  return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")
