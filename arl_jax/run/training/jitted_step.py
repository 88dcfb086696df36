"""The compiled step that a run repeats, for one seed or for many under `vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax import sharding
from arl_jax.config.root import Config
from arl_jax.learn.state import TrainState
from arl_jax.learn.trainer import Trainer
from arl_jax.run.storage import recording


class JittedStep:
  """A trainer as the loop runs it. With many seeds, every array has a first axis more.

  Attributes:
    abstract: The state's shapes and shardings.
    step: The jitted `(state, *inputs) -> (state, metrics, episodes)`. It donates the
      state. The episodes are the first seed's first group, or `None`.
  """

  def __init__(self, trainer: Trainer, config: Config):
    self._trainer, self._many = trainer, config.seeds > 1
    self._seeds = range(config.seed, config.seed + config.seeds)
    self.abstract: TrainState = trainer.layout.abstract
    advance = trainer.advance
    if self._many:
      self.abstract = sharding.stacked(self.abstract, config.seeds)
      advance = jax.vmap(advance)

    def train_step(state: TrainState, *inputs: Any) -> tuple[Any, ...]:
      state, metrics, played = advance(state, *inputs)
      if self._many:
        played = jax.tree.map(lambda x: x[0], played)
      return state, metrics, played and recording.first_group(played)

    everywhere = sharding.named(trainer.policy.mesh)
    places = sharding.of_arrays(self.abstract), everywhere, everywhere
    self.step: Any = jax.jit(train_step, donate_argnums=0, out_shardings=places)

  def init(self) -> TrainState:
    """The state before the first step."""
    states = [self._trainer.init(jax.random.key(seed)) for seed in self._seeds]
    if not self._many:
      return states[0]
    return jax.jit(
      lambda states: jax.tree.map(lambda *x: jnp.stack(x), *states),
      out_shardings=sharding.of_arrays(self.abstract),
    )(states)

  def feed(self, state: TrainState) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The next step's inputs, and any metrics that the host has for it."""
    if fed := self._trainer.feed(state):
      return self._everywhere(fed[0]), fed[1]
    return self.inputs(steps_done(state)), {}

  def inputs(self, step: int) -> tuple[Any, ...]:
    """What the host gives the step that follows `step` others."""
    each = [self._trainer.inputs(step, seed) for seed in self._seeds]
    inputs = jax.tree.map(lambda *x: np.stack(x), *each) if self._many else each[0]
    return self._everywhere(inputs)

  def _everywhere(self, inputs: Any) -> Any:
    everywhere = sharding.named(self._trainer.policy.mesh)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(inputs)):
      return sharding.placed(inputs, jax.tree.broadcast(everywhere, inputs))
    return jax.make_array_from_process_local_data(everywhere, inputs)


def steps_done(state: TrainState) -> int:
  """Of a state with one seed or many."""
  return int(np.max(np.asarray(state.step)))
