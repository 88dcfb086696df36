"""Does RL help a pretrained model on held-out tasks of a real simulator?

  python -m experiments.real_tasks --out=runs/real_tasks

Evaluates each preset on the same tasks before and after RL, and writes `table.md` and
`curves.png`. Finished runs are not trained again.
"""

import pathlib

import numpy as np
from absl import app, flags, logging

from arl_jax.run.evaluating import intervals
from arl_jax.run.training import curve
from experiments import runs

_WINDOW = 5

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_PRESETS = flags.DEFINE_list("presets", ["miniwob", "coq"], "Which to run.")


def _row(out: pathlib.Path, preset: str) -> list[str]:
  overrides = {"workdir": out / preset}
  before = runs.evaluated(preset, overrides | {"train.steps": 0}, "before")
  after = runs.evaluated(preset, overrides, "after")
  gains = np.array([*after["won"]], int) - np.array([*before["won"]], int)
  return [
    f"`{preset}`",
    str(len(gains)),
    f"{before['success']:.3f}",
    f"{after['success']:.3f}",
    "{:.3f} ({:.3f} to {:.3f})".format(gains.mean(), *intervals.of_mean(gains)),
    f"{(before['train_seconds'] + after['train_seconds']) / 60:.0f}",
  ]


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.WARNING)
  out = pathlib.Path(_OUT.value)
  header = ["Preset", "Test tasks", "Before RL", "After RL", "Paired gain (95%)"]
  rows = [_row(out, preset) for preset in _PRESETS.value]
  runs.write_table(out, [*header, "Minutes of training"], rows)
  figure, panels = runs.panels(_PRESETS.value, 2)
  for preset, axes in panels.items():
    lines = runs.log(out / preset)
    success = np.array([line["success"] for line in lines])
    axes.plot(runs.thousands(lines), curve.running_mean(success, _WINDOW))
  figure.savefig(out / "curves.png")


if __name__ == "__main__":
  app.run(main)
