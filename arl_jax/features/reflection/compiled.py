"""Reflection in a compiled environment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from arl_jax.config.features import ReflectionConfig
from arl_jax.envs.base import EnvState, Scene, TextEnv
from arl_jax.envs.wrapper import AfterStep, History, Layered, Layers, Passed
from arl_jax.features.reflection.hosted import AGAIN, FAILED, RETRY
from arl_jax.text.grammar import Legal
from arl_jax.trajectory import Ending

_FAILED, _AGAIN, _RETRY = "attempts/failed", "attempts/again", "attempts/retry"


class AttemptState(NamedTuple):
  """Where the attempts stand.

  Attributes:
    start: The episode inside, as each attempt begins.
    number: The number of the present attempt, from 0.
    reflecting: Whether that attempt has just failed.
    fresh: Whether it has just begun.
    earned: Its reward so far.
  """

  start: EnvState
  number: jax.Array
  reflecting: jax.Array
  fresh: jax.Array
  earned: jax.Array


class Attempts(Layered):
  """After a failure comes a turn to reflect, and then the same task from its start.

  The next attempt has a fresh context, so the reflection is all that it knows of the
  last. Whatever a failed attempt earned is taken back, or failing would pay.
  """

  def __init__(self, env: TextEnv, settings: ReflectionConfig):
    commands, lines = {_RETRY: RETRY}, [*env.script.lines, [_FAILED]]
    replies = {_FAILED: FAILED, _AGAIN: AGAIN}
    script = env.script.extended(
      "", replies=replies, commands=commands, lines=lines, announced=False
    )
    super().__init__(env, script, commands)
    self._settings, self.contexts = settings, settings.attempts
    self.max_turns = settings.attempts * (env.max_turns + 1) - 1

  def init_state(self, inner: EnvState, shown: jax.Array) -> AttemptState:
    no = jnp.array(False)
    return AttemptState(inner, jnp.int32(0), no, no, jnp.zeros(()))

  def after_begin(
    self, own: AttemptState, inner: EnvState, opening: jax.Array
  ) -> AttemptState:
    return self.init_state(inner, opening)

  def takes(self, world: Layers, parsed: jax.Array) -> jax.Array:
    return world.own.reflecting

  def legal(self, world: Layers, params: Any) -> Legal:
    reflecting = world.own.reflecting
    return {**self.legal_inside(world, params, ~reflecting), _RETRY: reflecting}

  def scene(self, world: Layers) -> Scene:
    return Scene(closes=world.own.fresh, asks=world.own.reflecting)

  def after_step(self, world: Layers, passed: Passed) -> AfterStep:
    own, inner, settings = world.own, passed.inner, self._settings
    retries = passed.taken
    info = self.step_info(passed, True, retries=1)
    weight = settings.discount**own.number
    paid = {x: weight * y for x, y in info["rewards"].items() if x != "invalid"}
    back = jnp.where(retries, -own.earned.clip(0), 0.0)
    info["rewards"] |= paid | {"taken_back": back}

    lost = jnp.isin(inner.ending, jnp.array([Ending.FAILURE, Ending.TURN_LIMIT]))
    reflects = lost & ~retries & (own.number + 1 < settings.attempts)
    stored = self._env.with_store(own.start.world, self._env.store(inner.world))
    inner = optax.tree.where(retries, own.start.replace(world=stored), inner)
    earned = ~retries * (own.earned + sum(paid.values()))
    own = AttemptState(own.start, own.number + retries, reflects, retries, earned)

    told = self.translated(passed.reply)
    told = self.script.phrasebook.stack(told, reflects * self.say(_FAILED))
    ending = jnp.where(reflects, Ending.RUNNING, inner.ending)
    return Layers(inner, own), jnp.where(retries, self.say(_AGAIN), told), ending, info

  def for_expert(self, seen: Sequence[str], said: Sequence[str]) -> History:
    """The present attempt alone."""
    start = max((i for i, text in enumerate(seen) if text == AGAIN), default=0)
    later = [text.removesuffix(FAILED).rstrip("\n") for text in seen[start + 1 :]]
    return [seen[0], *later], said[start:]

  def expert_thought(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """As a reflection, the last command and its reply, which the expert ignores."""
    if not seen[-1].endswith(FAILED):
      return super().expert_thought(seen, said)
    return " ".join([said[-1], *seen[-1].removesuffix(FAILED).split()])

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    return RETRY if seen[-1].endswith(FAILED) else super().expert(seen, said)
