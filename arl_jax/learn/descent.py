"""What every method shares: the state, and an optimizer update from a loss."""

import abc
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from arl_jax.learn.algorithm import Algorithm
from arl_jax.learn.optimizer import Optimizer
from arl_jax.learn.origin import Origin
from arl_jax.learn.scoring import Loss, Scorer
from arl_jax.learn.state import State, StateLayout, merge
from arl_jax.models.interface import Params
from arl_jax.trajectory import Prefixes, Tokens, Trajectory

Metrics = dict[str, jax.Array]


class Descent(abc.ABC):
  """Training as pure functions of a `State`, for use under `jit`, `scan` and `vmap`.

  A subclass says where a step's rows come from, and what their loss is.

  Attributes:
    policy: The agent.
    layout: The state's shapes and shardings.
  """

  def __init__(
    self,
    origin: Origin,
    aides: Mapping[str, Origin],
    algorithm: Algorithm,
    optimizer: Optimizer,
    scorer: Scorer,
  ):
    self.policy, self._scorer = origin.policy, scorer
    self._algorithm, self._optimizer = algorithm, optimizer
    self.layout = StateLayout(origin, aides, algorithm, optimizer, self._carried)

  def init(self, key: jax.Array) -> State:
    """The state before the first step, laid out on the mesh."""
    return self.layout.init(key)

  def step(self, state: State, *inputs: Any) -> tuple[State, Metrics]:
    """One step of training. The inputs, if it has any, come from `inputs`."""
    return self.advance(state, *inputs)[:2]

  def inputs(self, step: int, seed: int) -> tuple[Any, ...]:
    """What the host gives the step that follows `step` others."""
    return ()

  def feed(self, state: State) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Inputs that depend on the state, in place of `inputs`, with metrics of theirs."""
    return None

  def close(self) -> None:  # noqa: B027
    """Ends any processes that `feed` started."""

  def notes(self) -> list[str]:
    """What else people should know before it starts."""
    return []

  def check_resumed(self, state: State) -> None:  # noqa: B027
    """Refuses a restored state that training cannot go on from."""

  @abc.abstractmethod
  def advance(
    self, state: State, *inputs: Any
  ) -> tuple[State, Metrics, Trajectory | None]:
    """`step`, which also gives the episodes that it learned from, with their trace."""

  @abc.abstractmethod
  def describe(self) -> str:
    """What a step takes in, for people."""

  @abc.abstractmethod
  def _carried(self) -> dict[str, Any]:
    """The first value of `State.carried`."""

  def _reference(self, state: State, prefixes: Prefixes, tokens: Tokens) -> jax.Array:
    """The starting policy's log-probabilities; zeros if the loss needs none."""
    if not self._algorithm.has_reference:
      return jnp.zeros(tokens.ids.shape)
    weights = merge(state.reference, state.frozen)
    return self._scorer.scores(weights, prefixes, tokens).log_prob

  def _descend(
    self, state: State, loss: Loss, batch: tuple[Prefixes, Tokens, Any]
  ) -> tuple[State, Metrics, dict[str, Any]]:
    """One optimizer update, unless no token is trained on.

    Returns:
      The state, the update's metrics, and the sums from the loss.
    """

    def like_params(tree: Params) -> Params:
      return jax.lax.with_sharding_constraint(tree, self.layout.shardings.params)

    (value, sums), grads = self._scorer.gradient(
      loss,
      functools.partial(merge, state.frozen),
      state.params,
      like_params(optax.tree.zeros_like(state.params)),
      batch,
    )
    params, opt_state, norm = self._optimizer.apply(
      state.params,
      state.opt_state,
      like_params(grads),
      state.step,
      batch[1].chosen.any(),
    )
    skipped = state.skipped + ~jnp.isfinite(norm)
    state = state.replace(params=params, opt_state=opt_state, skipped=skipped)
    return state, {"loss": value, "grad_norm": norm}, sums

  def _finish(self, state: State, metrics: Metrics) -> tuple[State, Metrics]:
    """Counts the step."""
    metrics = metrics | {
      "learning_rate": self._optimizer.rate(state.step),
      "skipped_updates": state.skipped,
      "step": state.step + 1,
    }
    state = state.replace(step=state.step + 1)
    return jax.lax.with_sharding_constraint(state, self.layout.shardings), metrics
