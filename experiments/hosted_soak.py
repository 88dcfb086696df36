"""Does an asynchronous run lose a task, a process or memory, under faults and kills?

  python -m experiments.hosted_soak --out=runs/hosted_soak

Trains with `eager` and `rollout.ahead=2`, while some steps hang or crash. The run's
process group gets SIGKILL again and again. Then a run without kills shows the memory.
The exit status is 1 if anything was lost.
"""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
import psutil
from absl import app, flags

import arl_jax
from arl_jax.trajectory import Trajectory
from experiments import runs

_OUT = flags.DEFINE_string("out", None, "A new folder for the runs.", required=True)
_STEPS = flags.DEFINE_integer("steps", 200, "Of each run.", lower_bound=50)
_KILLS = flags.DEFINE_integer("kills", 10, "Of the first run.", lower_bound=0)

_GROUPS, _TASKS, _FLAT, _MARK = 4, 1000, 0.05, "ARL_JAX_SOAK"


class Tasks(arl_jax.StepHook):
  """Logs the number and the task of each group that a step trains on."""

  def before_advantages(
    self, context: arl_jax.HookContext, trajectory: Trajectory
  ) -> Trajectory:
    episodes, size = trajectory.episodes, self.config.rollout.group_size
    assert episodes.given
    for i in range(_GROUPS):
      context.metrics[f"number/{i}"] = episodes.given["number"][i * size]
      context.metrics[f"task/{i}"] = episodes.task_seed[i * size, 0]
    return trajectory


@contextlib.contextmanager
def _started(workdir: pathlib.Path) -> Iterator[subprocess.Popen[bytes]]:
  command = [
    *(sys.executable, "-m", "arl_jax", "train", "--config=hosted_guess"),
    *("--env.name=benchmarks.sleepy:SlowGuess", "--rollout.step_timeout=0.5"),
    *("--env.options={scale: 0.05, faults: 0.02}", f"--rollout.groups={_GROUPS}"),
    *("--rollout.schedule=eager", "--rollout.ahead=2", "--train.checkpoint_every=5"),
    *(f"--train.steps={_STEPS.value}", "--train.hooks=experiments.hosted_soak:Tasks"),
    f"--workdir={workdir}",
  ]
  with workdir.with_suffix(".log").open("ab") as log:
    variables = os.environ | {_MARK: str(os.getpid())}
    process = subprocess.Popen(
      command, stdout=log, stderr=log, start_new_session=True, env=variables
    )
  try:
    yield process
  finally:
    if process.poll() is None:
      os.killpg(process.pid, signal.SIGKILL)
  if process.wait() not in (0, -signal.SIGKILL):
    sys.exit(f"Training failed. See {log.name}.")


def _logged(workdir: pathlib.Path) -> int:
  path = workdir / "metrics.jsonl"
  return path.read_bytes().count(b"\n") if path.exists() else 0


def _left() -> int:
  """The runs' processes that are still there."""
  every = psutil.process_iter(["environ"])
  return sum((x.info["environ"] or {}).get(_MARK) == str(os.getpid()) for x in every)


def _megabytes(process: psutil.Process) -> float:
  total = 0
  for x in (process, *process.children(recursive=True)):
    with contextlib.suppress(psutil.Error):
      total += x.memory_full_info().pss
  return total / 1e6


def main(argv: list[str]) -> int:
  """Runs the experiment."""
  killed, alone = (pathlib.Path(_OUT.value, x) for x in ("killed", "alone"))
  if len(argv) > 1 or killed.exists():
    raise app.UsageError("Give only flags, and a new folder.")
  killed.parent.mkdir(parents=True, exist_ok=True)
  rng, kills = np.random.default_rng(0), 0
  for step in np.sort(rng.choice(range(2, _STEPS.value - 10), _KILLS.value, False)):
    with _started(killed) as process:
      step = max(step, _logged(killed) + 1)
      while process.poll() is None and _logged(killed) < step:
        time.sleep(0.02)
      time.sleep(rng.uniform(0, 0.3))
    kills += process.returncode == -signal.SIGKILL
  with _started(killed) as process:
    process.wait()
  sizes = {}
  with _started(alone) as process:
    while process.poll() is None and (step := _logged(alone)) < _STEPS.value:
      sizes[step] = _megabytes(psutil.Process(process.pid))
      time.sleep(0.5)
    process.wait()

  lines = runs.log(killed)
  numbers, tasks = (
    [line[f"{x}/{i}"] for line in lines for i in range(_GROUPS)]
    for x in ("number", "task")
  )
  # The last two steps' groups may still be in play, or have been trained early.
  skipped = len({*range((_STEPS.value - 2) * _GROUPS)} - {*numbers})
  first_pass = [x for x, y in zip(tasks, numbers, strict=True) if y < _TASKS]
  lost = {
    "Groups skipped": skipped,
    "Groups trained twice": len(numbers) - len({*numbers}),
    "Tasks trained twice in a pass": len(first_pass) - len({*first_pass}),
    "Processes left": _left(),
  }
  parts = np.array_split([y for x, y in sizes.items() if x > 20], 3)
  medians = [float(np.median(x)) for x in parts]
  kinds = "timeout", "crash", "restarted", "infrastructure"
  found = {"Steps": len(lines), "Kills": kills, **lost}
  found |= {f"faults/{x}": sum(line[f"faults/{x}"] for line in lines) for x in kinds}
  found["Groups trained early"] = sum(
    x // _GROUPS > i // _GROUPS for i, x in enumerate(numbers)
  )
  rows = [[name, str(x)] for name, x in found.items()]
  rows.append(["Memory of all processes by thirds, MB", str([*map(round, medians)])])
  runs.write_table(killed.parent, ["Measure", "Result"], rows)
  return int(any(lost.values()) or medians[-1] > (1 + _FLAT) * medians[0])


if __name__ == "__main__":
  app.run(main)
