"""All that a run shows and writes as it goes, other than checkpoints."""

import contextlib
import json
import os
import sys

import tqdm

from arl_jax.run import curve, episodes, metrics
from arl_jax.run.config import Config
from arl_jax.run.folder import RunFolder
from arl_jax.run.metrics import Line
from arl_jax.text.chat import Chat
from arl_jax.trajectory import Trajectory

EPISODES, CURVE = "episodes", "curve.png"


# Ctrl-C also ends a `tee` that the output is piped to, and the run must still save.
_IF_ANYONE_READS = contextlib.suppress(BrokenPipeError)


def say(text: str) -> None:
  """Prints above the progress bar."""
  with _IF_ANYONE_READS:
    tqdm.tqdm.write(text)
    sys.stdout.flush()


class Reporter:
  """The progress bar, the metrics, the stored episodes and the curve."""

  def __init__(self, folder: RunFolder, config: Config, chat: Chat, start: int):
    """Takes up a run after step `start`, and drops what was written for later ones."""
    self._folder, self._config, self._chat = folder, config, chat
    self._log = metrics.MetricsLog(folder, metrics.read(folder, start))
    self._bar: tqdm.tqdm | None = None
    self._step, self._skipped = start, 0
    for path in (folder.local / EPISODES).glob("*.jsonl"):
      if path.stem.isdigit() and int(path.stem) > start:
        path.unlink()

  def step(self, line: Line, sample: Trajectory | None) -> None:
    """Reports one step, and now and then the episodes of its first group."""
    self._log.write(line)
    self._step = step = line["step"]
    with _IF_ANYONE_READS:
      self._advance_bar(line)
    if line["grad_norm"] is None and line["skipped_updates"] >= 2 * self._skipped:
      self._skipped = line["skipped_updates"]
      say(
        f"Step {step}: a gradient was not finite, and its update was skipped "
        f"({self._skipped} so far). Check the rewards, or lower --optim.learning_rate."
      )
    every = self._config.train.episodes_every
    if sample is not None and every and (step == 1 or step % every == 0):
      records = episodes.as_records(sample, step, self._chat, self._config.agent)
      text = "".join(json.dumps(record) + "\n" for record in records)
      self._folder.write(f"{EPISODES}/{step:06}.jsonl", text.encode())
      say(episodes.transcript(records[0], self._chat))

  def flush(self) -> None:
    """Draws the curve, and puts everything where it survives a kill."""
    self._log.sync()
    if lines := metrics.read(self._folder, self._step):
      config = self._config
      names = config.data.path or config.env.name, config.model.name, config.algo.name
      seeds = f"seed {config.seed}" if config.seeds == 1 else f"{config.seeds} seeds"
      title = ", ".join([*map(os.path.basename, names), seeds])
      self._folder.write(CURVE, curve.draw(lines, title))
    self._folder.publish()

  def close(self) -> None:
    """Closes the bar and the logs."""
    if self._bar is not None:
      with _IF_ANYONE_READS:
        self._bar.close()
    self._log.close()
    self._folder.publish()

  def _advance_bar(self, line: Line) -> None:
    step = line["step"]
    if self._bar is None:  # Made after the first step, so compiling spoils no estimate.
      self._bar = tqdm.tqdm(
        total=self._config.train.steps,
        initial=step,
        unit="step",
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 15,
      )
    name = metrics.headline(self._config)
    self._bar.set_postfix({name: line[name]}, refresh=False)
    self._bar.update(step - self._bar.n)
