"""The update from a batch of episodes, whichever rollout played them."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from arl_jax import sharding
from arl_jax.abilities import Abilities
from arl_jax.errors import UsageError
from arl_jax.learn import (
  credit,
  groups,
  judging,
  penalties,
  replay,
  summary,
  tracing,
  voting,
)
from arl_jax.learn.algorithm import Algorithm
from arl_jax.learn.course import Course
from arl_jax.learn.curriculum import Curriculum
from arl_jax.learn.descent import Descent, Metrics
from arl_jax.learn.objective import Objective, Targets, token_weights
from arl_jax.learn.optimizer import Optimizer
from arl_jax.learn.origin import Origin
from arl_jax.learn.scoring import Scorer, Scores
from arl_jax.learn.state import State
from arl_jax.learn.tracing import Trace
from arl_jax.policy.policy import Policy
from arl_jax.rollout.config import RolloutConfig
from arl_jax.trajectory import Prefixes, Source, Trajectory

Batch = tuple[Prefixes, Targets]

# What a step's key is folded with, for each of its uses.
PLAY, SHUFFLE, REPLAY = range(3)
COURSE = 2**31  # What the key of a batch is folded with, as no group has this number.


class Play(Protocol):
  """What a learner knows of a rollout."""

  policy: Policy
  env: Any
  config: RolloutConfig
  abilities: Abilities
  groups: int
  longest: int
  members: tuple[str, ...]
  difficulty: Any

  def blank(self) -> Trajectory:
    """A batch of the largest shape, in which nothing has been played."""


class Learner(Descent):
  """Learns from the episodes that it plays. A subclass says how they are played.

  Attributes:
    play: The policy bound to its environment.
  """

  def __init__(
    self,
    play: Play,
    origin: Origin,
    aides: Mapping[str, Origin],
    algorithm: Algorithm,
    curriculum: Curriculum,
    optimizer: Optimizer,
    microbatch_tokens: int,
    vmapped: bool,
  ):
    _check_batch(play, algorithm)
    unpaid = not (algorithm.aides or play.abilities.self_training.vote)
    if unpaid and set(jax.eval_shape(play.blank).turns.rewards) == {"invalid"}:
      raise UsageError("This environment gives no reward. Set --algo.reward_model.")
    self.play = play
    algorithm = self._settled(algorithm)
    self._course = Course(curriculum, play.difficulty, play.config)
    self._aides = {x: Scorer(aides[x].policy, microbatch_tokens) for x in aides}
    scorer = Scorer(play.policy, microbatch_tokens, vmapped=vmapped)
    super().__init__(origin, aides, algorithm, optimizer, scorer)
    jax.eval_shape(self._try_choices)

  @abc.abstractmethod
  def rollout(self, state: State) -> Trajectory:
    """The episodes that the next step learns from."""

  def update(self, state: State, trajectory: Trajectory) -> tuple[State, Metrics]:
    """Learns from a batch, in `epochs * minibatches` optimizer updates."""
    return self._traced_update(state, trajectory)[:2]

  def describe(self) -> str:
    batch, tokens = self.play.config, self.play.longest
    return (
      f"plays {self.play.groups} x {batch.group_size} episodes of up to {tokens} tokens"
    )

  def _traced_update(
    self, state: State, trajectory: Trajectory
  ) -> tuple[State, Metrics, Trajectory]:
    """`update`, which also gives the batch with its `trace` filled in."""
    algorithm, carried = self._algorithm, dict(state.carried)
    metrics = summary.means(summary.sums(trajectory, self.play.members))
    carried["curriculum"] = self._course.after(carried["curriculum"], trajectory)
    if trajectory.episodes.store is not None:
      carried["store"] = groups.best_store(trajectory)
    with self.policy.precision():
      batch, measured, charged = self._prepare(state, trajectory)
      if algorithm.replay_groups:
        batch, carried["replay"] = self._with_replay(state, batch)
      state, learned, trace = self._learn(state, batch)
    metrics |= measured | learned
    if algorithm.kl_target:
      metrics["kl_coef"] = coef = carried["kl_coef"]
      carried["kl_coef"] = penalties.next_kl_coef(algorithm, coef, metrics["kl"])
    if algorithm.cost:
      metrics["multiplier"] = price = carried["multiplier"]
      cost = metrics["cost"]
      carried["multiplier"] = penalties.next_multiplier(algorithm, price, cost)
    rows = len(trajectory.rows.length)  # Replayed ones come after them.
    trace = {name: x[:rows] for name, x in trace.items()} | charged
    state, metrics = self._finish(state.replace(carried=carried), metrics)
    return state, metrics, dataclasses.replace(trajectory, trace=trace)

  def _judged(self, aides: Any, trajectory: Trajectory) -> Trajectory:
    """The batch with the rewards that do not come from the environment."""
    if self.play.abilities.self_training.vote:
      return voting.rewarded(trajectory)
    return judging.rewarded(trajectory, self._aides, aides, self._algorithm.env_coef)

  def _settled(self, algorithm: Algorithm) -> Algorithm:
    """The algorithm, with what depends on the rollout decided."""
    if algorithm.correction == "auto" and self.play.policy.dtype != jnp.float32:
      return dataclasses.replace(algorithm, correction="token")
    return algorithm

  def _carried(self) -> dict[str, Any]:
    algorithm = self._algorithm
    carried: dict[str, Any] = {"curriculum": self._course.start()}
    if algorithm.kl_target:
      carried["kl_coef"] = jnp.float32(algorithm.kl_coef)
    if algorithm.cost:
      carried["multiplier"] = jnp.zeros(())
    if algorithm.replay_groups:
      blank = self.play.blank()
      zeros = blank.rows.tokens.log_prob
      targets = Targets(blank.rows.tokens, credit.Credit.without_critic(zeros), zeros)
      carried["replay"] = replay.empty(
        (blank.prefixes, targets), algorithm.replay_steps
      )
    return carried

  def _try_choices(self) -> None:
    """Tracing this finds a wrong cost, estimator or loss before anything is loaded."""
    algorithm, blank = self._algorithm, self.play.blank()
    tokens = blank.rows.tokens
    zeros = tokens.log_prob
    if algorithm.cost:
      penalties.cost(algorithm.cost, blank)
    if ":" in algorithm.estimator + algorithm.loss:
      given = credit.estimate(algorithm, blank, teacher=zeros)
      targets = Targets(tokens, given, zeros, weight=zeros)
      Objective(algorithm, 0.0, 0)(Scores(*[zeros] * 3), targets, tokens.sampled)

  def _prepare(
    self, state: State, trajectory: Trajectory
  ) -> tuple[Batch, Metrics, Trace]:
    """Takes the penalties, leaves out what is not kept, and gives credit."""
    algorithm, prefixes = self._algorithm, trajectory.prefixes
    metrics, extra = {}, {}
    if algorithm.overlong_penalty:
      excess = penalties.overlong(algorithm, self.policy.actions.config, trajectory)
      extra["overlong"] = -algorithm.overlong_penalty * excess
      metrics["overlong"] = excess.sum(-1).mean()
    if algorithm.cost:
      cost = penalties.cost(algorithm.cost, trajectory)
      extra["cost"] = -state.carried["multiplier"] * cost
      metrics["cost"] = cost.sum(-1).mean(where=trajectory.episodes.counted)
    if algorithm.keep != "all":
      kept = groups.kept(algorithm, trajectory)
      trajectory, metrics["kept"] = groups.only(trajectory, kept), kept.mean()
    trajectory = groups.only(trajectory, trajectory.episodes.counted)
    imitated = trajectory.episodes.success & bool(self.play.abilities.search.imitation)
    trajectory = groups.only(trajectory, imitated, Source.SEARCH)

    tokens = trajectory.rows.tokens
    reference = self._reference(state, prefixes, tokens)
    kl_reward = teacher = None
    if algorithm.kl_coef and algorithm.kl_in == "reward":
      kl_reward = self._kl_coef(state) * (reference - tokens.log_prob)
    if scorer := self._aides.get("teacher"):
      teacher = scorer.scores(state.aides["teacher"], prefixes, tokens).log_prob
      metrics["teacher_kl"] = jnp.mean(tokens.log_prob - teacher, where=tokens.sampled)
    given = credit.estimate(
      algorithm, trajectory.with_rewards(**extra), kl_reward=kl_reward, teacher=teacher
    )
    charged = {name: trajectory.on_tokens(x) for name, x in extra.items()}
    if kl_reward is not None:
      charged["kl"] = kl_reward
    trace = {
      f"penalty/{x}": jnp.where(tokens.sampled, charged[x], 0.0) for x in charged
    }
    return (prefixes, Targets(tokens, given, reference)), metrics, trace

  def _with_replay(self, state: State, batch: Batch) -> tuple[Batch, Any]:
    """The batch with some earlier groups added, and the ring with the batch added."""
    algorithm, ring, count = self._algorithm, state.carried["replay"], _groups(batch)
    earlier = replay.draw(
      ring,
      step_key(state.seed, state.step, REPLAY),
      algorithm.replay_groups,
      size=algorithm.replay_steps * count,
      written=state.step * count,
    )
    both = sharding.constrain(self.policy.mesh, groups.join(batch, earlier), "batch")
    return both, replay.store(ring, batch, state.step)

  def _learn(self, state: State, batch: Batch) -> tuple[State, Metrics, Trace]:
    """All of a step's optimizer updates."""
    algorithm, count = self._algorithm, _groups(batch)
    search = self.play.abilities.search
    imitation = search.imitation * bool(search.simulations)
    objective = Objective(algorithm, self._kl_coef(state), state.step, imitation)
    most_sampled = self.play.env.max_turns * self.policy.actions.longest
    updates = algorithm.epochs * algorithm.minibatches
    if algorithm.correction_level and updates > 1:
      prefixes, targets = batch
      weights = self.policy.cast(state.weights)
      before = self._scorer.scores(weights, prefixes, targets.tokens).log_prob
      batch = prefixes, targets._replace(before=before)
    order = jnp.tile(jnp.arange(count), (algorithm.epochs, 1))
    if algorithm.minibatches > 1:
      order = jax.random.permutation(
        step_key(state.seed, state.step, SHUFFLE), order, 1, independent=True
      )
      # Groups with something to train are dealt out first, one to each in turn.
      idle = ~batch[1].tokens.chosen.reshape(count, -1).any(-1)
      order = jnp.take_along_axis(order, jnp.argsort(idle[order]), 1)
      order = order.reshape(algorithm.epochs, -1, algorithm.minibatches).swapaxes(1, 2)

    def learn(state: State, chosen: jax.Array) -> tuple[State, Any]:
      part = groups.take(batch, count, chosen) if algorithm.minibatches > 1 else batch
      prefixes, targets = sharding.constrain(self.policy.mesh, part, "batch")
      mask = targets.tokens.sampled
      by_episode = mask.reshape(len(prefixes.length) * self.play.config.group_size, -1)
      weight = token_weights(algorithm.aggregation, by_episode, most_sampled)
      weight = weight.reshape(mask.shape)
      if imitation:  # A mean of its own, so that neither loss dilutes the other.
        found = targets.tokens.source == Source.SEARCH
        weight = jnp.where(found, 1 / found.sum().clip(1), weight)
      state, metrics, sums = self._descend(
        state, objective, (prefixes, targets.tokens, targets._replace(weight=weight))
      )
      return state, (metrics, sums, mask.sum())

    state, (each, sums, tokens) = jax.lax.scan(learn, state, order.reshape(updates, -1))
    busy = (tokens > 0).sum().clip(1)
    metrics = {name: x.sum() / busy for name, x in each.items()}
    shuffled = order.reshape(-1, count) if algorithm.minibatches > 1 else None
    trace = tracing.of_step(sums.pop("trace"), shuffled, algorithm.epochs, busy)
    # Only the first minibatch meets the weights that did the sampling.
    metrics["logprob_gap"] = sums.pop("logprob_gap")[0] / sums.pop("fresh")[0].clip(1)
    metrics |= {x: sums[x].sum() / tokens.sum().clip(1) for x in sums}
    return state, metrics, trace

  def _kl_coef(self, state: State) -> jax.Array | float:
    return state.carried.get("kl_coef", self._algorithm.kl_coef)


def _groups(batch: Batch) -> int:
  return len(batch[0].length)


def step_key(seed: Any, step: Any, use: int) -> jax.Array:
  """The key for one of a step's uses, from `State.seed`."""
  key = jax.random.wrap_key_data(seed)
  return jax.random.fold_in(jax.random.fold_in(key, step), use)


def _check_batch(play: Play, algorithm: Algorithm) -> None:
  batch, shards = play.config, sharding.shards(play.policy.mesh, "batch")
  search, own = play.abilities.search, play.abilities.self_training
  least = search.episodes + 1 + algorithm.compares_episodes
  if search.simulations and batch.group_size < least:
    raise UsageError(
      "An episode that searches is no sample of the policy, and the update needs some. "
      f"Raise --rollout.group_size to {least}, or lower --search.episodes."
    )
  if (own.vote or own.propose) and batch.group_size < 2 + own.vote:
    raise UsageError(
      "Self-training is rewarded by how a group does. Raise --rollout.group_size."
    )
  if own.propose and batch.groups % (batch.group_size * shards * algorithm.minibatches):
    raise UsageError(
      "Each group of solvers has one proposer, and those form groups too. So "
      "rollout.groups must divide by group_size x mesh.data x mesh.fsdp x "
      f"algo.minibatches, which is {batch.group_size * shards * algorithm.minibatches}."
    )
  if batch.group_size < 2 and algorithm.compares_episodes:
    raise UsageError(
      f"This {algorithm.name} compares episodes of one task, so --rollout.group_size "
      "must be at least 2. Raise it, or use --algo.name=ppo or reinforce."
    )
  unit = shards * algorithm.minibatches
  counts = {
    "rollout.groups": batch.groups,
    "algo.replay_groups": algorithm.replay_groups,
  }
  for name, count in counts.items():
    if count % unit:
      raise UsageError(
        f"{name} ({count}) must divide by mesh.data x mesh.fsdp ({shards}) x "
        f"algo.minibatches ({algorithm.minibatches}), since a group stays together. "
        f"Use --{name}={-(-count // unit) * unit}."
      )
  if algorithm.replay_groups > (held := algorithm.replay_steps * batch.groups):
    raise UsageError(
      f"algo.replay_groups is {algorithm.replay_groups}, but the last "
      f"{algorithm.replay_steps} steps hold only {held}. Raise --algo.replay_steps."
    )
