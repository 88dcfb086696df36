"""Does every hosted preset train, on its real files or simulator?

  python -m experiments.first_steps --out=runs/first_steps --data=DATA --games=GAMES

Runs two small steps of each preset with SmolLM2-135M, and writes `table.md`. That shows
that the parts fit, and nothing about learning. `--data` has a folder of upstream files
for each benchmark, and `--games` is a folder of ALFWorld games.
"""

import contextlib
import pathlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
from absl import app, flags, logging

import arl_jax
from experiments import runs

_SMALL = {
  "rollout.groups": 1,
  "rollout.group_size": 4,
  "rollout.choices": 128,
  "rollout.step_timeout": 120,
  "algo.keep": "all",
  # With tied rewards there would be no gradient, and this gives one.
  "algo.entropy_coef": 0.01,
  "train.steps": 2,
  "train.episodes_every": 1,
}
_TURNS, _TOKENS = 2, 48
_FILES = {
  "maths": "gsm8k/train.jsonl",
  "code": "mbpp/sanitized-mbpp.json",
  "sql": "spider/ic_spider_dev.json",
  "wiki_search": "hotpotqa/hotpot_train_sample.json",
  "function_calls": "bfcl/BFCL_v4_simple_python.json",
  "dialogue": "bfcl/BFCL_v4_simple_python.json",
}
_PRESETS = (
  *("tasks", *_FILES, "repository", "alfworld", "scienceworld", "textcraft"),
  *("gymnasium", "gem", "reasoning_gym", "openenv"),
)

_OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_DATA = flags.DEFINE_string("data", None, "The benchmarks' folder.", required=True)
_GAMES = flags.DEFINE_string("games", None, "ALFWorld's games.", required=True)
_CHOSEN = flags.DEFINE_list("presets", list(_PRESETS), "Which to run.")
_PORT = flags.DEFINE_integer("port", 8123, "For the example OpenEnv server.")


def _settings(preset: str) -> dict[str, Any]:
  budget = min(arl_jax.load_config(preset).agent.command_tokens, _TOKENS)
  settings: dict[str, Any] = {"agent.command_tokens": budget}
  if preset != "reasoning_gym":
    settings["env.options.max_turns"] = _TURNS
  if preset in _FILES:
    settings["tasks.path"] = pathlib.Path(_DATA.value, _FILES[preset])
  own: dict[str, dict[str, Any]] = {
    "tasks": {
      "tasks.path": "envs/my_tasks.csv",
      "env.options.tools": "envs.my_tools:add_days",
      "env.options.grader": "envs.my_tools:last_date",
    },
    "maths": {"env.options.python": True},
    "alfworld": {"tasks.path": _GAMES.value},
    "gymnasium": {
      "env.options.id": "envs.gym_example:Corridor-v0",
      "env.options.legal_key": "commands",
    },
    "openenv": {
      "env.options.url": f"http://127.0.0.1:{_PORT.value}",
      "env.options.legal_field": "commands",
    },
  }
  return _SMALL | settings | own.get(preset, {})


@contextlib.contextmanager
def _server() -> Iterator[None]:
  command = [sys.executable, "envs/openenv_server.py", f"--port={_PORT.value}"]
  with subprocess.Popen(command) as server:
    try:
      while server.poll() is None:
        with socket.socket() as probe:
          if probe.connect_ex(("127.0.0.1", _PORT.value)) == 0:
            break
        time.sleep(0.5)
      yield
    finally:
      server.terminate()


def _row(out: pathlib.Path, preset: str) -> list[str]:
  config = arl_jax.load_config(preset, _settings(preset) | {"workdir": out / preset})
  if not (out / preset / "checkpoints" / str(config.train.steps)).exists():
    with _server() if preset == "openenv" else contextlib.nullcontext():
      arl_jax.train(config)
    jax.clear_caches()
  lines = runs.log(out / preset)

  def total(name: str) -> float:
    return sum(x for line in lines for key, x in line.items() if key.startswith(name))

  return [
    f"`{preset}`",
    f"{total('sampled_tokens'):,}",
    f"{total('success') / len(lines):.2f}",
    f"{total('faults/'):.0f}",
    f"{max(line['logprob_gap'] for line in lines):.0e}",
  ]


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.WARNING)
  out = pathlib.Path(_OUT.value)
  header = ["Preset", "Sampled tokens", "Success", "Faults", "`logprob_gap`"]
  runs.write_table(out, header, [_row(out, preset) for preset in _CHOSEN.value])


if __name__ == "__main__":
  app.run(main)
