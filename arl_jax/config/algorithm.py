"""An algorithm as a set of independent choices."""

import dataclasses
from typing import Any

from arl_jax.config.base import Settings, setting
from arl_jax.config.methods import METHODS, OFFLINE
from arl_jax.errors import UsageError, unknown

BY_METHOD: Any = "by method"
"""The default of a field that `Algorithm.name` decides."""

REWARD_MODELS = ("process_reward_model", "reward_model")
_IN_GROUPS = ("grpo", "rloo", "gigpo")
_WITH_CRITIC = ("gae", "turn_gae")
_OTHER_ESTIMATORS = (
  *("reinforce", "turn_returns", "reinforce_pp", "forks", "constant", "teacher"),
)
# A value other than the default would be ignored by a stage that plays nothing.
_ONLINE_ONLY = (
  "estimator",
  "aggregation",
  "keep",
  "rounds",
  "forks",
  "critic",
  "correction",
  "kl_coef",
  "replay_groups",
  "cost",
  "teacher",
  "reward_model",
  "process_reward_model",
  "epochs",
  "minibatches",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm(Settings):
  """How episodes, or examples, become a gradient.

  >>> Algorithm(name="ppo").estimator, Algorithm(name="ppo", clip_high=0.3).clip_high
  ('gae', 0.3)
  """

  prefix = "algo."

  name: str = setting("grpo", "The method, which sets its choices.", choices=METHODS)

  estimator: str = setting(
    BY_METHOD,
    "How rewards become advantages.",
    choices=(*_IN_GROUPS, *_WITH_CRITIC, *_OTHER_ESTIMATORS),
    pluggable=True,
  )
  normalize: bool = setting(BY_METHOD, "Whether advantages are standardised.")
  gamma: float = setting(
    BY_METHOD, "The discount, for each of the estimator's steps.", least=0, most=1
  )
  lam: float = setting(0.95, "GAE's lambda.", least=0, most=1)
  step_weight: float = setting(1.0, "Weight of GiGPO's same-state term.", least=0)
  forks: int = setting(
    BY_METHOD, "Copies that play on from each turn, to value it.", least=0, most=1024
  )
  critic: bool = setting(
    False, "Train a value head on the returns, whatever the estimator, as for search."
  )

  loss: str = setting(
    BY_METHOD,
    "What is minimised.",
    choices=("ppo", "cispo", "sapo", "gmpo", "reinforce", *OFFLINE),
    pluggable=True,
  )
  ratio: str = setting(
    BY_METHOD,
    "The tokens that share one ratio, their geometric mean.",
    choices=("token", "turn", "sequence"),
  )
  clip_low: float = setting(BY_METHOD, "Ratios are clipped at 1 minus this.", least=0)
  clip_high: float = setting(BY_METHOD, "Ratios are clipped at 1 plus this.", least=0)
  dual_clip: float = setting(
    0.0, "Above 1, the largest ratio that counts for a negative advantage.", least=0
  )
  tau_pos: float = setting(1.0, "SAPO's gate for positive advantages.", above=0)
  tau_neg: float = setting(1.05, "SAPO's gate for the others.", above=0)
  aggregation: str = setting(
    BY_METHOD,
    "How token losses become one number.",
    choices=("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "dr-grpo"),
  )
  value_coef: float = setting(0.5, "Weight of the critic's loss.", least=0)
  value_clip: float = setting(0.0, "Clip on a value's change; 0 for none.", least=0)
  entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", least=0)
  epochs: int = setting(1, "Passes over each step's episodes.", least=1)
  minibatches: int = setting(1, "Optimizer updates in each pass.", least=1)

  keep: str = setting(
    BY_METHOD,
    "What is trained on: groups whose returns differ (mixed) or vary most (varied), "
    "episodes that succeed (won), or each group's best.",
    choices=("all", "mixed", "varied", "won", "best"),
  )
  keep_share: float = setting(0.25, "Of the groups, for 'varied'.", above=0, most=1)
  rounds: int = setting(
    BY_METHOD, "The most batches that a step plays, to replace tied groups.", least=1
  )
  overlong_penalty: float = setting(
    BY_METHOD, "For an action that uses all its budget of free tokens.", least=0
  )
  overlong_share: float = setting(
    0.2, "The last part of the budget, in which that penalty rises.", above=0, most=1
  )

  kl_coef: float = setting(0.0, "Weight of the KL to the starting policy.", least=0)
  kl_in: str = setting(BY_METHOD, "Where that KL goes.", choices=("loss", "reward"))
  kl_estimator: str = setting(
    "k3", "Of that KL; in the reward it is k1.", choices=("k1", "k2", "k3")
  )
  kl_target: float = setting(
    0.0, "If above 0, kl_coef adapts to hold the KL for each token here.", least=0
  )
  kl_rate: float = setting(0.1, "How fast it adapts.", above=0, most=1)
  cost: str = setting(
    "",
    "What to hold under a budget: tokens, turns, invalid, unsafe, or a cost that the "
    "environment reports.",
  )
  cost_budget: float = setting(0.0, "The mean cost allowed for an episode.", least=0)
  cost_rate: float = setting(0.02, "The Lagrange multiplier's step size.", above=0)

  replay_groups: int = setting(0, "Earlier groups added to each step.", least=0)
  replay_steps: int = setting(4, "The most steps old that they may be.", least=1)
  correction: str = setting(
    "auto",
    "Truncated importance weights against the sampler. 'auto' is 'token' with "
    "replay or in bfloat16, and otherwise 'none'.",
    choices=("auto", "none", "token", "sequence"),
  )
  max_weight: float = setting(2.0, "The largest importance weight.", above=0)

  teacher: str = setting("", "For distill: a hub name, a model's folder or a run.")
  reward_model: str = setting("", "A run of reward_model, to score each episode.")
  process_reward_model: str = setting("", "A run of that stage, to score each turn.")
  env_coef: float = setting(1.0, "Weight of the environment's own rewards.", least=0)

  beta: float = setting(BY_METHOD, "Of the preference losses.", above=0)
  margin: float = setting(BY_METHOD, "Of simpo and reward_model.", least=0)
  label_smoothing: float = setting(0.0, "Of dpo.", least=0, most=0.5)
  desirable_weight: float = setting(1.0, "Of kto's good examples.", least=0)
  undesirable_weight: float = setting(1.0, "Of kto's bad examples.", least=0)

  def __post_init__(self) -> None:
    if self.name not in METHODS:
      raise unknown("algo.name", self.name, METHODS)
    for field, value in METHODS[self.name].items():
      if getattr(self, field) is BY_METHOD:
        object.__setattr__(self, field, value)
    super().__post_init__()
    if 0 < self.dual_clip <= 1:
      raise UsageError(f"algo.dual_clip must be 0 or above 1, not {self.dual_clip}.")
    if self.kl_target and not self.kl_coef:
      raise UsageError("algo.kl_target adapts a weight. Set its start, --algo.kl_coef.")
    if self.cost_budget and not self.cost:
      raise UsageError("algo.cost_budget limits a cost. Name one in --algo.cost.")
    if not (self.env_coef or self.aux_models):
      raise UsageError("algo.env_coef=0 leaves no reward. Set --algo.reward_model.")
    if self.estimator == "constant" and self.normalize:
      raise UsageError("A constant, standardised, is 0. Use --algo.normalize=false.")
    if self.estimator == "teacher" and not self.teacher:
      raise UsageError("Distillation needs a model to learn from. Set --algo.teacher.")
    if self.estimator == "forks" and not (self.forks and self.gamma == 1):
      raise UsageError("The estimator forks needs --algo.forks above 0, and gamma 1.")
    if self.forks and self.estimator != "forks" and ":" not in self.estimator:
      raise UsageError("algo.forks is used only by --algo.estimator=forks.")
    if self.teacher and self.estimator != "teacher":
      raise UsageError("algo.teacher is used only by --algo.name=distill.")
    for field in _ONLINE_ONLY if self.is_offline else ():
      if getattr(self, field) != METHODS[self.name].get(
        field, getattr(Algorithm, field)
      ):
        raise UsageError(
          f"{self.loss} learns from examples, and has no use for algo.{field}. Leave "
          "that out."
        )

  @property
  def is_offline(self) -> bool:
    """Whether it learns from examples, and plays nothing."""
    return self.loss in OFFLINE

  @property
  def has_critic(self) -> bool:
    """Whether the model needs a value head."""
    if self.is_offline:
      return self.loss in REWARD_MODELS
    return self.critic or self.bootstraps

  @property
  def bootstraps(self) -> bool:
    """Whether the estimator itself uses the critic."""
    return self.estimator in _WITH_CRITIC

  @property
  def has_reference(self) -> bool:
    """Whether the starting weights are needed throughout."""
    return self.kl_coef > 0 or self.loss in ("dpo", "ipo", "kto")

  @property
  def compares_episodes(self) -> bool:
    """Whether a group must have more than one."""
    filters = self.keep in ("mixed", "varied", "best") or self.rounds > 1
    return filters or self.estimator in _IN_GROUPS

  @property
  def aux_models(self) -> dict[str, str]:
    """The other models that a step consults, by role."""
    return {
      role: name
      for role in ("teacher", *REWARD_MODELS)
      if (name := getattr(self, role))
    }
