"""A keyed store that the agent manages by actions (arXiv:2508.19828)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.config.features import MemoryConfig
from arl_jax.envs import masks
from arl_jax.envs.base import EnvState, TextEnv
from arl_jax.envs.wrapper import AfterStep, History, Layered, Layers, Passed
from arl_jax.features.memory import hosted_store
from arl_jax.features.memory.hosted_store import DELETE, RETRIEVE, UPDATE, VERBS, WRITE
from arl_jax.text.grammar import Legal
from arl_jax.text.script import OPENING
from arl_jax.text.templates import Repeat, Template, Words

_HELD = "memory/held"


class StoreState(NamedTuple):
  """The store, and the message that a `write` would put in it.

  Attributes:
    entries: `[keys, n]` int32, messages in the inner environment's phrase ids; all -1
      under a key that is not held.
    message: `[n]`, the environment's last message.
    actions: How many actions on the store have followed that message.
  """

  entries: jax.Array
  message: jax.Array
  actions: jax.Array

  @property
  def held(self) -> jax.Array:
    """`[keys]` bool."""
    return self.entries[:, 0] >= 0


class Stored(Layered):
  """`write` and `update` put the environment's last message under a key.

  Every reply lists the keys that are held, then what was retrieved, if anything, and
  then that last message. So it is enough to see one reply at a time.
  """

  def __init__(self, env: TextEnv, settings: MemoryConfig):
    key, script = Words(*settings.keys), env.script
    commands = {f"memory/{x}": Template(x + " {key}", key=key) for x in VERBS}
    held = Repeat(key, settings.slots, least=0, empty="nothing")
    first = [OPENING] if script.has_opening else [*script.tasks]
    message = [[*script.lines[0], *first], *script.lines[1:]]
    script = script.extended(
      hosted_store.rules(settings),
      replies={_HELD: Template(hosted_store.HELD + " {keys}.", keys=held)},
      commands=commands,
      lines=[[_HELD], *message, *message],
    )
    super().__init__(env, script, commands)
    self.call_costs = (*env.call_costs, "memory_actions")
    self._settings, self.max_turns = settings, env.max_turns * (1 + settings.actions)

  def init_state(self, inner: EnvState, shown: jax.Array) -> StoreState:
    entries = jnp.full((len(self._settings.keys), len(shown)), -1, jnp.int32)
    return StoreState(entries, shown, jnp.int32(0))

  def after_begin(
    self, own: StoreState, inner: EnvState, opening: jax.Array
  ) -> StoreState:
    return own._replace(message=opening) if self.script.has_opening else own

  def store(self, world: Layers) -> jax.Array:
    return world.own.entries

  def with_store(self, world: Layers, store: jax.Array | None) -> Layers:
    return world._replace(own=world.own._replace(entries=store))

  def legal(self, world: Layers, params: Any) -> Legal:
    own = {f"memory/{x}": {"key": y} for x, y in self._possible(world.own).items()}
    return {**self.legal_inside(world, params, True), **own}

  def after_step(self, world: Layers, passed: Passed) -> AfterStep:
    own, (chosen, slots), taken = world.own, passed.command, passed.taken
    does = {}  # By verb, `[keys]` bool: the key that it is done to.
    for verb, possible in self._possible(own).items():
      named = jnp.arange(len(possible)) == slots[f"memory/{verb}"]["key"]
      does[verb] = (taken & chosen[f"memory/{verb}"] & named & possible)[:, None]
    found = jnp.sum(does[RETRIEVE] * own.entries, 0)
    entries = jnp.where(does[WRITE] | does[UPDATE], own.message, own.entries)
    own = StoreState(
      jnp.where(does[DELETE], -1, entries),
      jnp.where(taken, own.message, passed.reply),
      jnp.where(taken, own.actions + 1, 0),
    )
    reply = self.script.phrasebook.stack(
      self.say(_HELD, keys=masks.listed(own.held, self._settings.slots)),
      self.translated(found),
      self.translated(own.message),
    )
    info = self.step_info(passed, jnp.stack([*does.values()]).any(), memory_actions=1)
    return Layers(passed.inner, own), reply, passed.inner.ending, info

  def for_expert(self, seen: Sequence[str], said: Sequence[str]) -> History:
    """Without the turns on the store."""
    turns = [
      x for x in zip(said, seen[1:], strict=True) if not hosted_store.parse(x[0])
    ]
    replies = [text.partition("\n")[2] for _, text in turns]
    return [seen[0], *replies], [command for command, _ in turns]

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The `habit` of using the store, or else the environment's expert."""
    message = self.for_expert(seen, said)[0][-1]
    listing = seen[-1].partition("\n")[0] if said else ""
    held = [x for x in self._settings.keys if x in listing.rstrip(".").split()[1:]]
    habit = hosted_store.habit(
      self._settings, held, message, said, chance="\n".join(seen)
    )
    return habit or super().expert(seen, said)

  def _possible(self, own: StoreState) -> dict[str, jax.Array]:
    """For each verb, the `[keys]` that it can be given now."""
    may, held = own.actions < self._settings.actions, own.held
    room = held.sum() < self._settings.slots
    return {x: may & (~held & room if x == WRITE else held) for x in VERBS}
