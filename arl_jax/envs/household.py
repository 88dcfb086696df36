"""Find a thing in a house, heat, cool or clean it, and put it in its place."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs import hashing, masks
from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Repeat, Template, Words

# Each room's open place and its container. Place 2 * room + 1 is the container.
_HOUSE = {
  "kitchen": ("counter", "cupboard"),
  "bathroom": ("shelf", "cabinet"),
  "bedroom": ("bed", "drawer"),
  "study": ("desk", "chest"),
  "garage": ("bench", "toolbox"),
  "hall": ("table", "closet"),
}
_THINGS = ("mug", "plate", "potato", "spoon", "bowl", "pan", "tomato", "towel")
# A command, what it makes of a thing, and its room. A thing's state counts from 1.
_TREATMENTS = (("heat", "hot", 0), ("cool", "cold", 0), ("clean", "clean", 1))
_HELD = -1


class Home(NamedTuple):
  """A house, the agent in it, and the errand.

  Attributes:
    places: `[things]` int32, where each thing is.
    states: `[things]` int32, each thing's last treatment; 0 for none.
    opened: `[difficulty]` bool, for each room's container.
    rooms: How many rooms are in use.
    room: Where the agent is.
    errand: `[3]` int32: the thing, its wanted state (0 for any), and the place.
  """

  places: jax.Array
  states: jax.Array
  opened: jax.Array
  rooms: jax.Array
  room: jax.Array
  errand: jax.Array


class Household(TextEnv):
  """Run an errand across rooms and closed containers, seeing one room at a time."""

  def __init__(self, difficulty: int = 3, things: int = 6, test_share: float = 0.2):
    """The house has `difficulty` rooms, and `things` objects."""
    check_range("difficulty", difficulty, 1, len(_HOUSE))
    check_range("things", things, 2, len(_THINGS))
    check_test_share(test_share)
    self._house = house = dict(list(_HOUSE.items())[:difficulty])
    room, thing = Words(*house), Words(*_THINGS[:things])
    place = Words(*(x for places in house.values() for x in places))
    view = Template(
      "In the {room}: {things}. The {container} is {state}.",
      room=room,
      things=Repeat(thing, things, least=0),
      container=Words(*place.options[1::2]),
      state=Words("closed", "open"),
    )
    wanted = Words("a", *(f"a {state}" for _, state, _ in _TREATMENTS))
    plan = " ".join(f"The {x} has a {a} and a {b}." for x, (a, b) in house.items())
    super().__init__(
      instructions=f"{plan} Heat and cool in the kitchen, and clean in the bathroom.",
      task=Template(
        "Bring {wanted} {thing} to the {place}. {view}",
        wanted=wanted,
        thing=thing,
        place=place,
        view=view,
      ),
      replies={"view": view, "done": "Done."},
      commands={
        "go": Template("go {room}", room=room),
        "open": "open",
        "take": Template("take {thing}", thing=thing),
        **{name: name for name, _, _ in _TREATMENTS},
        "put": Template("put {place}", place=place),
      },
      # Opening every room's container, the six steps of an errand, and one to spare.
      max_turns=2 * difficulty + 6,
      difficulty=difficulty,
      test_share=test_share,
    )
    self.things = things

  def start(self, key: jax.Array, params: Any) -> tuple[Home, dict[str, Any]]:
    keys, rooms = jax.random.split(key), jnp.asarray(params.difficulty)
    places = jax.random.randint(keys[0], (self.things,), 0, 2 * rooms)
    states = len(_TREATMENTS) + (rooms > 1)  # A one-room house has no bathroom.
    limits = jnp.array([rooms, self.things, states, 2 * rooms - 1])
    room, thing, wanted, away = jax.random.randint(keys[1], (4,), 0, limits)
    place = (places[thing] + 1 + away) % (2 * rooms)
    closed = jnp.zeros(self.difficulty, bool)
    errand = jnp.array([thing, wanted, place])
    world = Home(places, 0 * places, closed, rooms, room, errand)
    values = {"wanted": wanted, "thing": thing, "place": place, "view": _view(world)}
    return world, values

  def task_hash(self, world: Home) -> jax.Array:
    return hashing.of_tree((world.places, world.rooms, world.room, world.errand))

  def legal(self, world: Home, params: Any) -> dict[str, Any]:
    room, holds = jnp.arange(self.difficulty), (world.places == _HELD).any()
    return {
      "go": {"room": (room < world.rooms) & (room != world.room)},
      "open": ~world.opened[world.room],
      "take": {"thing": _in_reach(world, world.places) & ~holds},
      **{name: holds & (world.room == where) for name, _, where in _TREATMENTS},
      "put": {"place": _in_reach(world, jnp.arange(2 * self.difficulty)) & holds},
    }

  def act(self, key: jax.Array, world: Home, command: Command, params: Any) -> Outcome:
    valid = self.allows(world, command, params)
    does = {name: valid & chosen for name, chosen in command.chosen.items()}
    held, slots = world.places == _HELD, command.slots
    taken = does["take"] & (jnp.arange(self.things) == slots["take"]["thing"])
    treated = [held & does[name] for name, _, _ in _TREATMENTS]
    world = world._replace(
      places=jnp.select(
        [taken, does["put"] & held], [_HELD, slots["put"]["place"]], world.places
      ),
      states=jnp.select(treated, range(1, len(treated) + 1), world.states),
      opened=world.opened.at[world.room].max(does["open"]),
      room=jnp.where(does["go"], slots["go"]["room"], world.room),
    )
    reply = jnp.select(
      [~valid, does["go"] | does["open"]],
      [self.say("invalid"), self.say("view", **_view(world))],
      self.say("done"),
    )
    thing, _, place = world.errand
    success = _is_ready(world) & (world.places[thing] == place)
    return Outcome(world, reply, success=success, valid=valid)

  def progress(self, world: Home, params: Any) -> jax.Array:
    """A third for holding the thing, and another if it is then in the wanted state."""
    return (world.places[world.errand[0]] == _HELD) * (1 + _is_ready(world)) / 3

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """Searches room after room, opening each container, and then runs the errand."""
    ((state, thing, place),) = re.findall(r"a (?:(\w+) )?(\w+) to the (\w+)", seen[0])
    views = re.findall(r"In the (\w+): ([\w ]+)\. The \w+ is (\w+)", " ".join(seen))
    room, things, container = views[-1]
    rooms = list(self._house)
    if f"take {thing}" not in said:
      if thing in things.split():
        return f"take {thing}"
      left = [x for x in rooms if x not in {view[0] for view in views}] or rooms
      return "open" if container == "closed" else f"go {left[0]}"
    for name, result, where in _TREATMENTS:
      if result == state and name not in said:
        return name if room == rooms[where] else f"go {rooms[where]}"
    home = next(x for x in rooms if place in self._house[x])
    if room != home:
      return f"go {home}"
    shut = place == self._house[home][1] and container == "closed"
    return "open" if shut else f"put {place}"


def _in_reach(world: Home, places: jax.Array) -> jax.Array:
  return (places // 2 == world.room) & ((places % 2 == 0) | world.opened[world.room])


def _is_ready(world: Home) -> jax.Array:
  thing, wanted, _ = world.errand
  return (wanted == 0) | (world.states[thing] == wanted)


def _view(world: Home) -> dict[str, Any]:
  return {
    "room": world.room,
    "things": masks.listed(_in_reach(world, world.places)),
    "container": world.room,
    "state": world.opened[world.room],
  }
