"""How much of the way from random play to the expert does a tiny model learn?

  python -m experiments.environments --out=runs/environments

Runs each environment's preset, evaluates it on held-out tasks before and after RL, and
writes `table.md` and `curves.png`. Finished runs are not trained again.
"""

import math
import pathlib
import statistics

import jax
import numpy as np
from absl import app, flags, logging

import arl_jax
from arl_jax.envs import scripted
from arl_jax.run import build
from arl_jax.run.training import curve
from experiments import runs

_PRESETS = (
  *("sokoban", "sokoban_scratch", "frozenlake", "crafting", "household", "shop"),
  *("calculator", "lookup", "recall", "countdown", "mastermind"),
)
_SCRIPTED_EPISODES = 1000
_WINDOW = 10

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_CHOSEN = flags.DEFINE_list("presets", list(_PRESETS), "Which to run.")


def _row(out: pathlib.Path, preset: str) -> list[str]:
  config, overrides = arl_jax.load_config(preset), {"workdir": out / preset}
  start = runs.evaluated(preset, overrides | {"train.steps": 0}, "before")
  result = runs.evaluated(preset, overrides, "after")
  before, after = start["success"], result["success"]
  env, count = build.environment(config).env, config.eval.episodes
  game = scripted.Game(env, _SCRIPTED_EPISODES, test=True)
  random, expert = (
    statistics.fmean(x.success for x in game.play(player, jax.random.key(0)))
    for player in (None, env.expert)
  )
  # As if the two evaluations were independent, which overstates the interval.
  margin = 1.96 * math.sqrt(sum(p * (1 - p) for p in (before, after)) / count)
  seconds = start["train_seconds"] + result["train_seconds"]
  return [
    f"`{preset}`",
    *(f"{x:.3f}" for x in (random, expert, before)),
    "{:.3f} ({:.3f} to {:.3f})".format(after, *result["success_ci"]),
    f"{after - before:.3f} ± {margin:.3f}",
    f"{(after - random) / (expert - random):.0%}",
    f"{seconds / 60:.1f}",
  ]


def _draw(out: pathlib.Path) -> None:
  figure, panels = runs.panels(_CHOSEN.value, 4)
  for preset, axes in panels.items():
    lines = runs.log(out / preset)
    success = np.array([line["success"] for line in lines])
    axes.plot(runs.thousands(lines), curve.running_mean(success, _WINDOW))
  figure.suptitle("RL, after any demonstrations")
  figure.savefig(out / "curves.png")


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.WARNING)
  out = pathlib.Path(_OUT.value)
  header = ["Preset", "Random", "Expert", "Before RL", "After RL", "Gain from RL"]
  rows = [_row(out, preset) for preset in _CHOSEN.value]
  runs.write_table(out, [*header, "Gap closed", "Minutes"], rows)
  _draw(out)


if __name__ == "__main__":
  app.run(main)
