"""Two seats that win together, if one can tell the other what it sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs.base import Outcome, Scene, TextEnv
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Integer, Template, Words

_SIGNALS = ("ant", "bee", "cat", "dog", "elk", "fox", "gnu", "hen", "jay")


class Doors(NamedTuple):
  """The door with the prize, from 1, and whether the scout has spoken."""

  prize: jax.Array
  told: jax.Array


class Relay(TextEnv):
  """A scout sees the prize and sends a word; a runner hears it and opens a door."""

  def __init__(self, doors: int = 6, mute: bool = False):
    """There are as many words as `doors`, and they mean nothing at first.

    With `mute`, the runner always hears the first word, so it can only guess.
    """
    check_range("doors", doors, 2, len(_SIGNALS))
    door, word = Integer(1, doors), Words(*_SIGNALS[:doors])
    super().__init__(
      instructions="The scout sends one word. Then the runner opens one door.",
      task="You both win if the prize is behind it.",
      opening=Template("Scout, the prize is behind door {door}.", door=door),
      replies={
        "heard": Template("Runner, you hear {word}.", word=word),
        "verdict": Template("{verdict}.", verdict=Words("Empty", "Found")),
      },
      commands={
        "send": Template("send {word}", word=word),
        "open": Template("open {door}", door=door),
      },
      max_turns=4,
      seats=("scout", "runner"),
    )
    self.doors, self.mute = doors, mute

  def start(self, key: jax.Array, params: Any) -> tuple[Doors, dict[str, Any]]:
    return Doors(jax.random.randint(key, (), 1, self.doors + 1), jnp.array(False)), {}

  def begin(self, key: jax.Array, world: Doors, params: Any) -> tuple[Doors, Any]:
    return world, {"door": world.prize}

  def scene(self, world: Doors) -> Scene:
    return Scene(seat=world.told.astype(jnp.int32))

  def legal(self, world: Doors, params: Any) -> dict[str, Any]:
    return {"send": ~world.told, "open": world.told}

  def act(self, key: jax.Array, world: Doors, command: Command, params: Any) -> Outcome:
    valid = self.allows(world, command, params)
    opens = valid & world.told
    found = opens & (command.slots["open"]["door"] == world.prize)
    word = command.slots["send"]["word"] * (not self.mute)
    reply = jnp.select(
      [opens, valid],
      [self.say("verdict", verdict=found), self.say("heard", word=word)],
      self.say("invalid"),
    )
    world = world._replace(told=world.told | valid)
    return Outcome(world, reply, found, opens & ~found, valid=valid)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """Either seat of a pair that has agreed on the words' alphabetical order."""
    last = seen[0].split()[-1].rstrip(".")
    if last.isdigit():
      return f"send {_SIGNALS[int(last) - 1]}"
    return f"open {_SIGNALS.index(last) + 1}"
