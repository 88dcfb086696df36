"""A batch whose tasks the model has just set (arXiv:2505.03335, arXiv:2508.05004)."""

import functools

import jax
import jax.numpy as jnp

from arl_jax.config.root import Config
from arl_jax.envs.base import EnvState
from arl_jax.rollout.actor import Actor
from arl_jax.rollout.base import BatchSpec, Snapshot, Tasks
from arl_jax.rollout.compiled import CompiledRollout, Reset
from arl_jax.sampling.keys import of_batch
from arl_jax.trajectory import Ending, Trajectory, edited

_REWARDS = "learnable", "repeated"
_KEYS = 2**31 + 1  # What the batch's key is folded with, as no group has this number.


class ProposingRollout(CompiledRollout):
  """Plays a group of solvers for each proposed task, and then the proposers' groups.

  A proposer earns 4p(1 - p), where p is its solvers' success, so most when half
  succeed. It loses up to `novelty` if others propose the same task. The solvers of an
  unsound proposal get the next sound one. The environment is a `Proposing` one.
  """

  def __init__(self, actor: Actor, config: Config):
    super().__init__(actor, config.rollout)
    self.members, self._novelty = ("solver", "proposer"), config.self_training.novelty

  def blank(self) -> Trajectory:
    groups, size = self.config.groups, self.config.group_size
    return _unpaid(self.actor.blank(groups + groups // size, size))

  def _play(
    self, snapshot: Snapshot, tasks: Tasks, spec: BatchSpec, keys: jax.Array
  ) -> Trajectory:
    params, count = self.env.default_params, len(tasks.seed)

    play = functools.partial(self._run_episodes, snapshot, env_params=params)

    # No agent is shown the drawn tasks. They only give the states their shapes.
    asking = jax.vmap(self.env.asking)(self._reset(tasks, params)[1])
    if "proposal" in tasks.given:  # A replay of stored solvers, with forced actions.
      given = tasks.given | {"actions": tasks.given["proposal"][:, None]}
      proposed, last = play(tasks._replace(given=given), asking, keys)
      return _unpaid(play(tasks, self._posed(last, proposed.episodes.success), keys)[0])

    size = self.config.group_size
    own_keys = of_batch(jax.random.fold_in(spec.key, _KEYS), self.config)[1][:count]
    few = jax.tree.map(lambda x: x[: count // size], (tasks, asking))
    proposed, last = play(few[0], few[1], own_keys)
    sound, place = proposed.episodes.success, jnp.arange(count)
    order = (place[:, None] + place) % count
    source = order[place, jnp.argmax(sound[order], 1)]
    posed = self._posed(jax.tree.map(lambda x: x[source], last), sound[source])
    solved, _ = play(tasks, posed, keys)

    success, task = solved.episodes.success.reshape(count, size).mean(1), posed[1].task
    alike = jnp.sum(sound * (task[:, None] == task), 1).clip(1)
    earned = 4 * success * (1 - success), -self._novelty * (1 - 1 / alike)
    nothing = jnp.zeros(proposed.turns.valid.shape)
    paid = {
      x: nothing.at[:, 0].set(sound * y) for x, y in zip(_REWARDS, earned, strict=True)
    }
    proposed = edited(proposed.with_rewards(**paid), "episodes", task=sound * task)
    actions = _actions(proposed)
    solved = _with_proposal(_unpaid(solved), jnp.repeat(actions[source], size, 0))
    proposed = _with_proposal(proposed, jnp.full_like(actions, -1))
    return jax.tree.map(lambda *x: jnp.concatenate(x), solved, proposed)

  def _posed(self, last: EnvState, sound: jax.Array) -> Reset:
    """The tasks that proposers' last states set. An unsound task is over at once."""
    task, state = jax.vmap(self.env.posed)(last)
    return task, state.replace(ending=jnp.where(sound, state.ending, Ending.FAILURE))


def _unpaid(played: Trajectory) -> Trajectory:
  """The episodes, with 0 for each of a proposer's rewards."""
  nothing = jnp.zeros(played.turns.valid.shape)
  return played.with_rewards(**dict.fromkeys(_REWARDS, nothing))


def _actions(proposed: Trajectory) -> jax.Array:
  """`[N, T]`, the tokens of each proposer's one action, padded with -1."""
  rows, count = proposed.rows.tokens, len(proposed.episodes.turns)
  ids, said = (x[:: len(x) // count] for x in (rows.ids, rows.said))
  return jnp.take_along_axis(jnp.where(said, ids, -1), jnp.argsort(~said), 1)


def _with_proposal(played: Trajectory, actions: jax.Array) -> Trajectory:
  return edited(played, "episodes", given={"proposal": actions})
