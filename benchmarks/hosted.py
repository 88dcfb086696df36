"""How long does a hosted rollout wait, and does it hold up under faults?

  python -m benchmarks.hosted --out=runs/hosted

Trains a tiny model on 64 environments whose steps sleep, with and without overlap, and
then with a share of the steps hanging or crashing.
"""

import contextlib
import os
import pathlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
from absl import app, flags, logging

import arl_jax
from arl_jax.run.training.jitted_step import JittedStep
from experiments import runs

_TURNS, _WARM_UP = 4, 4

_OUT = flags.DEFINE_string("out", None, "A folder for the table.", required=True)
_STEPS = flags.DEFINE_integer("steps", 200, "Of the run with faults.", lower_bound=20)


def _steps(count: int, **settings: Any) -> Iterator[dict[str, Any]]:
  """Each step's metrics, with its time and what the process then holds."""
  config = arl_jax.load_config(
    "hosted_guess",
    {"env.name": "benchmarks.sleepy:Sleepy", "algo.correction": "token"}
    | {name.replace("__", "."): x for name, x in settings.items()},
  )
  with contextlib.closing(arl_jax.build(config)) as learner:
    program = JittedStep(learner, config)
    state = program.init()
    for _ in range(count):
      started = time.perf_counter()
      inputs, of_host = program.feed(state)
      state, metrics, _ = program.step(state, *inputs)
      line = jax.device_get(metrics) | of_host
      pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
      yield line | {
        "seconds": time.perf_counter() - started,
        "megabytes": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "arrays": len(jax.live_arrays()),
      }


def _timed(name: str, **settings: Any) -> list[str]:
  lines = list(_steps(_WARM_UP + 12, env__options={"seconds": 0.1}, **settings))
  step, idle = (
    statistics.fmean(line[x] for line in lines[_WARM_UP:])
    for x in ("seconds", "idle_seconds")
  )
  return [name, f"{step:.2f}", f"{1000 * idle / _TURNS:.0f}"]


def main(argv: list[str]) -> None:
  """Runs the benchmark."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.ERROR)
  (out := pathlib.Path(_OUT.value)).mkdir(parents=True, exist_ok=True)
  rows = [
    _timed("one cohort", rollout__cohorts=1),
    _timed("two cohorts", rollout__cohorts=2),
    _timed("one cohort, one batch ahead", rollout__cohorts=1, rollout__ahead=1),
  ]
  runs.write_table(out, ["Rollout", "Seconds a step", "Wait in a turn (ms)"], rows)
  faulty = {"rollout__step_timeout": 0.25, "rollout__cohorts": 1}
  lines = list(_steps(_STEPS.value, env__options={"faults": 0.05}, **faulty))
  for kind in ("timeout", "crash", "infrastructure"):
    print(f"faults/{kind}: {sum(line[f'faults/{kind}'] for line in lines)}")
  for step in (20, _STEPS.value):
    line, recent = lines[step - 1], lines[step - 20 : step]
    print(
      f"Step {step}: {line['megabytes']:.0f} MB, {line['arrays']} live arrays, success "
      f"{statistics.fmean(x['success'] for x in recent):.2f}"
    )


if __name__ == "__main__":
  app.run(main)
