"""How long does a hosted rollout wait for slow tools, and what does an episode cost?

  python -m benchmarks.hosted --out=runs/hosted

It trains the tiny model on `slow_tools` under each schedule. Then it starts 1,024 live
episodes, of an async environment and of a plain one.
"""

import contextlib
import json
import pathlib
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import psutil
from absl import app, flags, logging

import arl_jax
from arl_jax.hosted.workers import Workers
from arl_jax.run.training.jitted_step import JittedStep
from experiments import runs

_WARM_UP = 3

_OUT = flags.DEFINE_string("out", None, "A folder for the tables.", required=True)
_STEPS = flags.DEFINE_integer("steps", 18, "Timed steps under eager.", lower_bound=3)
_PARTS = flags.DEFINE_list("parts", "slow_tools,episodes", "Which tables to make.")


def _config(env: str, **settings: Any) -> arl_jax.Config:
  dotted = {name.replace("__", "."): x for name, x in settings.items()}
  return arl_jax.load_config("hosted_guess", {"env.name": env} | dotted)


def _steps(config: arl_jax.Config, count: int) -> Iterator[tuple[float, float]]:
  """Each step's seconds, and the sleep of the slowest episode that it trained on."""
  with contextlib.closing(arl_jax.build(config)) as trainer:
    program = JittedStep(trainer, config)
    state = program.init()
    for _ in range(count):
      started = time.perf_counter()
      inputs, _ = program.feed(state)
      state, *_ = jax.block_until_ready(program.step(state, *inputs))
      sleeps = jax.device_get(inputs[0].turns.costs["tool_calls"])
      yield time.perf_counter() - started, float(sleeps.sum(1).max())


def _slow_tools(schedule: str, ahead: int) -> list[str]:
  config = _config(
    "benchmarks.sleepy:SlowTools",
    rollout__group_size=4,
    rollout__schedule=schedule,
    rollout__ahead=ahead,
  )
  count = _STEPS.value if schedule == "eager" else 3 * (1 + bool(ahead))
  timed = [*_steps(config, _WARM_UP + count)][_WARM_UP:]
  step, sleep = map(statistics.fmean, zip(*timed, strict=True))
  most = "" if ahead else f"{max(x / y for x, y in timed):.2f}"
  figures = (f"{x:.2f}" for x in (step, sleep, step / sleep))
  return [schedule, str(ahead), str(count), *figures, most]


def _episodes(env: str, tasks: int, out: pathlib.Path) -> list[str]:
  """The cost of 1,024 live episodes, measured when all have been reset."""
  path = out / f"tasks_{tasks}.jsonl"
  rows = ({"prompt": f"Say {i}.", "secret": 1, "more": "x" * 500} for i in range(tasks))
  path.write_text("".join(json.dumps(x) + "\n" for x in rows))
  config = _config(env, tasks__path=path, rollout__groups=128, agent__command_tokens=2)
  trainer, own, found = arl_jax.build(config), psutil.Process(), list[str]()
  state, send, gather = trainer.init(jax.random.key(0)), Workers.send, Workers.gather
  first: list[tuple[float, int]] = []

  def sending(*arguments: Any) -> None:
    first[:] = first or [(time.perf_counter(), own.memory_info().rss)]
    send(*arguments)

  def gathering(workers: Workers, slots: Any) -> Any:
    answers = gather(workers, slots)
    if not found:
      assert len(answers) == 1024
      (started, before), children = first[0], own.children(recursive=True)
      seconds, each = time.perf_counter() - started, psutil.Process.memory_full_info
      theirs, ours = sum(each(x).pss for x in children), own.memory_info().rss - before
      found.extend([str(len(children)), f"{seconds:.1f}"])
      found.extend(f"{x / 1e6:.0f}" for x in (theirs, ours))
    return answers

  patch = mock.patch.multiple(Workers, send=sending, gather=gathering)
  with patch, contextlib.closing(trainer):
    trainer.rollout(state)
  return [env.rpartition(":")[2], f"{tasks:,}", *found]


def main(argv: list[str]) -> None:
  """Runs the benchmark."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.ERROR)
  for part in _PARTS.value:
    (out := pathlib.Path(_OUT.value, part)).mkdir(parents=True, exist_ok=True)
    if part == "slow_tools":
      header = ["Schedule", "Ahead", "Steps", "Step, s", "Slowest episode's sleep, s"]
      header += ["Ratio", "Worst step's ratio"]
      rows = [_slow_tools(x, y) for x in ("ordered", "eager") for y in (0, 2)]
    else:
      header = ["Environment", "Tasks", "Processes", "Start, s", "Workers, MB"]
      header += ["Added to the trainer, MB"]
      cases = ("Async", 2000), ("Async", 20_000), ("HostedGuess", 2000)
      rows = [_episodes(f"benchmarks.sleepy:{x}", y, out) for x, y in cases]
    runs.write_table(out, header, rows)


if __name__ == "__main__":
  app.run(main)
