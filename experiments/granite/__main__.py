"""Does RL teach Granite 4.0 350M real agent tasks, with free replies?

  python -m experiments.granite --out=runs/granite --data=DATA

Trains each recipe, and plays the same held-out tasks before and after, greedily and at
temperature 1. It writes `table.md`, `curves.png` and every held-out episode. Run again,
it goes on where it stopped. docs/reference/results.md lists the files in DATA.
"""

import functools
import json
import pathlib
import zlib
from typing import Any

import numpy as np
from absl import app, flags, logging

import arl_jax
from arl_jax.run.evaluating import intervals, subjects
from arl_jax.run.storage.folder import differences
from arl_jax.run.training import curve
from experiments import runs
from experiments.granite import playing, splits
from experiments.granite.playing import Episode
from experiments.granite.recipes import RECIPES

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_DATA = flags.DEFINE_string("data", None, "The datasets' folder.", required=True)
_RECIPES = flags.DEFINE_list("recipes", [*RECIPES], "Which to run.")
_SEEDS = flags.DEFINE_list("seeds", ["0"], "The seeds of training.")
_SPLIT = flags.DEFINE_enum("split", "test", splits.NAMES[1:], "Tune on validation.")
_TASKS = flags.DEFINE_integer("tasks", 128, "The most held-out tasks.", lower_bound=2)

_TEMPERATURES = {"greedy": 0, "sampled": 1}
_DEFAULTS, _WINDOW = arl_jax.Config(), 3
_HEADER = [
  *("Recipe", "Seed", "Tokens", "Minutes", "Tasks", "Decoding", "Before", "After"),
  *("Paired gain (95%)", "Gain, graded leniently"),
]


def _check_unchanged(out: pathlib.Path, preset: str, paths: dict[str, str]) -> None:
  """Refuses a folder whose results are of other settings or other tasks."""
  own = {x: str(y) for x, y, _ in differences(arl_jax.load_config(preset), _DEFAULTS)}
  own |= {x: str(zlib.crc32(pathlib.Path(y).read_bytes())) for x, y in paths.items()}
  if not (path := out / "recipe.json").exists():
    path.write_text(json.dumps(own, indent=1))
  if changed := {x for x, _ in own.items() ^ json.loads(path.read_text()).items()}:
    raise app.UsageError(
      f"{out} has results from before a change to {', '.join(sorted(changed))}. "
      "Remove it, or choose another --out."
    )


def _trained(config: arl_jax.Config) -> list[dict[str, Any]]:
  """The metrics of the finished run."""
  folder = pathlib.Path(config.workdir)
  if not (folder / "checkpoints" / str(config.train.steps)).exists():
    for earlier in folder.parent.glob(f"*/*/{folder.name}_step*.json"):
      earlier.unlink()
    arl_jax.train(config)
  return runs.log(folder)


def _before(preset: str, settings: dict[str, Any]) -> subjects.Subject:
  return subjects.untrained(arl_jax.load_config(preset, settings))


def _after(workdir: pathlib.Path, settings: dict[str, Any]) -> subjects.Subject:
  return subjects.of_run(subjects.open_run(workdir, settings))


def _gain(before: list[bool], after: list[bool]) -> str:
  first, last = (np.array(x, bool)[None, :, None] for x in (before, after))
  low, high = intervals.of_difference(last, first)
  return f"{last.mean() - first.mean():+.2f} ({low:+.2f} to {high:+.2f})"


def _compared(name: str, before: list[Episode], after: list[Episode]) -> list[str]:
  if [x["task"] for x in before] != [x["task"] for x in after]:
    raise app.UsageError(f"The stored episodes of {name} differ in their tasks.")
  won = [[x["success"] for x in side] for side in (before, after)]
  forgiven = [
    [x["success"] or RECIPES[name].forgiven(x) for x in side]
    for side in (before, after)
  ]
  return [*(f"{np.mean(x):.2f}" for x in won), _gain(*won), _gain(*forgiven)]


def _rows(
  out: pathlib.Path, name: str, seed: int, data: pathlib.Path, paths: dict[str, str]
) -> list[list[str]]:
  settings = {"tasks.path": paths["train"], "tasks.test_path": paths["validation"]}
  settings |= RECIPES[name].settings(data)
  preset = f"granite_{name}"
  workdir, rows = out / f"seed{seed}", []
  own = {"workdir": workdir, "seed": seed}
  config = arl_jax.load_config(preset, settings | own)
  lines = _trained(config)
  tokens = sum(x["context_tokens"] for x in lines)
  minutes = sum(x["step_seconds"] for x in lines) / 60
  for decoding, temperature in _TEMPERATURES.items():
    test = {"tasks.test_path": paths[_SPLIT.value], "eval.episodes": _TASKS.value}
    test["eval.temperature"] = temperature
    folder = out / f"{_SPLIT.value}{_TASKS.value}" / decoding
    before = playing.episodes(
      folder / "before.json", functools.partial(_before, preset, settings | test)
    )
    after = playing.episodes(
      folder / f"seed{seed}_step{len(lines)}.json",
      functools.partial(_after, workdir, test),
    )
    about = [f"`{preset}`", str(seed), f"{tokens:,.0f}", f"{minutes:.0f}"]
    about += [f"{len(after)} {_SPLIT.value}", decoding]
    rows.append([*about, *_compared(name, before, after)])
  return rows


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1 or {*_RECIPES.value} - {*RECIPES}:
    raise app.UsageError(f"Give only flags, and --recipes among {', '.join(RECIPES)}.")
  logging.set_verbosity(logging.WARNING)
  out, rows = pathlib.Path(_OUT.value).resolve(), []
  data = pathlib.Path(_DATA.value).resolve()
  figure, panels = runs.panels(_RECIPES.value, 2)
  for name, axes in panels.items():
    paths = splits.written(RECIPES[name].split, data, out / name / "tasks")
    _check_unchanged(out / name, f"granite_{name}", paths)
    for seed in map(int, _SEEDS.value):
      rows += _rows(out / name, name, seed, data, paths)
      lines = runs.log(out / name / f"seed{seed}")
      success = np.array([x["success"] for x in lines])
      axes.plot(runs.thousands(lines), curve.running_mean(success, _WINDOW))
  runs.write_table(out, _HEADER, rows)
  figure.savefig(out / "curves.png")


if __name__ == "__main__":
  app.run(main)
