"""Gather and craft through a generated tree of recipes, among some useless ones."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs import masks
from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Items, Repeat, Template, Words

_RAW = ("wood", "stone", "iron", "clay", "sand", "wool", "coal", "salt")
_MADE = (
  *("axe", "bell", "boat", "brick", "cart", "drum"),
  *("glass", "lamp", "nail", "pot", "rope", "wheel"),
)
_ITEMS = _RAW + _MADE
_SPARE_TURNS = 2


class Workshop(NamedTuple):
  """Items are numbered with the raw ones first.

  Attributes:
    recipes: `[made, 2]` int32, the two parts of each thing; -1 if it has no recipe.
    goal: The thing to make, numbered among the made ones.
    have: `[items]` int32, how many of each.
  """

  recipes: jax.Array
  goal: jax.Array
  have: jax.Array


class Crafting(TextEnv):
  """Make a thing whose parts must be made first, with few turns to spare."""

  def __init__(
    self, difficulty: int = 2, distractors: int = 2, test_share: float = 0.2
  ):
    """The goal needs `difficulty` recipes, and `distractors` others are shown too."""
    check_range("difficulty", difficulty, 1, len(_MADE))
    check_range("distractors", distractors, 0, len(_MADE) - difficulty)
    check_test_share(test_share)
    made, item = Words(*_MADE), Words(*_ITEMS)
    recipe = Template("{thing} needs {parts}.", thing=made, parts=Repeat(item, 2))
    book = Repeat(recipe, difficulty + distractors, least=1)
    turns = 2 * difficulty + 1 + _SPARE_TURNS  # n recipes take 2n + 1 turns.
    have = Repeat(item, turns, least=1)
    super().__init__(
      instructions="Get raw materials, and craft things. Crafting uses up the parts.",
      task=Template("Recipes: {book} Make {goal}.", book=book, goal=made),
      replies={"have": Template("You have {items}.", items=have)},
      commands={
        "get": Template("get {material}", material=Words(*_RAW)),
        "craft": Template("craft {thing}", thing=made),
      },
      max_turns=turns,
      difficulty=difficulty,
      test_share=test_share,
    )
    self.distractors = distractors

  def start(self, key: jax.Array, params: Any) -> tuple[Workshop, dict[str, Any]]:
    """Gives each recipe two raw parts, then links the needed recipes into a tree."""
    keys, count = jax.random.split(key, 4), len(_MADE)
    things = jax.random.permutation(keys[0], count)
    first = jax.random.randint(keys[1], (count,), 0, len(_RAW))
    second = (first + jax.random.randint(keys[2], (count,), 1, len(_RAW))) % len(_RAW)
    node = jnp.arange(count)[:, None]

    def hang(i: jax.Array, parts: jax.Array) -> jax.Array:
      free = (node < i) & (parts < len(_RAW))
      slot = jnp.divmod(masks.draw(jax.random.fold_in(keys[3], i), free), 2)
      return parts.at[slot].set(len(_RAW) + things[i])

    parts = jax.lax.fori_loop(1, params.difficulty, hang, jnp.stack([first, second], 1))
    parts = jnp.where(node < params.difficulty + self.distractors, parts.sort(1), -1)
    recipes = parts[jnp.argsort(things)]
    shown, length = masks.listed(recipes[:, 0] >= 0, self.difficulty + self.distractors)
    book = Items({"thing": shown, "parts": recipes[shown]}, length)
    world = Workshop(recipes, things[0], jnp.zeros(len(_ITEMS), jnp.int32))
    return world, {"book": book, "goal": world.goal}

  def legal(self, world: Workshop, params: Any) -> dict[str, Any]:
    return {"craft": {"thing": _possible(world)}}

  def act(
    self, key: jax.Array, world: Workshop, command: Command, params: Any
  ) -> Outcome:
    gets, thing = command.chosen["get"], command.slots["craft"]["thing"]
    valid = gets | _possible(world)[thing]
    have = jnp.where(
      gets,
      world.have.at[command.slots["get"]["material"]].add(1),
      world.have.at[world.recipes[thing]].add(-1).at[len(_RAW) + thing].add(1),
    )
    have = jnp.where(valid, have, world.have)
    items = jnp.repeat(jnp.arange(len(have)), have, total_repeat_length=self.max_turns)
    reply = self.say("have", items=Items(items, have.sum()))
    return Outcome(
      world._replace(have=have),
      jnp.where(valid, reply, self.say("invalid")),
      success=have[len(_RAW) + world.goal] > 0,
      valid=valid,
    )

  def progress(self, world: Workshop, params: Any) -> jax.Array:
    """The share of the shortest plan's steps that the inventory has already done."""

    def steps(have: jax.Array) -> jax.Array:
      def expand(_: Any, needed: jax.Array) -> jax.Array:
        missing = (needed - have)[len(_RAW) :].clip(0) * (world.recipes[:, 0] >= 0)
        return wanted.at[world.recipes].add(missing[:, None])

      wanted = jnp.zeros_like(have).at[len(_RAW) + world.goal].set(1)
      needed = jax.lax.fori_loop(0, self.difficulty, expand, wanted)
      return (needed - have).clip(0).sum()

    return 1 - steps(world.have) / steps(0 * world.have)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The first missing part, depth first."""
    recipes = {
      x: parts for x, *parts in re.findall(r"(\w+) needs (\w+) (\w+)", seen[0])
    }
    held = ["", *re.findall(r"You have ([\w ]+)", " ".join(seen))][-1]
    have = collections.Counter(held.split())

    def step(item: str) -> str | None:
      if have[item]:
        have[item] -= 1
        return None
      if item in _RAW:
        return f"get {item}"
      return next(filter(None, map(step, reversed(recipes[item]))), f"craft {item}")

    return step(seen[0].split()[-1].rstrip(".")) or ""


def _possible(world: Workshop) -> jax.Array:
  """`[made]` bool, what can be crafted now."""
  return ((world.recipes >= 0) & (world.have[world.recipes] > 0)).all(1)
