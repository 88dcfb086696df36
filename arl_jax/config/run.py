"""The `mesh`, `hosts`, `train` and `eval` flags."""

import dataclasses

from arl_jax._utils import imports
from arl_jax.config.base import Settings, setting
from arl_jax.errors import UsageError

MAX_SEED = 2**32 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig(Settings):
  """How the work is split over devices. One axis may be -1, for all that are left."""

  prefix = "mesh."

  data: int = setting(1, "Splits the batch.", least=-1)
  fsdp: int = setting(1, "Splits the batch, weights and optimizer state.", least=-1)
  tensor: int = setting(1, "Splits heads, MLP and vocabulary.", least=-1)

  def __post_init__(self) -> None:
    super().__post_init__()
    sizes = dataclasses.astuple(self)
    if 0 in sizes or sizes.count(-1) > 1:
      raise UsageError(
        f"The mesh {sizes} needs sizes of at least 1; one of them may be -1."
      )

  @property
  def devices(self) -> int:
    """The fewest that it takes."""
    return abs(self.data * self.fsdp * self.tensor)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostsConfig(Settings):
  """How the processes of a run on many hosts find each other."""

  prefix = "hosts."

  auto: bool = setting(False, "Take the three below from the TPU VM, or from Slurm.")
  coordinator: str = setting("", "host:port of process 0.")
  count: int = setting(1, "The number of processes.", least=1)
  index: int = setting(0, "This process's number, from 0.", least=0)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.index >= self.count:
      raise UsageError(f"hosts.index must be below hosts.count ({self.count}).")
    if self.count > 1 and not self.coordinator.rpartition(":")[2].isdigit():
      raise UsageError("hosts.count needs --hosts.coordinator=HOST:PORT, of process 0.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
  """The run's length, saving and logging. A resumed run may change all but `hooks`."""

  prefix = "train."

  steps: int = setting(100, "The step at which the run ends.", least=0, most=2**31 - 1)
  checkpoint_every: int = setting(
    50, "Steps between checkpoints; 0 saves only at the end.", least=0
  )
  keep_checkpoints: int = setting(2, "How many to keep, beside the best.", least=1)
  episodes_every: int = setting(
    50, "Steps between storing a group and printing an episode; 0 for never.", least=0
  )
  microbatch_tokens: int = setting(
    0,
    "Tokens that a device handles at once in the update. 0 means 512 on a CPU, and "
    "4096 on an accelerator.",
    least=0,
  )
  compilation_cache: str = setting(
    "~/.cache/arl_jax",
    "Where compiled programs are kept, unless JAX has a cache set; empty for nowhere.",
  )
  hooks: tuple[str, ...] = setting(
    (), "Your own subclasses of arl_jax.StepHook, as module:Class, with commas between."
  )
  wandb_project: str = setting("", "Also logs to this project of Weights & Biases.")

  def __post_init__(self) -> None:
    super().__post_init__()
    names = (imports.name_of(x) if callable(x) else str(x) for x in self.hooks)
    object.__setattr__(self, "hooks", tuple(names))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(Settings):
  """What `eval` plays, and which weights it and `export` take."""

  prefix = "eval."

  episodes: int = setting(
    512, "The tasks that are played; a hosted environment may have fewer.", least=1
  )
  every: int = setting(0, "Steps between evaluations in training; 0 for none.", least=0)
  seed: int = setting(0, "Of the tasks and the sampling.", least=0, most=MAX_SEED)
  samples: int = setting(1, "The times that each task is played.", least=1, most=4096)
  choose: str = setting(
    "all",
    "Which of those count: all, the one with the highest return, or one with the "
    "commonest answer.",
    choices=("all", "best", "vote"),
  )
  checkpoint: str = setting("latest", "'latest', 'best' or a step; for export too.")
  member: int = setting(0, "Which of many seeds `export` takes, from 0.", least=0)
  play: bool = setting(
    False, "After an offline stage, play the environment, not the held-out examples."
  )
