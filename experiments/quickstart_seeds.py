"""Does the quick start learn with every seed, and with each method?

  python -m experiments.quickstart_seeds --out=runs/seeds

Trains and evaluates one run for each pair, prints a table and draws `curves.png`.
Finished runs are not trained again.
"""

import pathlib

import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure

from arl_jax.config.methods import ONLINE
from experiments import runs

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_METHODS = flags.DEFINE_list("methods", ["grpo"], "Values of --algo.name, or all.")
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "Values of --seed.")

_WINDOW = 10
_WITHOUT_REPLIES = 4 / 9


def main(_: list[str]) -> None:
  """Runs the experiment."""
  logging.set_verbosity(logging.WARNING)
  out = pathlib.Path(_OUT.value)
  figure = Figure(figsize=(6, 3.4), dpi=110, layout="constrained")
  axes = figure.subplots()
  rows = []
  methods = list(ONLINE) if _METHODS.value == ["all"] else _METHODS.value
  for colour, method in enumerate(methods):
    for seed in _SEEDS.value:
      workdir = out / f"{method}_{seed}"
      overrides = {"workdir": workdir, "algo.name": method, "seed": seed}
      result = runs.evaluated("quickstart", overrides)
      low, high = result["success_ci"]
      rows.append(
        [method, seed, f"{result['success']:.3f}", f"{low:.3f} to {high:.3f}"]
      )
      success = [line["success"] for line in runs.log(workdir)]
      mean = np.convolve(success, np.ones(_WINDOW) / _WINDOW, "valid")
      label = method if seed == _SEEDS.value[0] else None
      axes.plot(np.arange(len(mean)) + _WINDOW, mean, f"C{colour}", lw=1, label=label)
  axes.axhline(_WITHOUT_REPLIES, color="grey", ls=":", label="best without the replies")
  axes.set(xlabel="Step", ylabel=f"Success, mean of {_WINDOW} steps", ylim=(0, 1.02))
  axes.set_title("The quick start, one line a seed")
  axes.legend(loc="lower right")
  figure.savefig(out / "curves.png")
  runs.write_table(out, ["Method", "Seed", "Success", "95% interval"], rows)


if __name__ == "__main__":
  app.run(main)
