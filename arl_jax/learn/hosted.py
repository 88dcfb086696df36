"""The online step for a hosted environment: the host plays, and the device updates."""

import collections
import time
from typing import Any

import jax
import numpy as np

from arl_jax import sharding
from arl_jax.engine.session import utilization
from arl_jax.learn.state import TrainState
from arl_jax.learn.step import RLTrainer, Stepped
from arl_jax.learn.trainer import Metrics
from arl_jax.rollout.hosted import Flight, HostedRollout
from arl_jax.trajectory import Trajectory


class HostedTrainer(RLTrainer):
  """Learns from episodes that Python plays, which reach the jitted step as its input.

  `update` is pure. `rollout` and `step` talk to worker processes, which `close` ends.
  """

  play: HostedRollout

  def __init__(self, *arguments: Any):
    super().__init__(*arguments)
    everywhere = sharding.named(self.policy.mesh)
    self._edit = jax.jit(self._edited, static_argnums=0, out_shardings=everywhere)
    self._flights: dict[int, tuple[jax.Array, Flight]] = {}  # With their keys.
    self._faults: collections.Counter[str] = collections.Counter()
    self._usage: collections.Counter[str] = collections.Counter()

  def step(self, state: TrainState, *inputs: Any) -> tuple[TrainState, Metrics]:
    """Plays a batch, unless given one, and learns from it."""
    return super().step(state, *(inputs or [self.rollout(state)]))

  def advance(self, state: TrainState, *inputs: Any) -> Stepped:
    """Learns from the batch that `feed` gave."""
    trajectory = sharding.constrain(self.policy.mesh, inputs[0], "batch")
    return self.learn(self.after_rollout(state, trajectory), trajectory)

  def collect(self, state: TrainState) -> Stepped:
    """The hooks see the batch later, inside the jitted step."""
    if self._collector:
      return self._collector(self, state)
    return state, {}, self.play_batch(state)

  def rollout(self, state: TrainState) -> Trajectory:
    return self.feed(state)[0][0]

  def feed(self, state: TrainState) -> tuple[tuple[Trajectory], dict[str, Any]]:
    """The next step's batch, and what the host measured while it was played."""
    step, waited, started = int(state.step), self._waited(), time.perf_counter()
    staleness = step - self._flights[step][1].version if step in self._flights else 0
    self._faults.clear()
    self._usage.clear()
    _, metrics, trajectory = self.collect(state)
    if self._algorithm.replay_groups:  # Kept batches must all have one shape.
      trajectory = self.play.resized(trajectory)
    measured: dict[str, Any] = {f"faults/{x}": y for x, y in self._faults.items()}
    measured |= {"staleness": staleness, "idle_seconds": self._waited() - waited}
    measured |= utilization(self._usage)
    measured["rollout_seconds"] = time.perf_counter() - started
    if staleness:  # No token came from the weights that the learner has.
      measured["logprob_gap"] = np.nan
    return (trajectory,), measured | metrics

  def play_batch(self, state: TrainState, number: Any = 0) -> Trajectory:
    """Plays this step's batch to its end, and those of `rollout.ahead` beside it."""
    step = int(state.step)
    wanted = range(step, step + len(self.play.pools))
    self._flights = {
      i: self._flights.get(i) or self._start(state, i, number) for i in wanted
    }
    try:
      # At least one round, so that the others' environments work during the update.
      (key, flight), later = self._flights.pop(step), self._flights.values()
      while True:
        played = flight.go_on()
        for _, other in later:
          other.go_on()
        if played:
          break
      batch = self.play.finish(flight)
    except BaseException:
      self._flights.clear()  # An interrupted one cannot go on.
      raise
    self._faults.update(batch.faults)
    self._usage.update(batch.usage)
    return self._on_device("add_rewards", state, key, batch.trajectory)

  def inputs(self, step: int, seed: int) -> tuple[Trajectory]:
    """The shapes of the largest batch. Real ones come from `feed`."""
    inputs = self.layout.abstract, jax.random.key(0), jax.eval_shape(self.play.blank)
    return (jax.eval_shape(lambda *x: self._edited("add_rewards", *x), *inputs),)

  def close(self) -> None:
    self._flights.clear()
    self.play.close()

  def notes(self) -> list[str]:
    sizes = self.play.engine.sizes
    cache = (
      f"The KV cache holds {sizes.pages * sizes.page:,} tokens on each data shard."
    )
    return [self.play.env.tasks.describe(), cache]

  def rollout_bytes(self) -> int:
    return len(self.play.pools) * self.play.engine.bytes

  def _fingerprints(self) -> dict[str, int]:
    return {"tasks": self.play.env.tasks.fingerprint}

  def _start(self, state: TrainState, step: int, number: int) -> Any:
    """Starts a batch for `step`. It reads the state now, since an update donates it."""
    spec = self.batch_spec(jax.device_get(state.seed), step, number)
    tasks = self._on_device("choose_tasks", state, spec.key, self.play.draw_tasks(spec))
    pool = step % len(self.play.pools)
    return spec.key, self.play.start(state.snapshot, tasks, spec, pool)

  def _on_device(self, method: str, state: TrainState, key: Any, value: Any) -> Any:
    if not self.hooks.define(method):
      return value
    return jax.device_get(self._edit(method, state, key, value))

  def _edited(self, method: str, state: TrainState, key: jax.Array, value: Any) -> Any:
    return self.hooks.bind(state, key).edit(method, value)

  def _waited(self) -> float:
    return sum(workers.waited for workers in self.play.pools)
