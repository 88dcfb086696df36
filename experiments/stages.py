"""What does each stage before RL change in SmolLM2-135M, on held-out tasks or examples?

  python -m experiments.stages --out=runs/stages

Writes the example files, evaluates each `smollm2_STAGE` preset before and after its
training, and writes `table.md`. Finished runs are not trained again.
"""

import pathlib
from typing import Any

from absl import app, flags, logging

import arl_jax
from experiments import episode_files, runs

# The figures to show. A stage that needs another's run comes after it.
_FIGURES = {
  "sft": ["loss"],
  "expert": ["success"],
  "warmup": ["loss"],
  "rft": ["success"],
  "distill": ["success"],
  **{x: ["loss", "accuracy"] for x in ("dpo", "ipo", "simpo", "orpo", "kto")},
  "reward_model": ["loss", "accuracy"],
  "rlhf": ["reward/reward_model", "success"],
  "process_reward_model": ["loss", "accuracy"],
}

_FOLDER = "runs/stages/"  # Where the presets look for files and for each other's runs.

_OUT = flags.DEFINE_string("out", _FOLDER, "A folder for the runs.")
_STAGES = flags.DEFINE_list("stages", list(_FIGURES), "Which to run.")
_EPISODES = flags.DEFINE_integer("episodes", 128, "In an evaluation that plays.", 1)


def _overrides(out: pathlib.Path, stage: str) -> dict[str, Any]:
  """Points a preset at this experiment's folder."""
  preset = arl_jax.load_config(f"smollm2_{stage}")
  paths = {f"algo.{role}": path for role, path in preset.algo.aux_models.items()}
  paths |= {"data.path": preset.data.path, "model.name": preset.model.name}
  return {
    name: out / path.removeprefix(_FOLDER)
    for name, path in paths.items()
    if path.startswith(_FOLDER)
  } | {
    "workdir": out / stage,
    "eval.episodes": _EPISODES.value,
    "eval.play": stage == "expert",
  }


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1 or not set(_STAGES.value) <= set(_FIGURES):
    raise app.UsageError(f"Give only flags; the stages are {list(_FIGURES)}.")
  logging.set_verbosity(logging.WARNING)
  out = pathlib.Path(_OUT.value)
  if not (out / "data" / "turns.jsonl").exists():
    episode_files.write(out / "data")
  rows = []
  for stage in _STAGES.value:
    preset, overrides = f"smollm2_{stage}", _overrides(out, stage)
    before = runs.evaluated(preset, overrides | {"train.steps": 0}, "before")
    after = runs.evaluated(preset, overrides, "after")
    unit = "examples" if "examples" in after else "episodes"
    for i, name in enumerate(_FIGURES[stage]):
      about = ["", ""] if i else [f"`{preset}`", f"{after[unit]} {unit}"]
      rows.append([*about, name, *(f"{x[name]:.3f}" for x in (before, after))])
  runs.write_table(out, ["Preset", "Held out", "Figure", "Before", "After"], rows)


if __name__ == "__main__":
  app.run(main)
