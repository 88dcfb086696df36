"""Does untrained Granite make the calls here that it makes in transformers?

  python -m experiments.tool_calling --out=runs/tool_calling --tasks=BFCL_simple.json

Both answer the same BFCL tasks greedily, each from its own rendering of the template.
It needs PyTorch.
"""

import contextlib
import json
import pathlib
from typing import Any

import jax
import numpy as np
from absl import app, flags

import arl_jax
from arl_jax import graders
from arl_jax.rollout.base import BatchSpec, Tasks
from arl_jax.run.storage import recording
from arl_jax.suite.calls.function_calls import FunctionCalls
from experiments import runs
from experiments.greedy import Greedy

_OUT = flags.DEFINE_string("out", None, "A folder for the replies.", required=True)
_TASKS = flags.DEFINE_string("tasks", None, "A file of BFCL's.", required=True)
_COUNT = flags.DEFINE_integer("count", 100, "Its first so many tasks.", lower_bound=1)
_MODEL = flags.DEFINE_string("model", "ibm-granite/granite-4.0-350m", "The model.")

_MOST_TOKENS, _AT_ONCE = 128, 20


def _ours() -> list[str]:
  settings = {
    "model.name": _MODEL.value,
    "model.dtype": "float32",
    "env.name": "function_calls",
    "env.options.max_turns": 1,
    "tasks.path": _TASKS.value,
    "tasks.test_share": 0,
    "agent.commands": "free",
    "agent.command_tokens": _MOST_TOKENS,
    "agent.temperature": 1e-6,
    "algo.name": "reinforce",
    "optim.name": "sgd",
    "rollout.groups": _COUNT.value,
    "rollout.group_size": 1,
    "rollout.workers": _AT_ONCE,
  }
  with contextlib.closing(
    arl_jax.build(arl_jax.load_config(None, settings))
  ) as trainer:
    first: Any = np.arange(_COUNT.value)[:, None], None, {}
    snapshot, spec = (
      trainer.init(jax.random.key(0)).snapshot,
      BatchSpec(jax.random.key(0)),
    )
    played = trainer.play(snapshot, Tasks(*first), spec)
  records = recording.as_records(played, 0, trainer.policy.actions.chat)
  return [x["turns"][0]["action"] for x in records]


def _theirs(tasks: list[Any]) -> list[str]:
  model = Greedy(_MODEL.value, _MOST_TOKENS, _AT_ONCE)
  prompts = [
    model.prompt([{"role": "user", "content": FunctionCalls().reset(x, 0)}], x["tools"])
    for x in tasks
  ]
  return model.replies(prompts)


def main(argv: list[str]) -> None:
  """Runs the experiment. Replies that are in --out are not made again."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  (out := pathlib.Path(_OUT.value)).mkdir(parents=True, exist_ok=True)
  tasks, replies = [*FunctionCalls().load(_TASKS.value, {})][: _COUNT.value], {}
  sides = {"transformers": lambda: _theirs(tasks), "arl_jax": _ours}
  for name, answer in sides.items():
    if not (path := out / f"{name}.json").exists():
      path.write_text(json.dumps(answer(), indent=1))
    replies[name] = json.loads(path.read_text())
  rows = []
  for name, own in replies.items():
    each = [*zip(own, replies["transformers"], tasks, strict=True)]
    right = sum(
      graders.function_calls(x, y["accepted"], y["tools"]) for x, _, y in each
    )
    rows.append([name, f"{right:.0f}", str(sum(x == y for x, y, _ in each))])
  runs.write_table(
    out, ["Sampler", f"Right, of {len(tasks)}", "As in transformers"], rows
  )


if __name__ == "__main__":
  app.run(main)
