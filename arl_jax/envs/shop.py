"""Search a generated shop, open a product, choose its options, and buy it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs import hashing, masks
from arl_jax.envs.base import MAX_TURNS, Outcome, TextEnv, check_test_share
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Integer, Items, Repeat, Template, Words

_KINDS = ("shirt", "coat", "hat", "scarf", "bag", "dress")
_MATERIALS = ("wool", "silk", "cotton", "linen")
_COLOURS = ("red", "blue", "green", "black", "white")
_SIZES = ("small", "medium", "large")
_OPTIONS = _COLOURS + _SIZES
_DEAREST = 9
_MAX_RESULTS = 9


class Catalogue(NamedTuple):
  """Each kind's products: `[kinds, difficulty]`, and zeros past those on sale.

  Attributes:
    material: int32.
    price: int32.
    offered: With a last axis of options, whether each can be chosen.
  """

  material: jax.Array
  price: jax.Array
  offered: jax.Array


class Visit(NamedTuple):
  """A request, and where the agent is. -1 stands for none.

  Attributes:
    catalogue: What is on sale.
    request: By name: `kind`, `material`, `budget`, `colour` and `size`.
    kind: What was searched for.
    item: The product that is open.
    picked: `[2]` int32, its colour and its size, as options.
  """

  catalogue: Catalogue
  request: dict[str, jax.Array]
  kind: jax.Array
  item: jax.Array
  picked: jax.Array


class Shop(TextEnv):
  """Buy the one product that matches a request, with the right options."""

  def __init__(self, difficulty: int = 3, max_turns: int = 8, test_share: float = 0.2):
    """A search finds `difficulty` products. Five turns are enough to succeed."""
    check_range("difficulty", difficulty, 1, _MAX_RESULTS)
    check_range("max_turns", max_turns, 5, MAX_TURNS)
    check_test_share(test_share)
    kind, material, option = Words(*_KINDS), Words(*_MATERIALS), Words(*_OPTIONS)
    price, number = Integer(1, _DEAREST), Integer(1, difficulty)
    line = Template(
      "{n} {material} for {price}", n=number, material=material, price=price
    )
    results = Repeat(line, difficulty, least=1, separator=", ")
    offered = Repeat(option, len(_OPTIONS), least=1)
    super().__init__(
      instructions="Search the shop, open a result, choose its options, and buy it.",
      task=Template(
        "Buy a {size} {colour} {material} {kind} for at most {budget}.",
        size=option,
        colour=option,
        material=material,
        kind=kind,
        budget=price,
      ),
      replies={
        "results": Template("Found: {results}.", results=results),
        "product": Template("Options: {offered}.", offered=offered),
        "done": "Done.",
      },
      commands={
        "search": Template("search {kind}", kind=kind),
        "open": Template("open {n}", n=number),
        "choose": Template("choose {option}", option=option),
        "buy": "buy",
      },
      tools=["search", "open"],
      max_turns=max_turns,
      difficulty=difficulty,
      test_share=test_share,
    )

  def start(self, key: jax.Array, params: Any) -> tuple[Visit, dict[str, Any]]:
    """Of each kind, one product fits; the rest have a wrong price or material."""
    keys, shape = jax.random.split(key, 7), (len(_KINDS), self.difficulty)
    low = jnp.array([0, 0, 2, 0, len(_COLOURS)])
    high = [len(_KINDS), len(_MATERIALS), _DEAREST, len(_COLOURS), len(_OPTIONS)]
    drawn = jax.random.randint(keys[0], low.shape, low, jnp.array(high))
    names = "kind", "material", "budget", "colour", "size"
    request = dict(zip(names, drawn, strict=True))
    _, material, budget, colour, size = drawn

    place = jnp.arange(self.difficulty)
    fits = place == jax.random.randint(keys[1], (len(_KINDS), 1), 0, params.difficulty)
    dear = ~fits & jax.random.bernoulli(keys[2], shape=shape)
    other = jax.random.randint(keys[3], shape, ~(fits | dear), len(_MATERIALS))
    alike = fits | (dear & jax.random.bernoulli(keys[4], shape=shape))
    price = jax.random.randint(
      keys[5], shape, 1 + dear * budget, 1 + jnp.where(dear, _DEAREST, budget)
    )
    offered = jax.random.bernoulli(keys[6], 0.3, (*shape, len(_OPTIONS)))
    offered = offered.at[..., jnp.array([colour, size])].set(True)
    live = place < params.difficulty
    catalogue = Catalogue(
      material=(material + other * ~alike) % len(_MATERIALS) * live,
      price=price * live,
      offered=offered & live[:, None],
    )
    none = jnp.int32(-1)
    return Visit(catalogue, request, none, none, jnp.full(2, none)), request

  def task_hash(self, world: Visit) -> jax.Array:
    by_place = jax.tree.map(lambda x: x.swapaxes(0, 1), world.catalogue)
    on_sale = hashing.of_live(by_place, world.catalogue.price[0] > 0)
    return hashing.of_tree((on_sale, world.request))

  def legal(self, world: Visit, params: Any) -> dict[str, Any]:
    _, price, offered = (x[world.kind] for x in world.catalogue)
    return {
      "open": {"n": (world.kind >= 0) & (price > 0)},
      "choose": {"option": (world.item >= 0) & offered[world.item]},
      "buy": world.item >= 0,
    }

  def act(self, key: jax.Array, world: Visit, command: Command, params: Any) -> Outcome:
    valid, slots = self.allows(world, command, params), command.slots
    does = {name: valid & chosen for name, chosen in command.chosen.items()}
    moves, option = [does["search"], does["open"]], slots["choose"]["option"]
    picks = does["choose"] & (jnp.arange(2) == (option >= len(_COLOURS)))
    world = world._replace(
      kind=jnp.where(does["search"], slots["search"]["kind"], world.kind),
      item=jnp.select(moves, [-1, slots["open"]["n"] - 1], world.item),
      picked=jnp.select([moves[0] | moves[1], picks], [-1, option], world.picked),
    )
    material, price, offered = (x[world.kind] for x in world.catalogue)
    lines = {"n": 1 + jnp.arange(self.difficulty), "material": material, "price": price}
    results = Items(lines, (price > 0).sum())
    reply = jnp.select(
      [~valid, *moves],
      [
        self.say("invalid"),
        self.say("results", results=results),
        self.say("product", offered=masks.listed(offered[world.item])),
      ],
      self.say("done"),
    )
    buys, match = does["buy"], self.progress(world, params)
    reward = {"match": buys * match}
    return Outcome(world, reply, buys & (match == 1), buys & (match < 1), reward, valid)

  def progress(self, world: Visit, params: Any) -> jax.Array:
    """What buying now would earn: a quarter for each wish met, if the kind is right."""
    material, price, _ = (x[world.kind, world.item] for x in world.catalogue)
    wish, (colour, size) = world.request, world.picked
    met = [material == wish["material"], price <= wish["budget"]]
    met += [colour == wish["colour"], size == wish["size"]]
    return jnp.array(met).mean() * (world.kind == wish["kind"]) * (world.item >= 0)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The five steps, opening the result of the right material and price."""
    size, colour, material, kind, *_, budget = seen[0].rstrip(".").split()[2:]
    found = re.findall(rf"(\d) {material} for (\d)", " ".join(seen[1:]))
    number = next((n for n, price in found if price <= budget), 1)
    steps = f"search {kind}", f"open {number}", f"choose {size}", f"choose {colour}"
    return next((step for step in steps if step not in said), "buy")
