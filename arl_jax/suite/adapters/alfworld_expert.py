"""A scripted expert that reads an ALFWorld goal, and solves it from any state.

The engine's planner can take over ten seconds a game. These rules take a millisecond.
"""

import collections
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from arl_jax.errors import UsageError

# Task types by a predicate that only their goal has. The last one is the fallback.
TYPES = {
  "istoggled": "look_at_obj_in_light",
  "isclean": "pick_clean_then_place_in_recep",
  "ishot": "pick_heat_then_place_in_recep",
  "iscool": "pick_cool_then_place_in_recep",
  "=": "pick_two_obj_and_place",
  "inreceptacle": "pick_and_place_simple",
}
_TREATMENTS = {
  "isclean": ("cleanobject", "sinkbasintype"),
  "ishot": ("heatobject", "microwavetype"),
  "iscool": ("coolobject", "fridgetype"),
}


class Goal(NamedTuple):
  """A key of `TYPES`, the type of object to fetch, and the receptacle or lamp type."""

  mark: str
  thing: str
  place: str


def read_goal(problem: str) -> Goal:
  text = problem.lower().partition("(:goal")[2]
  mark = next((x for x in TYPES if f"({x} " in text), None)
  thing = re.search(r"\(objecttype \?o1? (\w+)", text)
  place = re.search(r"\((?:receptacletype \?r|objecttype \?ot) (\w+)", text)
  if not (mark and thing and place):
    raise UsageError("its goal is of none of ALFWorld's six types")
  return Goal(mark, thing[1], place[1])


def next_command(
  goal: Goal,
  facts: set[tuple[str, ...]],
  moves: Mapping[str, Any],
  searched: set[str] | None = None,
) -> str:
  """One of `moves` that brings the goal nearer.

  With `searched`, the expert knows what is in those receptacles alone.
  """
  if searched is not None:
    facts = {x for x in facts if x[0] != "inreceptacle" or x[2] in searched}

  def having(predicate: str, value: str) -> list[str]:
    return sorted(x[1] for x in facts if x[0] == predicate and x[2] == value)

  def values(predicate: str, subject: str) -> list[str]:
    return sorted(x[2] for x in facts if x[0] == predicate and x[1] == subject)

  def find(name: str, **wanted: str) -> str | None:
    for text, action in sorted(moves.items()):
      given = {p.name: x.name for p, x in action.mapping.items()}
      if action.name == name and wanted.items() <= given.items():
        return text
    return None

  def do(name: str, thing: str, places: list[str]) -> str:
    here = [x for x in places if find("examinereceptacle", r=x)]
    for place in here or places:
      found = find(name, o=thing, r=place) or find("openobject", r=place)
      if found := found or find("gotolocation", r=place):
        return found
    return "look"

  def search(kind: str) -> str:
    left = [] if searched is None else _search_order(kind, facts, searched)
    moving = (find("openobject", r=x) or find("gotolocation", r=x) for x in left)
    # There is no going to a receptacle that shares the agent's location.
    staying = (find("examinereceptacle", r=x) for x in left)
    return next(filter(None, itertools.chain(moving, staying)), "look")

  things = having("objecttype", goal.thing)
  held = next((x[2] for x in facts if x[0] == "holds"), None)
  if held and held not in things:
    kinds = having("cancontain", values("objecttype", held)[0])
    return do(
      "putobject", held, [r for x in kinds for r in having("receptacletype", x)]
    )

  placed: set[str] = set()
  if goal.mark == "istoggled":
    lamps = [x for x in having("objecttype", goal.place) if values("inreceptacle", x)]
    if held and not lamps:
      return search(goal.place)
    if held:
      return do("toggleobject", lamps[0], values("inreceptacle", lamps[0]))
  else:
    places = having("receptacletype", goal.place)
    if held and goal.mark in _TREATMENTS and (goal.mark, held) not in facts:
      name, appliance = _TREATMENTS[goal.mark]
      return do(name, held, having("receptacletype", appliance))
    if goal.mark == "=":
      # Both must end up in the same receptacle.
      inside = {
        x: set(having("inreceptacle", x)) & set(things) - {held} for x in places
      }
      places = [max(places, key=lambda x: len(inside[x]))]
      placed = inside[places[0]]
    if held:
      return do("putobject", held, places)

  loose = [x for x in things if x not in placed and values("inreceptacle", x)]
  if not loose:
    return search(goal.thing)
  thing = next((x for x in loose if find("pickupobject", o=x)), loose[0])
  return do("pickupobject", thing, values("inreceptacle", thing))


def _search_order(
  kind: str, facts: set[tuple[str, ...]], searched: set[str]
) -> list[str]:
  """The unsearched receptacles: first those that can hold the kind and have no door.

  Then the fewer a room has of a type the earlier it comes, since a room's one table
  holds more than any of its ten shelves.
  """
  types = {x[1]: x[2] for x in facts if x[0] == "receptacletype"}
  counts = collections.Counter(types.values())

  def rank(place: str) -> tuple[bool, bool, int, str]:
    unfit = ("cancontain", types[place], kind) not in facts
    return unfit, ("openable", place) in facts, counts[types[place]], place

  return sorted(types.keys() - searched, key=rank)
