"""The training loop around the jitted step: resuming, logging and checkpointing."""

import collections
import contextlib
import dataclasses
import gc
import statistics
import sys
import time
from collections.abc import Iterable

import jax
import numpy as np

from arl_jax._utils.interrupts import StoppedError
from arl_jax.config.methods import METHODS
from arl_jax.config.root import Config
from arl_jax.errors import UsageError
from arl_jax.learn.state import TrainState
from arl_jax.learn.trainer import Trainer
from arl_jax.run import build
from arl_jax.run.evaluating.scheduled import Scheduled
from arl_jax.run.setup import resolving
from arl_jax.run.storage import folder as folders
from arl_jax.run.storage import metrics
from arl_jax.run.storage.checkpoints import Checkpoints
from arl_jax.run.storage.folder import RunFolder
from arl_jax.run.system import machine, memory, resource_errors, signals
from arl_jax.run.training import demos, writers
from arl_jax.run.training.jitted_step import JittedStep, steps_done
from arl_jax.run.training.reporter import Reporter, say

# A checkpoint is ranked by the mean headline metric of this many steps before it.
_RANKING_STEPS = 10


def train(config: Config) -> TrainState:
  """Trains up to `config.train.steps` in `config.workdir`, resuming any run there.

  On Ctrl-C or SIGTERM it finishes the step, saves, and then raises the signal again. A
  hosted rollout is not finished, and a resume plays it again.

  Returns:
    The last state. With many seeds, each of its arrays has a first axis of seeds.

  Raises:
    UsageError: The config is wrong, or conflicts with the run in the folder; another
      run is using the folder; or the disk or the memory is full.
  """
  machine.prepare(config)
  writers.check(config)
  folder = RunFolder(config.workdir)
  lock = folder.locked() if machine.is_leader() else contextlib.nullcontext()
  with resource_errors.explained(), lock:
    return _train(config, folder)


def _train(config: Config, folder: RunFolder) -> TrainState:
  stored = folder.stored()
  dtype = stored.get("model.dtype") if stored else None
  if stored and config.agent.tool_schemas == "auto":
    agent = dataclasses.replace(config.agent, tool_schemas=stored["agent.tool_schemas"])
    config = dataclasses.replace(config, agent=agent)
  config = resolving.resolve(machine.with_dtype(config, dtype))
  resumes = bool(Checkpoints(folder.path / folders.CHECKPOINTS).steps)
  if resumes and stored is None:
    raise UsageError(
      f"{folder} has checkpoints but no {folders.CONFIG}. Put it back, or choose "
      "another --workdir."
    )
  if stored is None and machine.is_leader():
    folder.check_unused()
  logged = stored is not None and bool(metrics.read(folder, 1))
  if resumes or logged:
    # The replay buffer and the list of late groups are in the checkpoint.
    fixed = ["rollout.choices"] * bool(config.algo.replay_groups)
    fixed += ["rollout.schedule"] * bool(config.rollout.ahead)
    folder.check_same(config, tuple(x for x in folders.MAY_CHANGE if x not in fixed))
  saved = folder.local / folders.MODEL
  trainer, parts = build.assemble(config, saved if resumes else None)
  if not resumes:
    one = trainer.layout.abstract
    needed = config.seeds * memory.on_device(one) + memory.in_loading(one)
    memory.check("Loading the model, with its optimizer,", needed, one)
  if config.demos.steps and not resumes:
    train(demos.stage(config))
    machine.all_max(0)  # Waits until the leader has written that run's files.
    trainer, parts = build.assemble(demos.after(config), None)
  jitted = JittedStep(trainer, config)

  with contextlib.ExitStack() as stack:
    checkpoints = stack.enter_context(
      Checkpoints(folder.path / folders.CHECKPOINTS, keep=config.train.keep_checkpoints)
    )
    stack.callback(trainer.close)
    scheduled = Scheduled(config, parts, trainer) if config.eval.every else None
    say("\n".join([_introduction(config, trainer), *trainer.notes()]))
    if (latest := checkpoints.latest) is not None:
      state = checkpoints.restore(latest, jitted.abstract)
      trainer.check_resumed(state)
      if (step := steps_done(state)) >= config.train.steps:
        say(f"{folder} is at step {step}. Raise --train.steps to train on.")
        return state
      say(f"Resuming from step {step}.")
    else:
      if logged:
        say(f"{folder} has no checkpoint, so its steps are trained and logged again.")
      state, step = jitted.init(), 0
    reporter = None
    if machine.is_leader():
      folder.write_config(config)  # First, since it marks the folder as a run.
      if not resumes:
        parts.save(saved)
      reporter = Reporter(folder, config, trainer.policy.actions.chat, step)
    with signals.deferred() as received:
      recent = collections.deque(metrics.read(folder, step), _RANKING_STEPS)
      try:
        with contextlib.closing(reporter) if reporter else contextlib.nullcontext():
          if config.train.steps:
            say("Compiling the step...")
          state = _run(
            config, jitted, state, recent, checkpoints, reporter, received, scheduled
          )
      except Exception as error:
        if steps := checkpoints.steps:
          error.add_note(f"{folder} is saved up to step {steps[-1]}.")
        raise
      if (step := steps_done(state)) < config.train.steps:
        say(f"Stopped and saved at step {step}. The same command resumes.")
      else:
        say(f"Saved step {step}. Next: arl-jax eval --workdir={folder}")
  return state


def _run(
  config: Config,
  jitted: JittedStep,
  state: TrainState,
  recent: collections.deque[metrics.Line],
  checkpoints: Checkpoints,
  reporter: Reporter | None,
  received: list[int],
  scheduled: Scheduled | None,
) -> TrainState:
  """Trains and saves, until the last step or until any process gets a signal."""
  step, every = steps_done(state), config.train.checkpoint_every
  compiled = {}  # By input shapes, since hosted batches are padded to a few buckets.

  def save() -> None:
    if reporter:
      reporter.flush()
    checkpoints.save(step, state, _score(config, recent))

  while step < config.train.steps:
    if number := machine.all_max(max(received, default=0)):
      received.append(number)
      break
    started = time.perf_counter()
    try:
      inputs, host_metrics = jitted.feed(state)
    except StoppedError:
      continue
    except UsageError:
      if step and checkpoints.latest != step:
        save()
      raise
    if (shapes := tuple(x.shape for x in jax.tree.leaves(inputs))) not in compiled:
      compiled[shapes] = jitted.step.lower(state, *inputs).compile()
      machine.release_memory()
      temporary = compiled[shapes].memory_analysis().temp_size_in_bytes
      memory.check("Beside its weights, the step", temporary, state)
    updating = time.perf_counter()
    state, measured, sample = jax.block_until_ready(compiled[shapes](state, *inputs))
    line = metrics.as_line(jax.tree.map(np.asarray, measured | host_metrics))
    line["step_seconds"] = time.perf_counter() - started
    if "rollout_seconds" in line:  # A compiled step is one program, with one time.
      line["update_seconds"] = time.perf_counter() - updating
    step = line["step"]
    failure = None
    try:
      if scheduled and step % config.eval.every == 0:
        line |= scheduled.measure(state)
    except UsageError as error:
      failure = None if isinstance(error, StoppedError) else error
    recent.append(line)
    if reporter:
      reporter.step(line, sample, jitted.tool_episodes)
    if failure:
      save()
      raise failure
    if every and step % every == 0:
      save()
      gc.collect()  # Plotting and saving leave megabytes in reference cycles.
      machine.release_memory()
  if checkpoints.latest != step:
    save()
  return state


def _score(config: Config, lines: Iterable[metrics.Line]) -> float:
  """The score that picks the best checkpoint, from the steps just before it."""
  name = metrics.headline(config)
  values = [
    # Success on easy tasks must not outrank what a curriculum reaches later.
    line[name]
    + (
      line.get("solved_tasks", line["difficulty"]) if config.curriculum.adaptive else 0
    )
    for line in lines
    if line.get(name) is not None
  ]
  if not values:
    return -sys.float_info.max
  return statistics.fmean(values) * (-1 if name == "loss" else 1)


def _introduction(config: Config, trainer: Trainer) -> str:
  state, mesh, algo = trainer.layout.abstract, trainer.policy.mesh, config.algo
  trained, total = (
    sum(x.size for x in jax.tree.leaves(tree)) for tree in (state.params, state.weights)
  )
  size = f"{total:,} weights" + (f", {trained:,} trained" if trained < total else "")
  changed = [
    f"{name}={getattr(algo, name)}"
    for name, value in METHODS[algo.name].items()
    if getattr(algo, name) != value
  ]
  method = algo.name + (f" ({', '.join(changed)})" if changed else "")
  seeds = f", for each of {config.seeds} seeds" if config.seeds > 1 else ""
  return (
    f"Training {config.model.name} ({size}) on {config.data.path or config.env.name} "
    f"with {method}, in {config.model.dtype}.\n"
    f"A step {trainer.describe()}{seeds}, on {mesh.size} x "
    f"{mesh.devices.flat[0].device_kind}, mesh {mesh.devices.shape}."
  )
