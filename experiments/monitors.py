"""Do the monitors go off on a reward that can be exploited, and only there?

  python -m experiments.monitors --out=runs/monitors

Trains the quick start as it is, and with a reward that pays more for using all four
turns than for finding the number. Prints which monitors went off, and draws
`curves.png`.
"""

import pathlib

import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure

import arl_jax
from arl_jax.run.training import curve, monitors
from experiments import runs

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)

_ARMS = {
  "quickstart": {},
  "exploitable": {"reward.valid_action": 8, "train.steps": 150},
}
_WINDOW = 10


def main(_: list[str]) -> None:
  """Runs the experiment."""
  logging.set_verbosity(logging.WARNING)
  out, rows = pathlib.Path(_OUT.value), []
  figure = Figure(figsize=(10, 4.4), dpi=100, layout="constrained")
  names = "return", "success", "entropy", "repeated"
  grid = figure.subplots(len(_ARMS), len(names))
  for panels, (arm, overrides) in zip(grid, _ARMS.items(), strict=True):
    config = arl_jax.load_config("quickstart", {"workdir": out / arm, **overrides})
    arl_jax.train(config)
    lines = runs.log(out / arm)
    alarms = monitors.scan(lines, config)
    cells = []
    for axes, name in zip(panels, names, strict=True):
      mean = curve.running_mean(np.array([line[name] for line in lines]), _WINDOW)
      cells.append(f"{mean[_WINDOW - 1]:.2f} to {mean[-1]:.2f}")
      axes.plot(np.arange(len(mean)) + 1, mean)
      axes.set(title=f"{arm}: {name}", xlabel="Step")
      for alarm in alarms:
        axes.axvline(alarm.step, color="C3", lw=1, ls=":")
    fired = ", ".join(f"`{x.name}` ({x.step})" for x in alarms)
    rows.append([arm, str(len(lines)), *cells, fired or "none"])
  figure.suptitle(f"Means of {_WINDOW} steps. A dotted line is an alarm.")
  figure.savefig(out / "curves.png")
  header = ["Run", "Steps", *map(str.capitalize, names), "Alarms (step)"]
  runs.write_table(out, header, rows)


if __name__ == "__main__":
  app.run(main)
