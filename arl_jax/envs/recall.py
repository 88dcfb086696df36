"""Facts arrive one a turn among distractors, some are overwritten, questions follow."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs import hashing
from arl_jax.envs.base import MAX_TURNS, Outcome, TextEnv, check_test_share
from arl_jax.envs.people import NAMES
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Template, Words

_CITIES = ("Rome", "Paris", "Oslo", "Cairo", "Lima", "Tokyo", "Delhi", "Sydney")
_SPARE_TURNS = 2


class Story(NamedTuple):
  """What is told, and what is asked.

  Attributes:
    told: `[difficulty, 3]` int32: person, whether it is a fact, and city; then -1.
    asked: `[questions]` int32, the people asked about.
    at: The statement or question that is being shown.
  """

  told: jax.Array
  asked: jax.Array
  at: jax.Array


class Recall(TextEnv):
  """Remember where each person last moved to, and say so when asked."""

  def __init__(
    self,
    difficulty: int = 6,
    people: int = 4,
    questions: int = 2,
    distractor_share: float = 0.3,
    test_share: float = 0.2,
    askable: int = 0,
  ):
    """Declares the environment.

    Args:
      difficulty: The number of statements before the questions.
      people: The number of people. With fewer, more facts are overwritten.
      questions: The number of questions, which must all be answered right.
      distractor_share: The probability that a later statement is not a fact.
      askable: Unknown to the agent, only this many people are asked about; 0 for all.
    """
    check_range("people", people, 2, len(NAMES))
    check_range("questions", questions, 1, people)
    check_range("difficulty", difficulty, 1, MAX_TURNS // 2)
    check_range("distractor_share", distractor_share, 0, 1)
    check_range("askable", askable, 0, people)
    check_test_share(test_share)
    name, city = Words(*NAMES[:people]), Words(*_CITIES)
    statement = Template(
      "{name} {verb} {city}.", name=name, verb=Words("likes", "moves to"), city=city
    )
    super().__init__(
      instructions="Say ok to each statement. Then I ask where people are now.",
      task=statement,
      replies={
        "statement": statement,
        "question": Template("Where is {name}?", name=name),
        "verdict": Template("{verdict}.", verdict=Words("Wrong", "Right")),
      },
      commands={"ok": "ok", "answer": Template("in {city}", city=city)},
      max_turns=difficulty + questions + _SPARE_TURNS,
      difficulty=difficulty,
      test_share=test_share,
    )
    self.people, self.questions = people, questions
    self.distractor_share, self.askable = distractor_share, askable or people

  def start(self, key: jax.Array, params: Any) -> tuple[Story, dict[str, Any]]:
    keys, place = jax.random.split(key, 4), jnp.arange(self.difficulty)
    person = jax.random.randint(keys[0], place.shape, 0, self.people)
    # The first statement is a fact about someone who can be asked about.
    person = person.at[0].set(person[0] % self.askable)
    drawn = jax.random.uniform(keys[1], place.shape)
    fact = drawn >= self.distractor_share * (place > 0)
    city = jax.random.randint(keys[2], place.shape, 0, len(_CITIES))
    live = place < params.difficulty
    told = jnp.where(live[:, None], jnp.stack([person, fact, city], 1), -1)
    # Nobody is asked about twice while someone else's city is known.
    askable = fact & live & (person < self.askable)
    known = jnp.zeros(self.people, bool).at[person].max(askable)
    order = jnp.argsort(jax.random.uniform(keys[3], known.shape) - known)
    asked = order[jnp.arange(self.questions) % known.sum()]
    return Story(told, asked, jnp.int32(0)), _statement(told[0])

  def task_hash(self, world: Story) -> jax.Array:
    return hashing.of_tree(hashing.of_live(world.told, world.told[:, 0] >= 0))

  def legal(self, world: Story, params: Any) -> dict[str, Any]:
    asking = _question(world) >= 0
    return {"ok": ~asking, "answer": asking}

  def act(self, key: jax.Array, world: Story, command: Command, params: Any) -> Outcome:
    number = _question(world)
    valid = command.chosen["answer"] == (number >= 0)
    person, fact, city = world.told.T
    about = (person == world.asked[number]) & (fact == 1)
    truth = city[jnp.max(about * jnp.arange(len(city)))]
    wrong = valid & (number >= 0) & (command.slots["answer"]["city"] != truth)
    world = world._replace(at=world.at + valid)
    number = _question(world)
    done = number == self.questions
    reply = jnp.select(
      [wrong | done, number >= 0],
      [
        self.say("verdict", verdict=~wrong),
        self.say("question", name=world.asked[number]),
      ],
      self.say("statement", **_statement(world.told[world.at])),
    )
    return Outcome(world, reply, success=done & ~wrong, failure=wrong, valid=valid)

  def progress(self, world: Story, params: Any) -> jax.Array:
    return _question(world).clip(0) / self.questions

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The city of the last fact about that person."""
    if not (asked := re.fullmatch(r"Where is (\w+)\?", seen[-1])):
      return "ok"
    return "in " + re.findall(asked[1] + r" moves to (\w+)", " ".join(seen))[-1]

  def expert_thought(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """Each person's city so far, in the order of their names."""
    known = dict(re.findall(r"(\w+) moves to (\w+)", " ".join(seen)))
    return "".join(f" {known.get(name, '?')}" for name in NAMES[: self.people])


def _statement(told: jax.Array) -> dict[str, jax.Array]:
  return dict(zip(("name", "verb", "city"), told, strict=True))


def _question(world: Story) -> jax.Array:
  """The number of the question being shown; negative during the statements."""
  return world.at - (world.told[:, 0] >= 0).sum()
