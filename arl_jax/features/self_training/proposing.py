"""An environment in which a model can also set the tasks (arXiv:2505.03335)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from arl_jax.envs.base import EnvState, TextEnv
from arl_jax.envs.wrapper import AfterStep, Layered, Layers, Passed
from arl_jax.errors import UsageError
from arl_jax.text.grammar import Legal
from arl_jax.text.script import TASK
from arl_jax.text.templates import Template
from arl_jax.trajectory import Ending

_SET, _ASK = "proposing/set", "proposing/ask"


class Role(NamedTuple):
  """Whether an episode proposes, and the statement of the task that it has set."""

  proposes: jax.Array
  statement: jax.Array


class Proposing(Layered):
  """Plays as the environment does, but for episodes that `asking` starts.

  Those have one turn, to give a `proposal`. It succeeds if the task is sound and is not
  held out, so the test tasks are never trained on.
  """

  def __init__(self, env: TextEnv):
    if env.proposal is None:
      raise UsageError(
        f"{type(env).__name__} takes no proposed tasks. Give it a `proposal` and a "
        "method propose(values, params), or use --env.name=countdown."
      )
    commands, ask = {_SET: env.proposal}, Template("Set a task that is hard but fair.")
    script = env.script.extended("", replies={}, commands=commands, tasks={_ASK: ask})
    super().__init__(env, script, commands)

  def asking(self, state: EnvState) -> tuple[jax.Array, EnvState]:
    """In place of what `reset_env` gave: the start of an episode that proposes."""
    world = state.world._replace(own=state.world.own._replace(proposes=jnp.array(True)))
    return self.say(_ASK), state.replace(world=world)

  def posed(self, state: EnvState) -> tuple[jax.Array, EnvState]:
    """As `reset_env`, with the task that an episode has ended by proposing."""
    inner, statement = state.world.inner, state.world.own.statement
    world = Layers(inner, self.init_state(inner, statement))
    return self.translated(statement), inner.replace(world=world)

  def member(self, state: EnvState) -> jax.Array:
    return state.world.own.proposes.astype(jnp.int32)

  def init_state(self, inner: EnvState, shown: jax.Array) -> Role:
    return Role(jnp.array(False), shown)

  def after_begin(self, own: Role, inner: EnvState, opening: jax.Array) -> Role:
    return own

  def takes(self, world: Layers, parsed: jax.Array) -> jax.Array:
    return world.own.proposes

  def legal(self, world: Layers, params: Any) -> Legal:
    proposes = world.own.proposes
    return {**self.legal_inside(world, params, ~proposes), _SET: proposes}

  def after_step(self, world: Layers, passed: Passed) -> AfterStep:
    env, (chosen, slots), proposes = self._env, passed.command, world.own.proposes
    made, values, sound = env.propose(slots[_SET], env.default_params)
    task = env.task_hash(made)
    sound &= proposes & chosen[_SET] & ~env.is_test_task(task)
    posed = Layers(
      passed.inner.replace(world=made, task=task),
      Role(proposes, env.say(TASK, **values)),
    )
    after = optax.tree.where(sound, posed, world._replace(inner=passed.inner))
    ending = jnp.select(
      [sound, proposes], [Ending.SUCCESS, Ending.FAILURE], passed.inner.ending
    )
    return after, self.translated(passed.reply), ending, self.step_info(passed, sound)
