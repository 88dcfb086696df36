"""The online step for a hosted environment: the host plays, and the device updates."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax import sharding
from arl_jax.data import order
from arl_jax.errors import UsageError
from arl_jax.learn import groups, summary
from arl_jax.learn.algorithm import Algorithm
from arl_jax.learn.descent import Metrics
from arl_jax.learn.learner import COURSE, PLAY, Learner, step_key
from arl_jax.learn.state import State
from arl_jax.rollout import hosted
from arl_jax.rollout.blank import Shape
from arl_jax.rollout.config import Tasks
from arl_jax.rollout.hosted import Batch, HostedRollout, Pausing
from arl_jax.trajectory import Trajectory


@dataclasses.dataclass
class _Flight:
  """A batch that is being played by one version of the policy."""

  version: int
  playing: Pausing[Batch]
  batch: Batch | None = None

  def go_on(self) -> None:
    try:
      if self.batch is None:
        next(self.playing)
    except StopIteration as end:
      self.batch = end.value


class HostedLearner(Learner):
  """Learns from episodes that Python plays.

  `update` is pure. `rollout` and `step` talk to worker processes, which `close` ends.
  """

  play: HostedRollout

  def __init__(self, *arguments: Any):
    super().__init__(*arguments)
    everywhere = sharding.named(self.policy.mesh)
    self._judge = jax.jit(self._judged, out_shardings=everywhere)
    self._flights: dict[int, _Flight] = {}
    self._workers = [self.play.workers() for _ in range(self.play.config.ahead + 1)]

  def step(self, state: State, *inputs: Any) -> tuple[State, Metrics]:
    """Plays a batch, unless given one, and learns from it."""
    return super().step(state, *(inputs or [self.rollout(state)]))

  def advance(self, state: State, *inputs: Any) -> tuple[State, Metrics, Trajectory]:
    """Learns from the batch that `feed` gave."""
    trajectory = sharding.constrain(self.policy.mesh, inputs[0], "batch")
    return self._traced_update(state, trajectory)

  def rollout(self, state: State) -> Trajectory:
    """The episodes that the next step learns from."""
    return self.feed(state)[0][0]

  def feed(self, state: State) -> tuple[tuple[Trajectory], dict[str, Any]]:
    """The next step's batch, and what the host measured while it was played."""
    step, waited = int(state.step), self._waited()
    wanted = range(step, step + len(self._workers))
    self._flights = {
      i: self._flights.get(i) or _Flight(step, self._start(state, i, 0)) for i in wanted
    }
    try:
      # At least one round, so that the others' environments work during the update.
      while (batch := self._round(step)) is None:
        pass
    except BaseException:
      self._flights.clear()  # An interrupted one cannot go on.
      raise
    staleness = step - self._flights.pop(step).version
    trajectory, measured = self._filled(state, batch)
    if self._algorithm.replay_groups:
      trajectory = self.play.resized(trajectory)
    measured |= {"staleness": staleness, "idle_seconds": self._waited() - waited}
    # No token of a stale batch came from the weights that the learner has.
    return (trajectory,), measured | ({"logprob_gap": np.nan} if staleness else {})

  def inputs(self, step: int, seed: int) -> tuple[Trajectory]:
    """The shapes of the largest batch. Real ones come from `feed`."""
    return (jax.eval_shape(self.play.blank),)

  def check_resumed(self, state: State) -> None:
    if int(state.carried["tasks"]) != self.play.env.tasks.fingerprint:
      raise UsageError(
        "The tasks are not those that this run began with. Put the old ones back, or "
        "start a new run from this one, by giving its folder as --model.name."
      )

  def close(self) -> None:
    self._flights.clear()
    for workers in self._workers:
      workers.close()

  def notes(self) -> list[str]:
    return [self.play.env.tasks.describe()]

  def _settled(self, algorithm: Algorithm) -> Algorithm:
    ahead = self.play.config.ahead
    if ahead and algorithm.rounds > 1:
      raise UsageError(
        "algo.rounds plays more batches once it has seen the first, so it cannot run "
        "ahead. Use --rollout.ahead=0 or --algo.rounds=1."
      )
    if algorithm.replay_groups and not self.play.config.context:
      raise UsageError(
        "algo.replay_groups keeps episodes at their largest size. Bound that with "
        "--rollout.context."
      )
    if ahead and algorithm.correction == "auto":
      algorithm = dataclasses.replace(algorithm, correction="token")
    return super()._settled(algorithm)

  def _carried(self) -> dict[str, Any]:
    return super()._carried() | {"tasks": jnp.uint32(self.play.env.tasks.fingerprint)}

  def _round(self, step: int) -> Batch | None:
    """Gives each batch in play one turn. Returns this step's, once it is whole."""
    for flight in self._flights.values():
      flight.go_on()
    return self._flights[step].batch

  def _start(self, state: State, step: int, round_: int) -> Pausing[Batch]:
    """A batch for `step`. It reads the state now, since an update uses that up."""
    seed, course = jax.device_get((state.seed, state.carried["curriculum"]))
    play, rounds, count = self.play, self._algorithm.rounds, self.play.config.groups
    key = step_key(seed, step, PLAY)
    key = key if rounds == 1 else jax.random.fold_in(key, round_)
    first, tasks = (step * rounds + round_) * count, len(play.env.tasks.train)
    chosen = order.shuffled(tuple(seed.tolist()), tasks, first, count)
    if course:
      fresh = Tasks(
        jnp.array([[i, 1] for i in chosen], jnp.uint32), jnp.ones(count, int)
      )
      again = self._course.choose(course, jax.random.fold_in(key, COURSE), fresh)
      chosen = again.seed[:, 0].tolist()
    weights = play.sampler.weights(state.weights, int(state.step))
    return play.start(weights, key, chosen, self._workers[step % len(self._workers)])

  def _filled(self, state: State, first: Batch) -> tuple[Trajectory, dict[str, Any]]:
    """The batch with all its rewards, and its tied groups replaced if that is asked."""
    most, played = self._algorithm.rounds, [self._rewarded(state, first)]
    batch = played[0].trajectory
    while len(played) < most and not groups.mixed(batch).all():
      fresh = hosted.finished(self._start(state, int(state.step), len(played)))
      played.append(self._rewarded(state, fresh))
      both = batch, played[-1].trajectory
      shape = Shape(*map(max, *map(Shape.of, both)))
      batch = jax.device_get(_refill(*(self.play.resized(x, shape) for x in both)))
    measured: dict[str, Any] = {
      f"faults/{kind}": sum(x.faults[kind] for x in played) for kind in first.faults
    }
    if most > 1:
      totals = jax.tree.map(
        lambda *x: sum(x), *(_sums(x.trajectory, ()) for x in played)
      )
      measured |= summary.means(totals) | {"rounds": len(played)}
    return batch, measured

  def _rewarded(self, state: State, batch: Batch) -> Batch:
    votes = self.play.abilities.self_training.vote
    if not (self._algorithm.aides or votes) and self._algorithm.env_coef == 1:
      return batch
    judged = self._judge(state.aides, batch.trajectory)
    return batch._replace(trajectory=jax.device_get(judged))

  def _waited(self) -> float:
    return sum(workers.waited for workers in self._workers)


_refill = jax.jit(groups.refill)
_sums = jax.jit(summary.sums, static_argnums=1)
