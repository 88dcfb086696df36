"""The `tasks`, `data` and `demos` flags: where tasks and examples come from."""

from arl_jax.config.base import Settings, section, setting
from arl_jax.config.optimizer import OPTIMIZERS
from arl_jax.errors import UsageError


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

  def __post_init__(self) -> None:
    super().__post_init__()
    if not all(isinstance(x, str) for x in self.columns.values()):
      raise UsageError(f"tasks.columns takes names of columns, not {self.columns}.")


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
