"""`StepHook`, the seam by which a feature takes part in a training step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from arl_jax.config.root import Config
from arl_jax.learn.forward import Scores
from arl_jax.learn.objective import Batch
from arl_jax.rollout.base import Tasks
from arl_jax.trajectory import Trajectory


@dataclasses.dataclass
class HookContext:
  """What a hook's methods are given beside their input.

  Attributes:
    state: The hook's own. Assign to it from `after_rollout` on.
    metrics: The step's scalar metrics so far. Add to it from `before_advantages` on.
    step: Int32, the steps done.
    key: A random key of the hook's own, for this step.
    aux_models: The weights of the teacher, the opponent and reward models, by role.
    played: From `before_advantages` on, the batch before any hook edited it there.
  """

  state: Any
  metrics: dict[str, jax.Array]
  step: jax.Array
  key: jax.Array
  aux_models: Mapping[str, Any]
  played: Any


class StepHook:
  """A feature of the training step. Override the methods that it needs.

  They are listed in the order of a step, and are traced by `jax.jit`.

  Attributes:
    config: The run's.
    name: The name of its state in checkpoints; by default that of the class.
    stream: What makes its keys differ from other hooks'; by default a hash of `name`.
  """

  name: str = ""
  stream: int | None = None

  def __init__(self, config: Config):
    self.config = config

  def init(self, blank: Trajectory) -> Any:
    """Its first state, a tree of arrays. `blank` is a batch of zeros."""
    return None

  def choose_tasks(self, context: HookContext, tasks: Tasks) -> Tasks:
    """The tasks to play, given a newly drawn one for each group."""
    return tasks

  def add_rewards(self, context: HookContext, trajectory: Trajectory) -> Trajectory:
    """The batch with more rewards, which are logged and stored as the others are."""
    return trajectory

  def after_rollout(self, context: HookContext, trajectory: Trajectory) -> None:
    """Sees a batch that has been played and rewarded."""

  def before_advantages(
    self, context: HookContext, trajectory: Trajectory
  ) -> Trajectory:
    """What the estimator gets. A reward that is added here is a training penalty."""
    return trajectory

  def kl_coef(self, context: HookContext, coef: Any) -> Any:
    """This step's weight of the KL to the reference policy."""
    return coef

  def before_update(self, context: HookContext, batch: Batch) -> Batch:
    """The batch to train on. More groups may only follow the given ones."""
    return batch

  def loss(self, context: HookContext, scores: Scores, batch: Batch) -> Any:
    """`[rows, T]`, added to each token's loss. Other micro-batches' scores are 0."""
    return 0.0

  def after_update(self, context: HookContext) -> None:
    """Sees the metrics of the whole step."""
