"""A keyed store that the agent manages by actions (arXiv:2508.19828)."""

import itertools
import random
import re
from collections.abc import Iterable, Sequence

from arl_jax.config.features import MemoryConfig
from arl_jax.hosted.base import HostedEnv, Step, Task
from arl_jax.hosted.wrapper import Wrapper

VERBS = WRITE, UPDATE, DELETE, RETRIEVE = "write", "update", "delete", "retrieve"
HELD = "Stored:"
MAX_CHARACTERS = 2000
"""Of an entry. The rest of a longer one is left out."""

_ACTION = re.compile(rf"({'|'.join(VERBS)})\s+(\w+)\s*(?::(.*)|\.?)", re.I | re.S)


def rules(settings: MemoryConfig) -> str:
  """What the agent is told."""
  return f"You can store the last message under a key, {settings.slots} at most."


def parse(action: str) -> tuple[str, str, str] | None:
  """The verb, the key and any text of what has the form of an action on the store.

  >>> parse("Write door: it is locked"), parse("write a poem")
  (('write', 'door', 'it is locked'), None)
  """
  found = _ACTION.fullmatch(action.strip())
  return found and (found[1].lower(), found[2], (found[3] or "").strip())


def habit(
  settings: MemoryConfig,
  held: Sequence[str],
  message: str,
  said: Sequence[str],
  chance: str,
) -> str:
  """An action on the store for demonstrations, or an empty one to go on without.

  It shows how the store works, and nothing of what is worth keeping. It retrieves the
  key that a question names. It stores half of the other messages that name a key, and
  makes room at random. `chance` seeds these choices.
  """
  done = [*itertools.takewhile(bool, map(parse, reversed(said)))]
  named = [x for x in re.findall(r"\w+", message) if x in settings.keys]
  if not named or len(done) == settings.actions:
    return ""
  key, rng = named[0], random.Random(chance)
  if done:
    return f"{WRITE} {key}" if done[0] and done[0][0] == DELETE else ""
  if message.rstrip().endswith("?"):
    return f"{RETRIEVE} {key}" * (key in held)
  if rng.random() < 0.5:
    return ""
  if key in held:
    return f"{UPDATE} {key}"
  return (
    f"{WRITE} {key}" if len(held) < settings.slots else f"{DELETE} {rng.choice(held)}"
  )


class Stored(Wrapper):
  """The rules of `arl_jax.features.memory.store`, for an environment in Python.

  An agent with free commands can also store its own words: `write KEY: TEXT`.
  """

  def __init__(self, env: HostedEnv, settings: MemoryConfig):
    super().__init__(env)
    self._settings, self.max_turns = settings, env.max_turns * (1 + settings.actions)
    self._keys = {key.lower(): key for key in settings.keys}
    self._rules = (
      f"{rules(settings)} To use the store, reply with one of {', '.join(VERBS)}, and "
      f"then one of {', '.join(settings.keys)}."
    )

  def reset(self, task: Task, seed: int) -> str:
    self._entries: dict[str, str] = {}
    self._said: list[str] = []
    self._message, self._actions, self._seed = super().reset(task, seed), 0, seed
    return f"{self._rules}\n{self._message}"

  def step(self, action: str) -> Step:
    verb, key, text = parse(action) or ("", "", "")
    self._said.append(action)
    if not (key := self._keys.get(key.lower(), "")):
      step = super().step(action)
      self._message, self._actions = step.text, 0
      return step._replace(text=self._reply())
    valid, found = f"{verb} {key}" in self._possible(), ""
    self._actions += 1
    if valid and verb == DELETE:
      del self._entries[key]
    elif valid and verb == RETRIEVE:
      found = self._entries[key]
    elif valid:
      self._entries[key] = (text or self._message)[:MAX_CHARACTERS]
    return Step(self._reply(found), info={"valid": valid, "answer": ""})

  def legal(self) -> Sequence[str] | None:
    legal = super().legal()
    return legal and [*legal, *self._possible()]

  def expert(self) -> str:
    chance = "\n".join([str(self._seed), self._message, *self._said])
    own = habit(self._settings, [*self._entries], self._message, self._said, chance)
    return own or super().expert()

  def texts(self) -> Iterable[str]:
    return [*super().texts(), self._rules, f"{HELD} nothing", *VERBS]

  def _possible(self) -> list[str]:
    settings, entries = self._settings, self._entries
    if self._actions >= settings.actions:
      return []
    new = [
      x for x in settings.keys if x not in entries and len(entries) < settings.slots
    ]
    return [f"{x} {key}" for x in VERBS for key in (new if x == WRITE else entries)]

  def _reply(self, found: str = "") -> str:
    held = " ".join(x for x in self._settings.keys if x in self._entries) or "nothing"
    return "\n".join(filter(None, [f"{HELD} {held}.", found, self._message]))
