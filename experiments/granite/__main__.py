"""Does RL teach Granite 4.0 350M real agent tasks?

  python -m experiments.granite --out=runs/granite --data=DATA

Trains each recipe, and plays the same held-out tasks before and after, greedily and at
temperature 1. It writes `table.md`, `curves.png` and every held-out episode. Run again,
it goes on where it stopped. With a supervised start, "before" is the model after it,
and the tokens and minutes are RL's alone. docs/reference/results.md lists the files in
DATA.
"""

import pathlib
from typing import Any

import numpy as np
from absl import app, flags, logging

from arl_jax.run.evaluating import intervals
from arl_jax.run.training import curve
from experiments import runs
from experiments.granite import trials
from experiments.granite.playing import Episode
from experiments.granite.recipes import RECIPES

_RECIPES = flags.DEFINE_list("recipes", [*RECIPES], "Which to run.")
_SEEDS = flags.DEFINE_list("seeds", [], "The seeds of training, if not the recipes'.")

_WINDOW = 3
_HEADER = [
  *("Recipe", "Seed", "Tokens", "Minutes", "Tasks", "Decoding", "Before", "After"),
  *("Paired gain (95%)", "Gain, graded leniently"),
]


def _gain(before: list[bool], after: list[bool]) -> str:
  first, last = (np.array(x, bool)[None, :, None] for x in (before, after))
  low, high = intervals.of_difference(last, first)
  return f"{last.mean() - first.mean():+.2f} ({low:+.2f} to {high:+.2f})"


def _compared(
  trial: trials.Trial, before: list[Episode], after: list[Episode]
) -> list[str]:
  if [x["task"] for x in before] != [x["task"] for x in after]:
    raise app.UsageError(f"The episodes in {trial.episodes} differ in their tasks.")
  won = [[x["success"] for x in side] for side in (before, after)]
  lenient = ""
  if forgiven := trial.recipe.forgiven:
    lenient = _gain(
      *([x["success"] or forgiven(x) for x in y] for y in (before, after))
    )
  return [*(f"{np.mean(x):.2f}" for x in won), _gain(*won), lenient]


def _rows(
  trial: trials.Trial, seed: int, lines: list[dict[str, Any]]
) -> list[list[str]]:
  rows = []
  tokens = sum(x["context_tokens"] for x in lines)
  minutes = sum(x["step_seconds"] for x in lines) / 60
  for decoding in trials.TEMPERATURES:
    before = trial.before(seed, decoding)
    after = trial.of_run(f"seed{seed}", len(lines), decoding)
    about = [f"`{trial.preset}`", str(seed), f"{tokens:,.0f}", f"{minutes:.0f}"]
    about += [f"{len(after)} {trials.SPLIT.value}", decoding]
    rows.append([*about, *_compared(trial, before, after)])
  return rows


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1 or {*_RECIPES.value} - {*RECIPES}:
    raise app.UsageError(f"Give only flags, and --recipes among {', '.join(RECIPES)}.")
  logging.set_verbosity(logging.WARNING)
  out, rows = pathlib.Path(trials.OUT.value), []
  figure, panels = runs.panels(_RECIPES.value, 2)
  for name, axes in panels.items():
    trial = trials.Trial(name)
    for seed in map(int, _SEEDS.value or range(trial.recipe.seeds)):
      lines = trial.trained(seed)
      rows += _rows(trial, seed, lines)
      success = np.array([x["success"] for x in lines])
      axes.plot(runs.thousands(lines), curve.running_mean(success, _WINDOW))
  runs.write_table(out, _HEADER, rows)
  figure.savefig(out / "curves.png")


if __name__ == "__main__":
  app.run(main)
