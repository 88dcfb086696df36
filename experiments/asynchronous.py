"""Does an asynchronous run learn as fast as a plain one, and treat slow tasks fairly?

  python -m experiments.asynchronous --out=runs/asynchronous

Trains `hosted_guess` plainly, and with `eager` and `rollout.ahead=2` under the sleeps
of `slow_tools`, scaled down. Only every other task has the long sleeps. A run goes on
past the preset's steps until it reaches the target.
"""

import pathlib
from typing import Any

import numpy as np
from absl import app, flags, logging

import arl_jax
from arl_jax.trajectory import Trajectory
from experiments import runs

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_SEEDS = flags.DEFINE_integer("seeds", 3, "Runs of each kind.", lower_bound=1)
_SCALE = flags.DEFINE_float("scale", 0.05, "Of the sleeps.", lower_bound=0)

_TARGET, _WINDOW, _STEPS = 0.98, 10, range(600, 1801, 300)
_ASYNCHRONOUS = {"rollout.schedule": "eager", "rollout.ahead": 2}


class SlowShare(arl_jax.StepHook):
  """Logs the share of each step's groups that played a slow task."""

  def before_advantages(
    self, context: arl_jax.HookContext, trajectory: Trajectory
  ) -> Trajectory:
    context.metrics["slow_share"] = (trajectory.episodes.task_seed[:, 0] % 2).mean()
    return trajectory


def _row(name: str, seed: int, settings: dict[str, Any]) -> list[str]:
  workdir = pathlib.Path(_OUT.value, f"{name}_{seed}")
  common = {
    "env.name": "benchmarks.sleepy:SlowGuess",
    "train.hooks": f"{__name__}:SlowShare",
    "train.episodes_every": 0,
  }
  overrides = common | settings | {"workdir": workdir, "seed": seed}
  for steps in _STEPS:
    more = overrides | {"train.steps": steps}
    result = runs.evaluated("hosted_guess", more, f"result_{steps}")
    lines = runs.log(workdir)[:steps]
    success, slow, stale = (
      np.array([line[x] for line in lines])
      for x in ("success", "slow_share", "staleness")
    )
    smooth = np.convolve(success, np.ones(_WINDOW) / _WINDOW, "valid")
    if len(reached := runs.thousands(lines)[_WINDOW - 1 :][smooth >= _TARGET]):
      break
  episodes = f"{reached[0]:.1f}" if len(reached) else "never"
  figures = f"{result['success']:.3f}", f"{slow.mean():.3f}", str(stale.max())
  return [name, str(seed), episodes, *figures]


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.WARNING)
  kinds = {"plain": {}, "eager": _ASYNCHRONOUS | {"env.options.scale": _SCALE.value}}
  rows = [_row(x, seed, y) for x, y in kinds.items() for seed in range(_SEEDS.value)]
  header = ["Run", "Seed", f"Thousands of episodes to {_TARGET}", "Test success"]
  header += ["Share of slow tasks", "Most staleness"]
  runs.write_table(pathlib.Path(_OUT.value), header, rows)


if __name__ == "__main__":
  app.run(main)
