"""Answer a question of several hops, by searching a generated knowledge base."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs import hashing
from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.envs.people import NAMES
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Items, Repeat, Template, Words

_RELATIONS = ("friend", "boss", "teacher", "doctor", "neighbour", "coach")
_MAX_HOPS = 16
_SPARE_TURNS = 2


class Enquiry(NamedTuple):
  """A knowledge base and a question.

  Attributes:
    facts: `[people, relations]` int32, who each person's friend, boss and so on is.
    chain: `[difficulty]` int32, the relations to follow, in order; then -1.
    person: Where the searches so far have led along the chain.
    followed: How many of the chain's links have been followed.
  """

  facts: jax.Array
  chain: jax.Array
  person: jax.Array
  followed: jax.Array


class Lookup(TextEnv):
  """Follow a chain of relations between people, one search a hop."""

  def __init__(
    self,
    difficulty: int = 2,
    people: int = 16,
    relations: int = 3,
    test_share: float = 0.2,
  ):
    """A question has `difficulty` hops, among `people` with `relations` each."""
    check_range("difficulty", difficulty, 1, _MAX_HOPS)
    check_range("people", people, 4, len(NAMES))
    check_range("relations", relations, 2, len(_RELATIONS))
    check_test_share(test_share)
    name, relation = Words(*NAMES[:people]), Words(*_RELATIONS[:relations])
    chain = Repeat(relation, difficulty, least=1, separator=" of the ")
    fact = Template("{relation} {name}", relation=relation, name=name)
    super().__init__(
      instructions="Search for people to read about them, then answer.",
      task=Template("Who is the {chain} of {name}?", chain=chain, name=name),
      replies={
        "entry": Template(
          "{name}: {facts}.", name=name, facts=Repeat(fact, relations, separator=", ")
        ),
        "verdict": Template("{verdict}.", verdict=Words("Wrong", "Right")),
      },
      commands={x: Template(x + " {name}", name=name) for x in ("search", "answer")},
      tools=["search"],
      max_turns=difficulty + 1 + _SPARE_TURNS,
      difficulty=difficulty,
      test_share=test_share,
    )
    self.people, self.relations = people, relations

  def start(self, key: jax.Array, params: Any) -> tuple[Enquiry, dict[str, Any]]:
    keys, people = jax.random.split(key, 3), self.people
    others = jax.random.randint(keys[0], (people, self.relations), 1, people)
    facts = (jnp.arange(people)[:, None] + others) % people
    place, hops = jnp.arange(self.difficulty), params.difficulty
    chain = jax.random.randint(keys[1], place.shape, 0, self.relations)
    person = jax.random.randint(keys[2], (), 0, people)
    world = Enquiry(facts, jnp.where(place < hops, chain, -1), person, jnp.int32(0))
    # English names the last hop first.
    spoken = Items(chain[hops - 1 - place], hops)
    return world, {"chain": spoken, "name": person}

  def task_hash(self, world: Enquiry) -> jax.Array:
    chain = hashing.of_live(world.chain, world.chain >= 0)
    return hashing.of_tree(world._replace(chain=chain))

  def act(
    self, key: jax.Array, world: Enquiry, command: Command, params: Any
  ) -> Outcome:
    answers, name = command.chosen["answer"], command.slots["search"]["name"]
    end = jax.lax.fori_loop(0, self.difficulty, lambda _, x: _follow(x, True), world)
    right = command.slots["answer"]["name"] == end.person
    facts = {"relation": jnp.arange(self.relations), "name": world.facts[name]}
    reply = jnp.where(
      answers,
      self.say("verdict", verdict=right),
      self.say("entry", name=name, facts=facts),
    )
    world = _follow(world, ~answers & (name == world.person))
    return Outcome(world, reply, success=answers & right, failure=answers & ~right)

  def progress(self, world: Enquiry, params: Any) -> jax.Array:
    return world.followed / (world.chain >= 0).sum()

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """Searches at every hop, also for a person whom it has read about before."""
    *chain, person = re.findall(r"(\w+)(?: of|\?)", seen[0])
    for entry in seen[1:]:
      if chain and entry.startswith(f"{person}:"):
        person = re.findall(chain.pop() + r" (\w+)", entry)[0]
    return f"{'search' if chain else 'answer'} {person}"


def _follow(world: Enquiry, wanted: Any) -> Enquiry:
  """One link further along the chain, if `wanted` and there is one."""
  relation = world.chain.at[world.followed].get(mode="fill", fill_value=-1)
  moves = wanted & (relation >= 0)
  person = jnp.where(moves, world.facts[world.person, relation], world.person)
  return world._replace(person=person, followed=world.followed + moves)
