"""How do the online methods compare, on a small budget with the tiny model?

  python -m experiments.compare_algorithms --out=runs/compare

Trains each method on each environment with several seeds at once, and writes `table.md`
and `curves.png`. Finished runs are not trained again.
"""

import pathlib
from typing import Any

from absl import app, flags, logging

from arl_jax.config.methods import ONLINE
from arl_jax.run.training import curve
from experiments import runs

_TASKS: dict[str, dict[str, Any]] = {
  "guess": {},
  "frozenlake": {"size": 3, "max_turns": 3},
}
# Two updates a step. With one, every ratio is 1, and the clipping rules all coincide.
_COMMON = {
  "model.width": 32,
  "model.heads": 2,
  "model.kv_heads": 1,
  "rollout.groups": 8,
  "algo.minibatches": 2,
  "optim.learning_rate": 3e-3,
  "optim.schedule": "constant",
  "train.checkpoint_every": 0,
  "train.episodes_every": 0,
  "train.microbatch_tokens": 512,
}
_WINDOW = 20

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_METHODS = flags.DEFINE_list("methods", list(ONLINE), "Values of --algo.name.")
_ENVS = flags.DEFINE_list("envs", list(_TASKS), "Which of the two environments.")
_SEEDS = flags.DEFINE_integer("seeds", 5, "For each method and environment.", 2)
_STEPS = flags.DEFINE_integer("steps", 300, "Of 64 episodes each.", 1)


def _train(out: pathlib.Path, method: str, env: str) -> str:
  """A cell of the table."""
  overrides = _COMMON | {
    "workdir": out / f"{env}_{method}",
    "algo.name": method,
    "env.name": env,
    "env.options": _TASKS[env],
    "seeds": _SEEDS.value,
    "train.steps": _STEPS.value,
  }
  result = runs.evaluated("quickstart", overrides)
  return "{:.2f} ({:.2f} to {:.2f})".format(result["success"], *result["success_ci"])


def _draw(out: pathlib.Path) -> None:
  """A panel for each method, with a curve for each environment."""
  figure, panels = runs.panels(_METHODS.value, 5)
  for method, axes in panels.items():
    for colour, env in enumerate(_ENVS.value):
      lines = runs.log(out / f"{env}_{method}")
      success = [line["by_seed"]["success"] for line in lines]
      curve.band(axes, runs.thousands(lines), success, _WINDOW, f"C{colour}", env)
  figure.legend(*axes.get_legend_handles_labels(), loc="lower right")
  figure.suptitle(f"Mean of {_SEEDS.value} seeds, with its 95% interval")
  figure.savefig(out / "curves.png")


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1 or not set(_ENVS.value) <= set(_TASKS):
    raise app.UsageError(f"Give only flags; the environments are {list(_TASKS)}.")
  logging.set_verbosity(logging.WARNING)
  out, envs = pathlib.Path(_OUT.value), _ENVS.value
  rows = [[f"`{x}`", *(_train(out, x, env) for env in envs)] for x in _METHODS.value]
  runs.write_table(out, ["Method", *envs], rows)
  _draw(out)


if __name__ == "__main__":
  app.run(main)
