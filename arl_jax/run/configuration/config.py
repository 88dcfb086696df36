"""The one config. Each field is a YAML key and a dotted flag."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from arl_jax.abilities import (
  Abilities,
  MemoryConfig,
  OpponentConfig,
  ReflectionConfig,
  SearchConfig,
  SelfTrainingConfig,
  VisionConfig,
)
from arl_jax.data.config import DataConfig, TasksConfig
from arl_jax.errors import UsageError
from arl_jax.learn.algorithm import Algorithm
from arl_jax.learn.curriculum import Curriculum
from arl_jax.learn.optimizer import OPTIMIZERS, Optimizer
from arl_jax.policy.config import AgentConfig
from arl_jax.rollout.config import RolloutConfig
from arl_jax.settings import Settings, setting
from arl_jax.wrapping import PerturbConfig, RewardConfig

_MAX_SEED = 2**32 - 1
# These see only whole returns, or compare returns from one and the same state.
_BLIND_TO_PROGRESS = (
  "reinforce",
  "rloo",
  "grpo",
  "gigpo",
  "forks",
  "constant",
  "teacher",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
  """The model, and what of it is trained."""

  prefix = "model."

  name: str = setting(
    "tiny",
    "A hub name, a model's folder, a run, 'tiny', or module:Class.",
  )
  tokenizer: str = setting(
    "",
    "A hub name, a folder, a run, or 'builtin', which is made from the environment's "
    "words. Empty means the model's own, or 'builtin' if it has none.",
  )
  dtype: str = setting(
    "auto",
    "For compute; trained weights are kept in float32. 'auto' takes the faster one.",
    choices=("auto", "float32", "bfloat16"),
  )
  random_weights: bool = setting(False, "Take only the architecture from model.name.")
  lora_rank: int = setting(0, "Train adapters of this rank; 0 for none.", least=0)
  lora_alpha: float = setting(16.0, "Adapters are scaled by alpha / rank.", above=0)
  frozen_layers: int = setting(0, "The lowest layers that are not trained.", least=0)
  remat: bool = setting(False, "Compute activations again in the backward pass.")
  fused_attention: bool = setting(
    True, "In bfloat16, use cuDNN's kernel on an NVIDIA GPU, and splash on a TPU."
  )
  width: int = setting(64, "The tiny model's width.", least=1)
  layers: int = setting(2, "The tiny model's layers.", least=1)
  heads: int = setting(4, "The tiny model's query heads.", least=1)
  kv_heads: int = setting(2, "The tiny model's key and value heads.", least=1)
  max_positions: int = setting(4096, "The tiny model's longest context.", least=1)
  image_size: int = setting(
    0,
    "The side of the images that the tiny model sees; 0 for none.",
    least=0,
    most=4096,
  )
  patch_size: int = setting(4, "The side of a patch of those images.", least=1)
  image_tokens: int = setting(1, "The positions that one takes, a square.", least=1)
  vision_layers: int = setting(1, "Of the tiny model's image encoder.", least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvConfig(Settings):
  """The environment."""

  prefix = "env."

  name: str = setting(
    "guess", "One that `arl-jax envs` lists, module:Class, or a mixture: a+b."
  )
  options: dict[str, Any] = setting(
    {}, "The environment's arguments: {size: 5}. One alone is --env.options.size=5."
  )
  unsandboxed: bool = setting(
    False, "Without bubblewrap, run the model's code with all your rights. Not stored."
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
  """The length of a run and its upkeep. A resumed run may change any of these."""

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
  wandb_project: str = setting("", "Also logs to this project of Weights & Biases.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(Settings):
  """What `eval` plays, and which weights it and `export` take."""

  prefix = "eval."

  episodes: int = setting(
    512, "The tasks that are played; a hosted environment may have fewer.", least=1
  )
  every: int = setting(0, "Steps between evaluations in training; 0 for none.", least=0)
  seed: int = setting(0, "Of the tasks and the sampling.", least=0, most=_MAX_SEED)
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Settings):
  """Everything about a run."""

  workdir: str = setting("", "The run's folder.")
  seed: int = setting(0, "Of the weights and all episodes.", least=0, most=_MAX_SEED)
  seeds: int = setting(
    1, "Trains so many seeds at once, from `seed` on.", least=1, most=1024
  )
  model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
  env: EnvConfig = dataclasses.field(default_factory=EnvConfig)
  tasks: TasksConfig = dataclasses.field(default_factory=TasksConfig)
  reward: RewardConfig = dataclasses.field(default_factory=RewardConfig)
  perturb: PerturbConfig = dataclasses.field(default_factory=PerturbConfig)
  curriculum: Curriculum = dataclasses.field(default_factory=Curriculum)
  demos: DemosConfig = dataclasses.field(default_factory=DemosConfig)
  agent: AgentConfig = dataclasses.field(default_factory=AgentConfig)
  search: SearchConfig = dataclasses.field(default_factory=SearchConfig)
  memory: MemoryConfig = dataclasses.field(default_factory=MemoryConfig)
  reflection: ReflectionConfig = dataclasses.field(default_factory=ReflectionConfig)
  self_training: SelfTrainingConfig = dataclasses.field(
    default_factory=SelfTrainingConfig
  )
  opponent: OpponentConfig = dataclasses.field(default_factory=OpponentConfig)
  vision: VisionConfig = dataclasses.field(default_factory=VisionConfig)
  rollout: RolloutConfig = dataclasses.field(default_factory=RolloutConfig)
  data: DataConfig = dataclasses.field(default_factory=DataConfig)
  algo: Algorithm = dataclasses.field(default_factory=Algorithm)
  optim: Optimizer = dataclasses.field(default_factory=Optimizer)
  mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
  hosts: HostsConfig = dataclasses.field(default_factory=HostsConfig)
  train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
  eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.seed + self.seeds - 1 > _MAX_SEED:
      raise UsageError(f"The last seed must be at most {_MAX_SEED}. Lower --seed.")
    if self.eval.member >= self.seeds:
      raise UsageError(f"eval.member must be below seeds ({self.seeds}).")
    data, algo = self.data, self.algo
    if self.demos.steps and ":" in self.model.name:
      raise UsageError("demos.steps needs the built-in decoder. Set --demos.steps=0.")
    if self.reward.progress and algo.estimator in _BLIND_TO_PROGRESS:
      raise UsageError(
        f"reward.progress cancels out under the estimator {algo.estimator}. Leave it "
        "out, or use --algo.name=ppo or --algo.estimator=turn_returns."
      )
    if self.reward.progress and self.rollout.context and not algo.bootstraps:
      raise UsageError(
        "With no critic, reward.progress would pay for being cut at rollout.context. "
        "Leave one of them out, or use --algo.name=ppo."
      )
    if algo.is_offline and not (data.path or data.expert_episodes):
      raise UsageError(f"{algo.loss} learns from examples. Name a file in --data.path.")
    if algo.is_offline and (self.demos.steps or self.curriculum != Curriculum()):
      raise UsageError(
        f"{algo.loss} plays nothing, so it takes neither demos.steps nor a curriculum. "
        "Leave those out, or set --demos.steps=0."
      )
    if data.expert_episodes and algo.loss != "sft":
      raise UsageError("data.expert_episodes is for --algo.name=sft.")
    if data.path and not algo.is_offline:
      raise UsageError(
        f"{algo.name} plays an environment, and reads no data.path. Give a hosted "
        "one's tasks in --tasks.path, or choose an offline stage, such as "
        "--algo.name=sft."
      )

  @property
  def abilities(self) -> Abilities:
    """What the rollout needs to know beyond its batch."""
    return Abilities(
      self.memory, self.search, self.opponent, self.self_training, self.algo.forks
    )

  @property
  def aides(self) -> dict[str, str]:
    """The other models that a step consults, by role."""
    return self.algo.aides | ({} if self.algo.is_offline else self.test_aides)

  @property
  def test_aides(self) -> dict[str, str]:
    """Those that a test episode needs."""
    named = self.algo.aides | {"teacher": "", "opponent": self.opponent.model}
    return {role: name for role, name in named.items() if name}


def _leaves(section: Any) -> Iterator[tuple[str, dataclasses.Field[Any]]]:
  for field in dataclasses.fields(section):
    if field.metadata:
      yield section.prefix + field.name, field
    else:
      yield from _leaves(field.type)


FIELDS = dict(_leaves(Config))
"""Every field, by its dotted name."""

SECTIONS: dict[str, Any] = {
  field.name: field.type for field in dataclasses.fields(Config) if not field.metadata
}


def flatten(config: Config) -> dict[str, Any]:
  """The config's values by dotted name."""
  values = {}
  for name in FIELDS:
    section, _, field = name.rpartition(".")
    values[name] = getattr(getattr(config, section) if section else config, field)
  return values


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
  """Values by dotted name, as a dict of sections."""
  nested: dict[str, Any] = {}
  for name, value in values.items():
    section, _, field = name.rpartition(".")
    (nested.setdefault(section, {}) if section else nested)[field] = value
  return nested


def unflatten(values: Mapping[str, Any]) -> Config:
  """A config with these values, and defaults for the rest."""
  return Config(
    **{
      name: SECTIONS[name](**value) if name in SECTIONS else value
      for name, value in nest(values).items()
    }
  )
