"""The places that a run's metrics are written to, behind one interface."""

import dataclasses
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Protocol

from tensorboardX import event_file_writer, summary
from tensorboardX.proto import event_pb2

from arl_jax._utils import imports
from arl_jax.config import root as configs
from arl_jax.config.root import Config
from arl_jax.errors import UsageError, first_line
from arl_jax.run.storage.folder import RunFolder
from arl_jax.run.storage.metrics import METRICS, Line

_WANDB = "wandb.json"


class Writer(Protocol):
  """Holds each step once. It is opened with the lines that a checkpoint vouches for."""

  def write(self, line: Line) -> None:
    """Adds the next step. Lines may differ in their keys."""

  def flush(self) -> None:
    """Puts the lines where they survive a kill, before a checkpoint counts on them."""

  def close(self) -> None:
    """Ends the writing."""


def check(config: Config) -> None:
  """Refuses a writer that is not installed."""
  if config.train.wandb_project:
    imports.require("wandb", "wandb")


def opened(
  folder: RunFolder, config: Config, earlier: Sequence[Line]
) -> Iterator[Writer]:
  """Opens the run's writers, one after the other."""
  yield _JsonLines(folder, earlier)
  yield _TensorBoard(folder, earlier)
  if config.train.wandb_project:
    yield _WeightsAndBiases(folder, config, earlier)


class _JsonLines:
  """`metrics.jsonl`, the record that the others mirror."""

  def __init__(self, folder: RunFolder, earlier: Sequence[Line]):
    folder.write(METRICS, "".join(json.dumps(line) + "\n" for line in earlier).encode())
    self._file = (folder.local / METRICS).open("a")

  def write(self, line: Line) -> None:
    print(json.dumps(line), file=self._file, flush=True)

  def flush(self) -> None:
    os.fsync(self._file.fileno())

  def close(self) -> None:
    self._file.close()


class _TensorBoard:
  """One event file, made anew at each start."""

  def __init__(self, folder: RunFolder, earlier: Sequence[Line]):
    for events in folder.local.glob("events.out.tfevents.*"):
      events.unlink()
    # Not `SummaryWriter`: a full disk kills its thread, and the run then waits forever.
    self._events = event_file_writer.EventsWriter(str(folder.local / "events"))
    for line in earlier:
      self.write(line)

  def write(self, line: Line) -> None:
    for name, value in _scalars(line).items():
      event = event_pb2.Event(
        wall_time=time.time(), step=line["step"], summary=summary.scalar(name, value)
      )
      self._events.write_event(event)
    self.flush()

  def flush(self) -> None:
    self._events.flush()

  def close(self) -> None:
    self._events.close()


class _WeightsAndBiases:
  """One run there for each folder. It cannot take steps back, so none is sent twice."""

  def __init__(self, folder: RunFolder, config: Config, earlier: Sequence[Line]):
    import wandb

    self._folder, project = folder, config.train.wandb_project
    self._sent = _Sent.read(folder, project)
    try:
      self._run = wandb.init(
        project=project,
        id=self._sent.id,
        resume="allow",
        reinit="create_new",
        name=str(folder),
        dir=folder.local,
        settings=wandb.Settings(console="off", quiet=True),
      )
    except wandb.Error as error:
      raise UsageError(
        f"Weights & Biases did not start: {first_line(error)} "
        "Run `wandb login`, set WANDB_MODE=offline, or use --train.wandb_project=''."
      ) from None
    self._run.config.update(configs.flatten(config), allow_val_change=True)
    if not self._run.offline:  # Then the server knows best what has reached it.
      self._sent.step = self._run.step - 1
    self._sent.write(folder)
    for line in earlier:
      self.write(line)

  def write(self, line: Line) -> None:
    if line["step"] > self._sent.step:
      self._sent.step = line["step"]
      if self._run.offline:
        self._sent.write(self._folder)
      self._run.log(_scalars(line), step=line["step"], commit=True)

  def flush(self) -> None:
    """Nothing: a process of its own sends the lines."""

  def close(self) -> None:
    self._run.finish()


@dataclasses.dataclass
class _Sent:
  """The run in Weights & Biases that a folder has, and the last step given to it."""

  project: str
  id: str
  step: int

  @classmethod
  def read(cls, folder: RunFolder, project: str) -> "_Sent":
    if (path := folder.local / _WANDB).exists():
      try:
        sent = cls(**json.loads(path.read_bytes()))
      except (ValueError, TypeError):
        raise UsageError(
          f"{folder}/{_WANDB} is damaged. Remove it, and a new run in Weights & Biases "
          "gets all the steps."
        ) from None
      if sent.project == project:
        return sent
    return cls(project, uuid.uuid4().hex[:12], 0)

  def write(self, folder: RunFolder) -> None:
    folder.write(_WANDB, json.dumps(dataclasses.asdict(self)).encode())


def _scalars(line: Line) -> dict[str, float]:
  return {x: y for x, y in line.items() if x != "step" and isinstance(y, int | float)}
