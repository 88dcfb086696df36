"""Does a long run that is killed again and again end like one left alone?

  python -m experiments.soak --out=runs/soak [-- MORE FLAGS OF TRAIN]

Trains the quick start twice, one after the other. The first run's resident memory is
drawn in `memory.png`. The second is killed in steps, in saves and while it starts. The
exit status is 1 if the two differ, or if memory grew.
"""

import contextlib
import itertools
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import psutil
from absl import app, flags, logging
from matplotlib.figure import Figure

from experiments import runs

_OUT = flags.DEFINE_string("out", None, "A new folder for the runs.", required=True)
_STEPS = flags.DEFINE_integer("steps", 2000, "Of each run.")
_KILLS = flags.DEFINE_integer("kills", 20, "Of the second run.", lower_bound=1)
_EVERY = flags.DEFINE_integer("checkpoint_every", 50, "In steps.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "Of the moments of the kills.")

_MOMENTS = ("save", "step", "start", "step", "save")
_FLAT = 0.05  # The most that memory may grow.


class _Run:
  """A run's folder, and the processes that train in it."""

  def __init__(self, workdir: pathlib.Path, more: Sequence[str]):
    self.workdir, self._more = workdir, more
    self._log = workdir / "metrics.jsonl"

  @contextlib.contextmanager
  def started(self) -> Iterator[subprocess.Popen[bytes]]:
    """A process, which gets SIGKILL if it outlasts the block."""
    command = [sys.executable, "-m", "arl_jax", "train", "--config=quickstart"]
    command += [f"--workdir={self.workdir}", f"--train.steps={_STEPS.value}"]
    command += [f"--train.checkpoint_every={_EVERY.value}", *self._more]
    with self.workdir.with_suffix(".log").open("ab") as log:
      process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
      yield process
    finally:
      process.kill()
      process.wait()
    if process.returncode not in (0, -signal.SIGKILL):
      sys.exit(f"Training failed. See {log.name}.")

  def logged(self) -> int:
    return self._log.read_bytes().count(b"\n") if self._log.exists() else 0

  def saving(self) -> bool:
    return any(self.workdir.glob("checkpoints/*tmp*"))

  def opening(self) -> int | None:
    """Changes when a process takes the run up, which writes the log anew."""
    return self._log.stat().st_ino if self._log.exists() else None


def _wait(
  process: subprocess.Popen[bytes], until: Callable[[], Any], pause: float
) -> None:
  while process.poll() is None and not until():
    time.sleep(pause)


def _undisturbed(run: _Run) -> tuple[np.ndarray, float]:
  """`[samples, 2]` steps and resident MB, and the seconds until the first step."""
  samples, began = {}, time.monotonic()
  with run.started() as process:
    _wait(process, run.logged, 0.1)
    startup = time.monotonic() - began
    while process.poll() is None and (step := run.logged()) < _STEPS.value:
      samples[step] = psutil.Process(process.pid).memory_info().rss / 1e6
      time.sleep(0.2)
    process.wait()
  return np.array(list(samples.items())), startup


def _kill(run: _Run, moment: str, step: int, delay: float) -> bool:
  """Starts the run and kills it. Returns whether it was still alive for that."""
  before = run.opening()
  with run.started() as process:
    if moment != "start":
      _wait(process, lambda: run.opening() != before, 0.05)
      step += -step % _EVERY.value if moment == "save" else 0
      step = max(step, run.logged() + 1)
      _wait(process, lambda: run.logged() >= step, 0.05)
    if moment == "save":
      _wait(process, run.saving, 0.005)
    time.sleep(delay)
  return process.returncode == -signal.SIGKILL


def _disturbed(run: _Run, startup: float) -> list[tuple[str, int]]:
  """Trains to the end. Returns each kill's moment, and the steps logged by then."""
  rng, kills = np.random.default_rng(_SEED.value), []
  steps = np.sort(rng.integers(1, _STEPS.value - _EVERY.value, _KILLS.value))
  longest = {"start": startup / 2, "step": 0.3, "save": 0.15}
  for moment, step in zip(itertools.cycle(_MOMENTS), steps):
    if _kill(run, moment, int(step), rng.uniform(0, longest[moment])):
      if moment != "start":
        moment = "unfinished save" if run.saving() else moment
      kills.append((moment, run.logged()))
      print(f"Kill {len(kills)}: {moment}, {run.logged()} steps logged.", flush=True)
  with run.started() as process:
    process.wait()
  return kills


def _contents(workdir: pathlib.Path) -> dict[str, dict[Any, Any]]:
  """All that must be equal, in a form that compares bit for bit."""
  lines = [
    {name: repr(x) for name, x in line.items() if not name.endswith("_seconds")}
    for line in runs.log(workdir)
  ]
  last = (workdir / "checkpoints" / str(_STEPS.value)).absolute()
  like = {
    part: {name: np.zeros(x.shape, x.dtype) for name, x in arrays.items()}
    for part, arrays in ocp.checkpointables_metadata(last).metadata.items()
  }
  return {
    "Lines of metrics, timings aside": dict(enumerate(lines)),
    "Files of episodes": {
      x.name: x.read_bytes() for x in workdir.glob("episodes/*.jsonl")
    },
    "Arrays of the last checkpoint": {
      (part, name): np.asarray(x).tobytes()
      for part, arrays in ocp.load_checkpointables(last, like).items()
      for name, x in arrays.items()
    },
  }


def _draw(samples: np.ndarray, path: pathlib.Path) -> None:
  figure = Figure(figsize=(6, 3), dpi=110, layout="constrained")
  axes = figure.subplots()
  axes.plot(*samples.T)
  axes.set(xlabel="Step", ylabel="Resident memory, MB", title="The undisturbed run")
  axes.set_ylim(0, 1.15 * samples[:, 1].max())
  axes.grid(alpha=0.3)
  figure.savefig(path)


def main(argv: list[str]) -> int:
  """Runs the experiment."""
  logging.set_verbosity(logging.WARNING)
  out = pathlib.Path(_OUT.value)
  if _STEPS.value < 4 * _EVERY.value:
    raise app.UsageError("--steps must be at least four times --checkpoint_every.")
  alone, killed = (_Run(out / name, argv[1:]) for name in ("alone", "killed"))
  if alone.workdir.exists() or killed.workdir.exists():
    raise app.UsageError(f"{out} holds an earlier soak. Remove it.")
  out.mkdir(parents=True, exist_ok=True)
  samples, startup = _undisturbed(alone)
  _draw(samples, out / "memory.png")
  kills = _disturbed(killed, startup)

  moments = [moment for moment, _ in kills]
  counts = ", ".join(f"{x}: {moments.count(x)}" for x in sorted(set(moments)))
  rows, passed = [["Kills", f"{len(kills)} ({counts})"]], len(kills) == _KILLS.value
  want, got = _contents(alone.workdir), _contents(killed.workdir)
  for name in want:
    equal = sum(got[name].get(key) == x for key, x in want[name].items())
    rows.append([name, f"{equal} of {len(want[name] | got[name])} equal"])
  # The first save loads the libraries that saving and drawing need.
  settled = samples[samples[:, 0] > _EVERY.value]
  parts = np.array_split(settled, min(5, len(settled)))
  medians = [float(np.median(part[:, 1])) for part in parts]
  for part, median in zip(parts, medians, strict=True):
    steps = f"steps {part[0, 0]:.0f} to {part[-1, 0]:.0f}"
    rows.append([f"Median resident memory, {steps}", f"{median:,.0f} MB"])
  runs.write_table(out, ["Measure", "Result"], rows)
  return int(not (passed and want == got and medians[-1] < (1 + _FLAT) * medians[0]))


if __name__ == "__main__":
  app.run(main)
