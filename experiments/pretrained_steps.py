"""Does every capability train with a pretrained model?

  python -m experiments.pretrained_steps --out=runs/pretrained_steps

Runs two small steps of each preset with SmolLM2-135M, or SmolVLM-256M for images, and
writes `table.md`. That shows that the parts fit, and nothing about learning.
"""

import pathlib
from typing import Any

from absl import app, flags

from experiments import runs
from experiments.arms import Arm

_SMALL = {
  "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
  "model.frozen_layers": 28,
  "demos.steps": 0,
  "rollout.groups": 1,
  "rollout.group_size": 4,
  "algo.keep": "all",
  "algo.minibatches": 1,
  # With tied rewards there would be no gradient, and this gives one.
  "algo.entropy_coef": 0.01,
  "optim.name": "adamw",
  "optim.learning_rate": 1e-5,
  "train.steps": 2,
  "train.microbatch_tokens": 128,
}
_PRESETS: dict[str, dict[str, Any]] = {
  "search": {"search.simulations": 4, "env.options.max_turns": 2},
  "forking": {"algo.forks": 2, "env.options.max_turns": 3},
  "token_memory": {"env.options.difficulty": 2},
  "stored_memory": {"env.options.difficulty": 2, "memory.latents": 2},
  "reflection": {},
  "self_training": {"rollout.groups": 2, "rollout.group_size": 2},
  "thinking": {},
  "self_play": {},
  "pixels": {
    "model.name": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "vision.size": 64,
    "rollout.group_size": 2,
    "env.options.max_turns": 2,
  },
}

_OUT = flags.DEFINE_string("out", "runs/pretrained_steps", "A folder for the runs.")
_CHOSEN = flags.DEFINE_list("presets", list(_PRESETS), "Which to run.")


def _row(out: pathlib.Path, preset: str) -> list[str]:
  lines = runs.log(Arm(out / preset, preset, _SMALL | _PRESETS[preset]).folder)
  return [
    f"`{preset}`",
    f"{sum(x['sampled_tokens'] for x in lines)}",
    f"{min(x['grad_norm'] for x in lines):.2g}",
    f"{max(x['logprob_gap'] for x in lines):.0e}",
  ]


def main(_: list[str]) -> None:
  """Runs the experiment."""
  out = pathlib.Path(_OUT.value)
  header = ["Preset", "Sampled tokens", "Least gradient norm", "`logprob_gap`"]
  runs.write_table(out, header, [_row(out, preset) for preset in _CHOSEN.value])


if __name__ == "__main__":
  app.run(main)
