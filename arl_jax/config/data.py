"""The `tasks`, `data` and `demos` flags: where tasks and examples come from."""

import dataclasses

from arl_jax.config.base import Settings, setting
from arl_jax.config.optimizer import OPTIMIZERS
from arl_jax.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class TasksConfig(Settings):
  """The tasks of a hosted environment."""

  prefix = "tasks."

  path: str = setting(
    "",
    "JSON Lines, JSON, CSV, TSV, Parquet, tfds:NAME, or the environment's own files.",
  )
  test_path: str = setting("", "Held-out tasks, in place of a share of the others.")
  test_share: float = setting(0.1, "The share that is held out.", least=0, most=0.9)
  columns: dict[str, str] = setting(
    {}, "The column for each meaning: {prompt: question}, or --tasks.columns.prompt=..."
  )

  def __post_init__(self) -> None:
    super().__post_init__()
    if not all(isinstance(x, str) for x in self.columns.values()):
      raise UsageError(f"tasks.columns takes names of columns, not {self.columns}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
  """The examples of an offline stage."""

  prefix = "data."

  path: str = setting("", "A JSON Lines file, or a JSON list, in one of TRL's layouts.")
  test_path: str = setting("", "Held-out examples, in place of a share of the others.")
  test_share: float = setting(0.1, "The share that is held out.", least=0, most=0.9)
  thinking_share: float = setting(
    1.0, "Of the expert's episodes, those that show its thoughts.", least=0, most=1
  )
  expert_episodes: int = setting(
    0,
    "For sft, in place of a file: episodes that the environment's expert plays.",
    least=0,
    most=1_000_000,
  )
  batch: int = setting(32, "Examples in a step.", least=1)
  max_tokens: int = setting(2048, "The most tokens in a conversation.", least=2)
  skip_long: bool = setting(False, "Leave out longer ones, which are else refused.")

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.path and self.expert_episodes:
      raise UsageError(
        "Give data.path or data.expert_episodes, not both. Clear one, with "
        "--data.path= or --data.expert_episodes=0."
      )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DemosConfig(Settings):
  """Fine-tuning on the expert's episodes before RL, as a run in the folder `demos`."""

  prefix = "demos."

  steps: int = setting(0, "With 0 there is none.", least=0, most=2**31 - 1)
  episodes: int = setting(1000, "That the expert plays.", least=1, most=1_000_000)
  batch: int = setting(32, "Episodes, or contexts of them, in a step.", least=1)
  optimizer: str = setting("adamw", "As optim.name.", choices=OPTIMIZERS)
  learning_rate: float = setting(1e-4, "The peak, from which it falls evenly.", above=0)
