"""Does the trained `granite_sql` score the same when transformers runs it?

  python -m experiments.granite.exported --workdir=runs/granite/sql/seed0 \\
    --episodes=runs/granite/sql/test128/greedy/seed0_step12.json --out=runs/exported

It exports the run, and plays the tasks of those episodes again, greedily. Transformers
renders the chats and generates. It needs PyTorch.
"""

import contextlib
import json
import pathlib
from typing import Any

from absl import app, flags

import arl_jax
from arl_jax.run.evaluating import intervals
from arl_jax.run.storage.folder import RunFolder
from arl_jax.suite.answers.sql import Sql
from experiments import runs
from experiments.greedy import Greedy

_WORKDIR = flags.DEFINE_string("workdir", None, "A run of granite_sql.", required=True)
_EPISODES = flags.DEFINE_string("episodes", None, "Its greedy ones.", required=True)
_OUT = flags.DEFINE_string("out", None, "A folder for the model.", required=True)

_AT_ONCE = 16


def _play(
  model: Greedy, config: arl_jax.Config, tasks: list[Any]
) -> tuple[list[bool], list[list[str]]]:
  """Whether each task was won, and its replies."""
  shown = [
    {"role": role, "content": example[role]}
    for example in config.agent.examples
    for role in ("user", "assistant")
  ]
  won, said = [False] * len(tasks), [list[str]() for _ in tasks]
  with contextlib.ExitStack() as stack:
    envs = [
      stack.enter_context(contextlib.closing(Sql(**config.env.options))) for _ in tasks
    ]
    live = {
      i: [*shown, {"role": "user", "content": envs[i].reset(task, 0)}]
      for i, task in enumerate(tasks)
    }
    for _ in range(envs[0].max_turns):
      replies = model.replies([model.prompt(x) for x in live.values()])
      for i, reply in zip([*live], replies, strict=True):
        step = envs[i].step(reply)
        said[i].append(reply)
        live[i] += [{"role": "assistant", "content": reply}]
        live[i] += [{"role": "user", "content": step.text}]
        if step.terminated:
          won[i] = step.reward == 1
          del live[i]
  return won, said


def main(argv: list[str]) -> None:
  """Prints both scores."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  ours = json.loads(pathlib.Path(_EPISODES.value).read_text())
  config = RunFolder(_WORKDIR.value).config({})
  arl_jax.export(_WORKDIR.value, _OUT.value)
  model = Greedy(_OUT.value, config.agent.command_tokens, _AT_ONCE)
  own = [x["success"] for x in ours], [[y["action"] for y in x["turns"]] for x in ours]
  sides = {"arl_jax": own}
  sides["transformers"] = _play(model, config, [x["task"] for x in ours])
  rows = []
  for name, (won, said) in sides.items():
    low, high = intervals.wilson(sum(won), len(won))
    same = sum(x == y for x, y in zip(said, own[1], strict=True))
    rows.append(
      [name, f"{sum(won) / len(won):.3f} ({low:.3f} to {high:.3f})", str(same)]
    )
  header = ["Played by", "Success (95%)", f"Episodes as in arl_jax, of {len(ours)}"]
  runs.write_table(pathlib.Path(_OUT.value), header, rows)


if __name__ == "__main__":
  app.run(main)
