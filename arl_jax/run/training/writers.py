"""Metric loggers: `metrics.jsonl`, TensorBoard and Weights & Biases (wandb)."""

import dataclasses
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence

from tensorboardX import event_file_writer, summary
from tensorboardX.proto import event_pb2

from arl_jax._utils import imports
from arl_jax.config import root as configs
from arl_jax.config.root import Config
from arl_jax.errors import UsageError, first_line
from arl_jax.run.storage.folder import RunFolder
from arl_jax.run.storage.metrics import METRICS, Line

_WANDB = "wandb.json"


class Writer:
  """Logs each step once. It is opened with the lines up to the resumed checkpoint."""

  def write(self, line: Line) -> None:
    """Adds the next step. Lines may differ in their keys."""

  def flush(self) -> None:
    """Makes the lines survive a kill. It is called before each checkpoint."""

  def close(self) -> None:
    """Closes the log."""


def check(config: Config) -> None:
  """Refuses a writer that is not installed."""
  if config.train.wandb_project:
    imports.require("wandb", "wandb")


def opened(
  folder: RunFolder, config: Config, earlier: Sequence[Line]
) -> Iterator[Writer]:
  """Opens the run's writers, one at a time."""
  yield _JsonLines(folder, earlier)
  yield _TensorBoard(folder, earlier)
  if config.train.wandb_project:
    yield _WeightsAndBiases(folder, config, earlier)


class _JsonLines(Writer):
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


class _TensorBoard(Writer):
  """One event file, rewritten at each start."""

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
    self._events.flush()

  def close(self) -> None:
    self._events.close()


class _WeightsAndBiases(Writer):
  """One wandb run per folder. It cannot delete steps, so none is sent twice."""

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
    if not self._run.offline:  # Online, the server knows which steps it has.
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

  def close(self) -> None:
    self._run.finish()


@dataclasses.dataclass
class _Sent:
  """A folder's wandb run, and the last step that was sent to it."""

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
