"""The online step for a compiled environment: play and update in one program."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from arl_jax import sharding
from arl_jax.learn import groups, summary
from arl_jax.learn.descent import Metrics
from arl_jax.learn.learner import COURSE, PLAY, Learner, step_key
from arl_jax.learn.state import State
from arl_jax.rollout.compiled import Rollout
from arl_jax.rollout.config import Tasks
from arl_jax.trajectory import Trajectory


class CompiledLearner(Learner):
  """Plays inside the step, so that all its methods are pure."""

  play: Rollout

  def advance(self, state: State, *_: Any) -> tuple[State, Metrics, Trajectory]:
    """Plays a batch of episodes, and learns from them."""
    trajectory, played, course = self._collect(state)
    state, metrics, trajectory = self._traced_update(state, trajectory)
    state = state.replace(carried=state.carried | course)
    return state, metrics | played, trajectory

  def rollout(self, state: State) -> Trajectory:
    """The episodes that the next step learns from."""
    return self._collect(state)[0]

  def _carried(self) -> dict[str, Any]:
    store = self.play.empty_store()
    return super()._carried() | ({} if store is None else {"store": store})

  def _collect(self, state: State) -> tuple[Trajectory, Metrics, dict[str, Any]]:
    """A batch; and by all that was played to fill it, figures and the curriculum."""
    algorithm, env = self._algorithm, self.play.env
    key = step_key(state.seed, state.step, PLAY)

    def play(key: jax.Array) -> Trajectory:
      def choose(fresh: Tasks) -> Tasks:
        course = state.carried["curriculum"], jax.random.fold_in(key, COURSE)
        tasks = self._course.choose(*course, fresh)
        return tasks._replace(store=state.carried.get("store"))

      opponent = state.aides.get("opponent")
      played = self.play(
        state.weights, key, env.default_params, state.step, choose, opponent
      )
      return self._judged(state.aides, played)

    if algorithm.rounds == 1:
      return play(key), {}, {}
    jitted = jax.jit(play)  # So that it is traced once.

    def another(so_far: tuple[Any, ...]) -> tuple[Any, ...]:
      rounds, batch, totals, course = so_far
      fresh = jitted(jax.random.fold_in(key, rounds))
      batch = optax.tree.where(rounds == 0, fresh, groups.refill(batch, fresh))
      totals = optax.tree.add(totals, summary.sums(fresh, self.play.members))
      return rounds + 1, batch, totals, self._course.after(course, fresh)

    nothing = optax.tree.zeros_like(jitted.eval_shape(key))
    zeros = optax.tree.zeros_like(summary.sums(nothing, self.play.members))
    rounds, batch, totals, course = jax.lax.while_loop(
      lambda x: (x[0] < algorithm.rounds) & ~groups.mixed(x[1]).all(),
      another,
      (jnp.zeros((), jnp.int32), nothing, zeros, state.carried["curriculum"]),
    )
    batch = sharding.constrain(self.policy.mesh, batch, "batch")
    return batch, summary.means(totals) | {"rounds": rounds}, {"curriculum": course}
