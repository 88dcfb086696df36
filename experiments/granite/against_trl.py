"""Which reaches a held-out score sooner on `granite_agent`, this library or TRL?

  python -m experiments.granite.against_trl --out=runs/granite --data=DATA

Each trains once, alone in a new process. The clock starts before the model is loaded,
so it includes compilation, unless the programs are in the cache. Afterwards one
evaluator plays both trainers' checkpoints greedily. The folder `against_trl` gets
`table.md` and `curves.png`.
"""

import concurrent.futures
import json
import multiprocessing
import shutil
import time
from collections.abc import Callable

import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure

import arl_jax
from arl_jax.run.evaluating import intervals
from experiments import runs
from experiments.granite import trials

_SEED = flags.DEFINE_integer("seed", 0, "The seed of training.")
_TRL_STEPS = flags.DEFINE_integer(
  "trl_steps", 8, "The step after which TRL stops, to save time.", lower_bound=1
)


def _with_arl_jax(config: arl_jax.Config) -> list[float]:
  started, seconds = time.monotonic(), []
  arl_jax.train(
    config, callbacks=[lambda _, __: seconds.append(time.monotonic() - started)]
  )
  return seconds


def _with_trl(config: arl_jax.Config) -> list[float]:
  from experiments.granite import trl_agent

  return trl_agent.train(config)


def _timed(
  trial: trials.Trial,
  run: str,
  train: Callable[[arl_jax.Config], list[float]],
  steps: int,
) -> list[float]:
  """The seconds to each step's end. A run that was stopped starts again."""
  workdir, path = trial.folder / run, trial.folder / f"{run}_seconds.json"
  if not path.exists() or len(json.loads(path.read_text())) != steps:
    path.unlink(missing_ok=True)
    shutil.rmtree(workdir, ignore_errors=True)
    trial.forget(run)
    own = {"workdir": workdir, "seed": _SEED.value, "model.dtype": "float32"}
    config = trial.config(own | {"train.steps": steps, "train.keep_checkpoints": steps})
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as process:
      path.write_text(json.dumps(process.submit(train, config).result()))
  return json.loads(path.read_text())


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.WARNING)
  trial, rows = trials.Trial("agent"), []
  ours, theirs = f"arl_jax{_SEED.value}", f"trl{_SEED.value}"
  length = trial.config({}).train
  seconds = {"arl_jax": _timed(trial, ours, _with_arl_jax, length.steps)}
  seconds["TRL"] = _timed(trial, theirs, _with_trl, _TRL_STEPS.value)

  def won(trainer: str, step: int) -> list[bool]:
    if not step:
      played = trial.before(_SEED.value, "greedy")
    elif trainer == "TRL":
      model = str(trial.folder / theirs / f"checkpoint-{step}")
      played = trial.of_model(f"{theirs}_step{step}", model, "greedy")
    else:
      played = trial.of_run(ours, step, "greedy")
    return [x["success"] for x in played]

  figure = Figure(figsize=(6, 3.4), dpi=110, layout="constrained")
  axes = figure.subplots()
  for trainer, ends in seconds.items():
    points = []
    for step in [*range(0, len(ends), length.checkpoint_every), len(ends)]:
      wins, when = won(trainer, step), [0, *ends][step]
      score, (low, high) = np.mean(wins), intervals.wilson(sum(wins), len(wins))
      points.append((when / 60, score, low, high))
      cell = f"{score:.2f} ({low:.2f} to {high:.2f})"
      rows.append([trainer, str(step), f"{when:.0f}", cell])
    minutes, scores, lows, highs = zip(*points, strict=True)
    axes.plot(minutes, scores, "o-", label=trainer)
    axes.fill_between(minutes, lows, highs, alpha=0.15)
  axes.set(xlabel="Minutes of wall time", ylabel="Held-out success, greedy")
  axes.set(title=trial.preset, ylim=(0, 1))
  axes.grid(alpha=0.3)
  axes.legend(loc="lower right")
  (out := trial.folder.parent / "against_trl").mkdir(exist_ok=True)
  figure.savefig(out / "curves.png")
  runs.write_table(out, ["Trainer", "Step", "Seconds", "Success (95%)"], rows)


if __name__ == "__main__":
  app.run(main)
