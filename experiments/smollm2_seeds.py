"""How much of `smollm2_guess`'s result depends on the seed, and how much on the dtype?

  python -m experiments.smollm2_seeds --out=runs/smollm2_seeds

Trains and evaluates one run for each pair, prints a table and draws `curves.png`.
Finished runs are not trained again.
"""

import itertools
import pathlib

import numpy as np
from absl import app, flags, logging

from arl_jax.run.training import curve
from experiments import runs

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_DTYPES = flags.DEFINE_list("dtypes", ["float32", "bfloat16"], "Of --model.dtype.")
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "Values of --seed.")

_WINDOW = 5
_HEADER = ["Dtype", "Seed", "Success", "95% interval", "Largest `logprob_gap`"]


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.WARNING)
  out, rows = pathlib.Path(_OUT.value), []
  figure, panels = runs.panels(_DTYPES.value, 2)
  for dtype, seed in itertools.product(_DTYPES.value, _SEEDS.value):
    workdir = out / f"{dtype}_{seed}"
    overrides = {"workdir": workdir, "model.dtype": dtype, "seed": seed}
    result = runs.evaluated("smollm2_guess", overrides)
    lines, (low, high) = runs.log(workdir), result["success_ci"]
    gap = max(x["logprob_gap"] for x in lines)
    success = [f"{result['success']:.3f}", f"{low:.3f} to {high:.3f}"]
    rows.append([dtype, seed, *success, f"{gap:.0e}"])
    won = curve.running_mean(np.array([x["success"] for x in lines]), _WINDOW)
    panels[dtype].plot(runs.thousands(lines), won, label=f"seed {seed}")
    panels[dtype].legend(loc="lower right")
  runs.write_table(out, _HEADER, rows)
  figure.savefig(out / "curves.png")


if __name__ == "__main__":
  app.run(main)
