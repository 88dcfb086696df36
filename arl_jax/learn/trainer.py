"""What online and offline training share: the state, and one optimizer update."""

import abc
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from arl_jax.config.root import Config
from arl_jax.learn.forward import Loss, PackedForward
from arl_jax.learn.initial import StateLayout
from arl_jax.learn.loader import ModelLoader
from arl_jax.learn.optimizer import Optimizer
from arl_jax.learn.state import TrainState, merge
from arl_jax.models.interface import Params
from arl_jax.trajectory import Prefixes, Tokens, Trajectory

Metrics = dict[str, jax.Array]


class Trainer(abc.ABC):
  """Training as pure functions of a `TrainState`, for `jit`, `scan` and `vmap`.

  A subclass says where a step's rows come from, and what their loss is.

  Attributes:
    policy: The agent.
    layout: The state's shapes and shardings.
  """

  def __init__(
    self,
    config: Config,
    loader: ModelLoader,
    aux_loaders: Mapping[str, ModelLoader],
    together: int = 1,
  ):
    """The loss needs each run of `together` rows in one micro-batch."""
    self.policy, self._algorithm = loader.policy, config.algo
    self._optimizer, tokens = Optimizer(config.optim), config.train.microbatch_tokens
    self._forward = PackedForward(self.policy, tokens, together, config.seeds > 1)
    self.layout = StateLayout(
      loader, aux_loaders, config.algo, self._optimizer, self._carried
    )

  def init(self, key: jax.Array) -> TrainState:
    """The state before the first step, laid out on the mesh."""
    return self.layout.init(key)

  def step(self, state: TrainState, *inputs: Any) -> tuple[TrainState, Metrics]:
    """One step of training. The inputs, if it has any, come from `inputs`."""
    return self.advance(state, *inputs)[:2]

  def inputs(self, step: int, seed: int) -> tuple[Any, ...]:
    """What the host gives the step that follows `step` others."""
    return ()

  def feed(self, state: TrainState) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Inputs that depend on the state, in place of `inputs`, with metrics of theirs."""
    return None

  def close(self) -> None:  # noqa: B027
    """Ends any processes that `feed` started."""

  def notes(self) -> list[str]:
    """What else people should know before it starts."""
    return []

  def check_resumed(self, state: TrainState) -> None:  # noqa: B027
    """Refuses a restored state that training cannot go on from."""

  @abc.abstractmethod
  def advance(
    self, state: TrainState, *inputs: Any
  ) -> tuple[TrainState, Metrics, Trajectory | None]:
    """`step`, which also gives the episodes that it learned from, with their trace."""

  @abc.abstractmethod
  def describe(self) -> str:
    """What a step takes in, for people."""

  @abc.abstractmethod
  def _carried(self) -> dict[str, Any]:
    """The first value of `TrainState.carried`."""

  def _reference(
    self, state: TrainState, prefixes: Prefixes, tokens: Tokens
  ) -> jax.Array:
    """The reference policy's log-probabilities; zeros if the loss needs none."""
    if not state.reference:
      return jnp.zeros(tokens.ids.shape)
    weights = merge(state.reference, state.frozen)
    return self._forward.scores(weights, prefixes, tokens).log_prob

  def _update(
    self, state: TrainState, loss: Loss, batch: tuple[Prefixes, Tokens, Any]
  ) -> tuple[TrainState, Metrics, dict[str, Any]]:
    """One optimizer update, unless no token is trained on.

    Returns:
      The state, the update's metrics, and the sums from the loss.
    """

    def like_params(tree: Params) -> Params:
      return jax.lax.with_sharding_constraint(tree, self.layout.shardings.params)

    (value, sums), grads = self._forward.gradient(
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

  def _finish(self, state: TrainState, metrics: Metrics) -> tuple[TrainState, Metrics]:
    """Counts the step."""
    metrics = metrics | {
      "learning_rate": self._optimizer.rate(state.step),
      "skipped_updates": state.skipped,
      "step": state.step + 1,
    }
    state = state.replace(step=state.step + 1)
    return jax.lax.with_sharding_constraint(state, self.layout.shardings), metrics
