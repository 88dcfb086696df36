"""The one config. Each field is a YAML key and a dotted flag."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping
from dataclasses import field as part
from typing import Any

from arl_jax.config import features, run
from arl_jax.config.agent import AgentConfig
from arl_jax.config.algorithm import IN_GROUPS, Algorithm
from arl_jax.config.base import Settings, section, setting
from arl_jax.config.data import DataConfig, DemosConfig, TasksConfig
from arl_jax.config.env import EnvConfig, PerturbConfig, RewardConfig
from arl_jax.config.model import ModelConfig
from arl_jax.config.optimizer import OptimizerConfig
from arl_jax.config.rollout import RolloutConfig
from arl_jax.errors import UsageError

# Estimators that see only whole returns, or compare returns from the same state.
_BLIND_TO_PROGRESS = *IN_GROUPS, "reinforce", "forks", "constant", "teacher"


@section("")
class Config(Settings):
  """Everything about a run."""

  workdir: str = setting("")
  """The run's output folder. Training in the same folder again resumes the run."""
  seed: int = setting(0, least=0, most=run.MAX_SEED)
  """The random seed of the initial weights and of all episodes."""
  seeds: int = setting(1, least=1, most=1024)
  """The number of seeds that are trained at once, counting up from `seed`."""
  model: ModelConfig = part(default_factory=ModelConfig)
  env: EnvConfig = part(default_factory=EnvConfig)
  tasks: TasksConfig = part(default_factory=TasksConfig)
  reward: RewardConfig = part(default_factory=RewardConfig)
  perturb: PerturbConfig = part(default_factory=PerturbConfig)
  curriculum: features.CurriculumConfig = part(
    default_factory=features.CurriculumConfig
  )
  demos: DemosConfig = part(default_factory=DemosConfig)
  agent: AgentConfig = part(default_factory=AgentConfig)
  search: features.SearchConfig = part(default_factory=features.SearchConfig)
  memory: features.MemoryConfig = part(default_factory=features.MemoryConfig)
  reflection: features.ReflectionConfig = part(
    default_factory=features.ReflectionConfig
  )
  self_training: features.SelfTrainingConfig = part(
    default_factory=features.SelfTrainingConfig
  )
  opponent: features.OpponentConfig = part(default_factory=features.OpponentConfig)
  vision: features.VisionConfig = part(default_factory=features.VisionConfig)
  rollout: RolloutConfig = part(default_factory=RolloutConfig)
  data: DataConfig = part(default_factory=DataConfig)
  algo: Algorithm = part(default_factory=Algorithm)
  optim: OptimizerConfig = part(default_factory=OptimizerConfig)
  mesh: run.MeshConfig = part(default_factory=run.MeshConfig)
  hosts: run.HostsConfig = part(default_factory=run.HostsConfig)
  train: run.TrainConfig = part(default_factory=run.TrainConfig)
  eval: run.EvalConfig = part(default_factory=run.EvalConfig)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.seed + self.seeds - 1 > run.MAX_SEED:
      raise UsageError(f"The last seed must be at most {run.MAX_SEED}. Lower --seed.")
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
    if algo.is_offline and (
      self.demos.steps or self.curriculum != features.CurriculumConfig()
    ):
      raise UsageError(
        f"{algo.loss} has no rollouts, so it takes neither demos.steps nor a "
        "curriculum. Leave those flags out, or set --demos.steps=0."
      )
    if not (algo.env_coef or algo.aux_models or self.train.hooks):
      raise UsageError("algo.env_coef=0 leaves no reward. Set --algo.reward_model.")
    if algo.is_offline and self.train.hooks:
      raise UsageError(
        f"{algo.loss} has no rollouts, and calls no train.hooks. Leave them out."
      )
    if data.expert_episodes and algo.loss != "sft":
      raise UsageError("data.expert_episodes is for --algo.name=sft.")
    if data.path and not algo.is_offline:
      raise UsageError(
        f"{algo.name} plays an environment, and reads no data.path. Give a hosted "
        "environment's tasks in --tasks.path, or choose an offline stage, such as "
        "--algo.name=sft."
      )

  @property
  def aux_models(self) -> dict[str, str]:
    """The names of the auxiliary models that a training step needs, by role."""
    return self.algo.aux_models | ({} if self.algo.is_offline else self.test_aux_models)

  @property
  def test_aux_models(self) -> dict[str, str]:
    """The names of the auxiliary models that evaluation needs, by role."""
    named = self.algo.aux_models | {"teacher": "", "opponent": self.opponent.model}
    return {role: name for role, name in named.items() if name}


def _leaves(settings: Any) -> Iterator[tuple[str, dataclasses.Field[Any]]]:
  for field in dataclasses.fields(settings):
    if field.metadata:
      yield settings.prefix + field.name, field
    else:
      yield from _leaves(field.type)


FIELDS = dict(_leaves(Config))
"""Every field, by its dotted name."""

SECTIONS: dict[str, Any] = {
  field.name: field.type for field in dataclasses.fields(Config) if not field.metadata
}


def flatten(config: Config) -> dict[str, Any]:
  """The config's values by dotted name."""
  return {name: operator.attrgetter(name)(config) for name in FIELDS}


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
  """Values by dotted name, as a dict of sections."""
  nested: dict[str, Any] = {}
  for name, value in values.items():
    group, _, field = name.rpartition(".")
    (nested.setdefault(group, {}) if group else nested)[field] = value
  return nested


def unflatten(values: Mapping[str, Any]) -> Config:
  """A config with these values, and defaults for the rest."""
  return Config(
    **{
      name: SECTIONS[name](**value) if name in SECTIONS else value
      for name, value in nest(values).items()
    }
  )
