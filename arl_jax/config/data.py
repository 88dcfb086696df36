"""The `tasks`, `data` and `demos` flags: where tasks and examples come from."""

import math
import re
from typing import Any, NamedTuple

from arl_jax.config.base import Settings, section, setting
from arl_jax.config.optimizer import OPTIMIZERS
from arl_jax.errors import UsageError, located, unknown

# Metrics that begin with these names have another meaning.
_RESERVED = [
  "cost",
  "ending",
  "eval",
  "faults",
  "reward",
  "sampled",
  "searched",
  "solver",
]


class SourceConfig(NamedTuple):
  """An entry of `tasks.sources`, with the run's own settings for what it leaves out."""

  env: str
  options: dict[str, Any]
  weight: float
  path: str
  test_path: str
  test_share: float
  columns: dict[str, str]


@section("tasks.")
class TasksConfig(Settings):
  """The dataset of tasks (prompts) for a hosted environment, one in plain Python."""

  path: str = setting("")
  """The dataset: JSON Lines, JSON, CSV, TSV, Parquet, tfds:NAME, or the environment's
  own files."""
  test_path: str = setting("")
  """A dataset of held-out (validation) tasks, used instead of tasks.test_share."""
  test_share: float = setting(0.1, least=0, most=0.9)
  """The share of tasks.path that is held out for evaluation."""
  columns: dict[str, str] = setting({})
  """Maps fields to the dataset's columns: {prompt: question}, or
  --tasks.columns.prompt=question."""
  sources: dict[str, Any] = setting({})
  """A mixture of datasets and environments by name, as in {easy: {path: a.csv, weight:
  3}} or --tasks.sources.easy.path=a.csv. Each may also set env, options, test_path,
  test_share and columns. One of weight 0 is an evaluation set."""

  def __post_init__(self) -> None:
    super().__post_init__()
    if not all(isinstance(x, str) for x in self.columns.values()):
      raise UsageError(f"tasks.columns takes names of columns, not {self.columns}.")
    for name, entries in self.sources.items():
      with located(f"tasks.sources.{name}"):
        _check_source(name, entries)


def _check_source(name: Any, entries: Any) -> None:
  if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)) or name in _RESERVED:
    raise UsageError("Choose another name, of letters, digits, _ and -.")
  if not isinstance(entries, dict):
    raise UsageError(f"It takes entries such as {{path: a.csv}}, not {entries!r}.")
  for key, x in entries.items():
    if key not in SourceConfig._fields:
      raise unknown("setting of a source", key, SourceConfig._fields)
    if key in ("weight", "test_share"):
      most = math.inf if key == "weight" else 0.9
      fits = type(x) in (int, float) and 0 <= x <= most and x < math.inf
      kind = "a number of at least 0" if key == "weight" else "a number from 0 to 0.9"
    elif key == "columns":
      fits = isinstance(x, dict) and all(isinstance(y, str) for y in x.values())
      kind = "names of columns, as in {prompt: question}"
    elif key == "options":
      fits, kind = isinstance(x, dict), "entries such as {size: 5}"
    else:
      fits, kind = isinstance(x, str), "text"
    if not fits:
      raise UsageError(f"{key} takes {kind}, not {x!r}.")
  if entries.get("weight") == 0 and entries.get("path") and entries.get("test_path"):
    raise UsageError("With weight 0 it is only for evaluation. Leave out its path.")


@section("data.")
class DataConfig(Settings):
  """The dataset for an offline stage: SFT, DPO or a reward model."""

  path: str = setting("")
  """The dataset: a JSON Lines file or a JSON list, in one of TRL's dataset formats."""
  test_path: str = setting("")
  """A dataset of held-out (validation) examples, used instead of data.test_share."""
  test_share: float = setting(0.1, least=0, most=0.9)
  """The share of the examples that is held out for evaluation."""
  thinking_share: float = setting(1.0, least=0, most=1)
  """The share of the expert's demonstrations that include its reasoning."""
  expert_episodes: int = setting(0, least=0, most=1_000_000)
  """For sft without a file: the number of demonstrations that the expert generates."""
  batch: int = setting(32, least=1)
  """The batch size of an offline stage, in examples per step."""
  max_tokens: int = setting(2048, least=2)
  """The maximum sequence length of a conversation, in tokens."""
  skip_long: bool = setting(False)
  """Skip conversations over data.max_tokens, instead of stopping with an error."""

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.path and self.expert_episodes:
      raise UsageError(
        "Give data.path or data.expert_episodes, not both. Clear one, with "
        "--data.path= or --data.expert_episodes=0."
      )


@section("demos.")
class DemosConfig(Settings):
  """An SFT warm start on the expert's episodes, as a run in the subfolder `demos`."""

  steps: int = setting(0, least=0, most=2**31 - 1)
  """The number of SFT steps on the expert's demonstrations before RL; 0 for none."""
  episodes: int = setting(1000, least=1, most=1_000_000)
  """The number of demonstrations that the environment's expert generates."""
  batch: int = setting(32, least=1)
  """The SFT batch size, in episodes, or in contexts if episodes have several."""
  optimizer: str = setting("adamw", choices=OPTIMIZERS)
  """The optimizer for SFT on the demonstrations."""
  learning_rate: float = setting(1e-4, above=0)
  """The peak learning rate for SFT on the demonstrations. It decays linearly."""
