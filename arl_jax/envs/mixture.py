"""Several environments in one run: each task is drawn from one of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from arl_jax.envs.base import EnvParams, EnvState, Outcome, TextEnv
from arl_jax.errors import UsageError
from arl_jax.text.grammar import Command, Legal
from arl_jax.text.phrasebook import BLANK
from arl_jax.text.script import TASK, Script
from arl_jax.text.templates import Template, Words


@struct.dataclass
class MixedParams(EnvParams):
  """`difficulty` has an entry for each member, and `members` has their own params."""

  members: tuple[Any, ...] = ()


class Worlds(NamedTuple):
  """The member being played, and a world for each member. The others are ignored."""

  member: jax.Array
  worlds: tuple[Any, ...]


def checked_weights(members: Sequence[str], weights: Any) -> Sequence[float]:
  """The option `weights` of a mixture."""
  weights = [1] * len(members) if weights is None else weights
  if not (
    isinstance(weights, list | tuple)
    and len(weights) == len(members)
    and all(isinstance(x, int | float) and 0 < x < math.inf for x in weights)
  ):
    raise UsageError(
      f"weights must list a number above 0 for each of {', '.join(members)}, as in "
      f"{[1] * len(members)}; got {weights!r}."
    )
  return weights


class Mixture(TextEnv):
  """Each member keeps its own rules, text, parser and held-out tasks.

  A compiled step runs every member and keeps one result, so its cost is their sum.
  """

  def __init__(self, members: Mapping[str, TextEnv], weights: Sequence[float] | None):
    """`weights` are in the members' order; by default all weigh the same."""
    self.members, self._envs = tuple(members), [*members.values()]
    self._weights = checked_weights(self.members, weights)
    tasks: dict[str, Template] = {}
    replies: dict[str, Template] = {}
    commands: dict[str, Template] = {}
    for name, env in members.items():
      script, sentences = env.script, env.script.phrasebook.templates
      if script.has_opening or not script.grammar.commands or env.members:
        raise UsageError(
          f"{name} cannot be mixed: a member needs commands, and no opening. Train on "
          "it alone."
        )
      rules = Words(script.preface())
      tasks[name] = Template("{rules}{task}", rules=rules, task=sentences[TASK])
      replies |= {f"{name}/{x}": sentences[x] for x in script.replies}
      commands |= {f"{name}/{x}": y for x, y in script.grammar.commands.items()}
    self.script = Script("", tasks, None, replies, commands, help="")
    book = self.script.phrasebook
    self._translators = [book.translator(x.script.phrasebook) for x in self._envs]
    self.max_turns = max(env.max_turns for env in self._envs)
    self.difficulty = max(env.difficulty for env in self._envs)
    self.tools = tuple(f"{x}/{tool}" for x in members for tool in members[x].tools)
    self.test_share = 0.5 * any(env.test_share for env in self._envs)
    self.token_cost = self._envs[0].token_cost

  def map(self, wrap: Callable[[TextEnv], TextEnv]) -> "Mixture":
    """The same mixture, with each member wrapped."""
    wrapped = zip(self.members, map(wrap, self._envs), strict=True)
    return Mixture(dict(wrapped), self._weights)

  @property
  def default_params(self) -> MixedParams:
    own = tuple(env.default_params for env in self._envs)
    return MixedParams(
      max_steps_in_episode=self.max_turns,
      difficulty=np.array([params.difficulty for params in own], np.int32),
      members=own,
    )

  def start(self, key: jax.Array, params: Any) -> Any:
    raise TypeError("A mixture's tasks come from reset_env.")

  def act(self, key: jax.Array, world: Any, command: Command, params: Any) -> Outcome:
    raise TypeError("A mixture's turns are played by step_env.")

  def member(self, state: EnvState) -> jax.Array:
    return state.world.member

  def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, EnvState]:
    choice, key = jax.random.split(key)
    member = jax.random.categorical(choice, jnp.log(jnp.array(self._weights, float)))
    tasks, worlds, hashes = [], [], []
    for i, env in enumerate(self._envs):
      task, state = env.reset_env(key, _own(params, i))
      rules = self.script.phrasebook.id_of(env.script.preface())
      tasks.append(jnp.roll(self._translators[i](task), 1).at[0].set(rules))
      worlds.append(state.world)
      # The top bit tells the side of the split, as members have different test shares.
      held_out = env.is_test_task(state.task) if env.test_share else params.test
      top = jnp.where(held_out, jnp.uint32(0), jnp.uint32(2**31))
      hashes.append(top | ((state.task + i) & jnp.uint32(2**31 - 1)))
    world = Worlds(member, tuple(worlds))
    task, task_hash = _chosen(member, tasks), _chosen(member, hashes)
    return task, state.replace(world=world, task=task_hash)

  def begin_env(
    self, key: jax.Array, state: EnvState, params: Any
  ) -> tuple[jax.Array, EnvState]:
    worlds = tuple(
      env.begin_env(key, _part(state, i), _own(params, i))[1].world
      for i, env in enumerate(self._envs)
    )
    nothing = jnp.full(self.script.phrasebook.size, BLANK, jnp.int32)
    return nothing, state.replace(world=state.world._replace(worlds=worlds))

  def legal(self, world: Worlds, params: Any) -> Legal:
    legal: dict[str, Any] = {}
    for i, (name, env) in enumerate(zip(self.members, self._envs, strict=True)):
      own = env.legal(world.worlds[i], _own(params, i))
      own = env.script.grammar.legal_when(own, world.member == i)
      legal |= {f"{name}/{command}": entry for command, entry in own.items()}
    return legal

  def step_env(
    self, key: jax.Array, state: EnvState, action: Any, params: Any
  ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict[str, Any]]:
    results: list[tuple[Any, ...]] = []
    worlds, member = [], state.world.member
    for i, env in enumerate(self._envs):
      reply, after, *rest = env.step_env(key, _part(state, i), action, _own(params, i))
      results.append((self._translators[i](reply), after.replace(world=None), *rest))
      worlds.append(optax.tree.where(member == i, after.world, state.world.worlds[i]))
    for kind in ("rewards", "costs"):
      names = {name for *_, info in results for name in info[kind]}
      for *_, info in results:
        info[kind] = dict.fromkeys(names, jnp.zeros(())) | info[kind]
    reply, after, reward, terminated, info = _chosen(member, results)
    after = after.replace(world=Worlds(member, tuple(worlds)))
    return reply, after, reward, terminated, info

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    env, own = self._member_of(seen)
    return env.expert(own, said)

  def expert_thought(self, seen: Sequence[str], said: Sequence[str]) -> str:
    env, own = self._member_of(seen)
    return env.expert_thought(own, said)

  def _member_of(self, seen: Sequence[str]) -> tuple[TextEnv, list[str]]:
    """The member whose rules the task begins with, and the messages without them."""
    for env in self._envs:
      if seen[0].startswith(rules := env.script.preface()):
        return env, [seen[0].removeprefix(rules), *seen[1:]]
    raise UsageError("This task belongs to no member of the mixture.")


def _own(params: MixedParams, i: int) -> Any:
  own = params.members[i]
  turns = jnp.minimum(own.max_steps_in_episode, params.max_steps_in_episode)
  return own.replace(
    max_steps_in_episode=turns, test=params.test, difficulty=params.difficulty[i]
  )


def _part(state: EnvState, i: int) -> EnvState:
  return state.replace(world=state.world.worlds[i])


def _chosen(member: jax.Array, trees: Sequence[Any]) -> Any:
  return jax.tree.map(lambda *each: jnp.stack(each)[member], *trees)
