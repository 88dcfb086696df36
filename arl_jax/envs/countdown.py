"""Reach a target from given numbers, one exact operation a turn."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs import hashing, masks
from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Integer, Items, Repeat, Template, Words

_SIGNS = "+-*/"
_LIMIT = 999
_MAX_STEPS = 5


class Puzzle(NamedTuple):
  """A puzzle, with its numbers in descending order and padded with 0.

  Attributes:
    given: `[difficulty + 1]` int32.
    left: Like `given`, what this attempt has still to combine.
    target: int32.
  """

  given: jax.Array
  left: jax.Array
  target: jax.Array


class Countdown(TextEnv):
  """Combine all the numbers, two at a time, so that the target is what is left."""

  def __init__(
    self,
    difficulty: int = 2,
    largest: int = 9,
    attempts: int = 2,
    test_share: float = 0.2,
  ):
    """A puzzle has `difficulty + 1` numbers, each at most `largest`.

    The turn limit is enough for `attempts` whole tries.
    """
    check_range("difficulty", difficulty, 1, _MAX_STEPS)
    check_range("largest", largest, 5, 100)
    check_range("attempts", attempts, 1, 100)
    check_test_share(test_share)
    number = Integer(1, _LIMIT)
    puzzle = Template(
      "Make {target} from {numbers}.",
      target=number,
      numbers=Repeat(number, difficulty + 1, least=1),
    )
    super().__init__(
      instructions=(
        "Each turn, replace two numbers by their sum, difference, product or quotient, "
        "a positive whole number. The last one left must be the target."
      ),
      task=puzzle,
      replies={
        "puzzle": puzzle,
        "missed": Template("No, {n}. Again: {puzzle}", n=number, puzzle=puzzle),
        "solved": "Right.",
      },
      commands={
        "combine": Template("{a} {op} {b}", a=number, op=Words(*_SIGNS), b=number)
      },
      max_turns=attempts * difficulty,
      difficulty=difficulty,
      test_share=test_share,
    )
    self.largest, given = largest, Integer(1, largest)
    step = Template("{op} {n}", op=Words(*_SIGNS), n=given)
    self.proposal = Template(
      "from {first} {steps}", first=given, steps=Repeat(step, difficulty, least=1)
    )

  def start(self, key: jax.Array, params: Any) -> tuple[Puzzle, dict[str, Any]]:
    """The target is what random steps make of the numbers."""
    first, key = jax.random.split(key)
    place = jnp.arange(self.difficulty + 1)
    given = jax.random.randint(first, place.shape, 1, self.largest + 1)
    given = _falling(given * (place <= params.difficulty))

    def step(left: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
      results, possible = _results(left[:, None], left)
      possible &= place[:, None] < place
      op, i, j = jnp.unravel_index(masks.draw(key, possible), possible.shape)
      merged = _falling(left.at[i].set(results[op, i, j]).at[j].set(0))
      return jnp.where(possible.any(), merged, left), None

    left, _ = jax.lax.scan(step, given, jax.random.split(key, self.difficulty))
    world = Puzzle(given, given, left[0])
    return world, _shown(world)

  def propose(self, values: Any, params: Any) -> tuple[Puzzle, dict[str, Any], Any]:
    """The target is what the proposed steps make, taken from left to right."""
    steps, count = values["steps"], self.difficulty
    steps, count = steps if isinstance(steps, Items) else (steps, count)
    target, sound = values["first"], jnp.array(True)
    for i in range(self.difficulty):
      result, possible = (x[steps["op"][i]] for x in _results(target, steps["n"][i]))
      target = jnp.where(i < count, result, target)
      sound &= possible | (i >= count)
    numbers = steps["n"] * (jnp.arange(self.difficulty) < count)
    given = _falling(jnp.append(numbers, values["first"]))
    world = Puzzle(given, given, target)
    return world, _shown(world), sound

  def task_hash(self, world: Puzzle) -> jax.Array:
    numbers = hashing.of_live(world.given, world.given > 0)
    return hashing.of_tree((numbers, world.target))

  def legal(self, world: Puzzle, params: Any) -> dict[str, Any]:
    there = (jnp.arange(1, _LIMIT + 1)[:, None] == world.left).any(1)
    return {"combine": {"a": there, "b": there}}

  def act(
    self, key: jax.Array, world: Puzzle, command: Command, params: Any
  ) -> Outcome:
    a, op, b = (command.slots["combine"][x] for x in ("a", "op", "b"))
    result, possible = (x[op] for x in _results(a, b))
    i = jnp.argmax(world.left == a)
    rest = world.left.at[i].set(0)
    j = jnp.argmax(rest == b)
    valid = possible & (world.left[i] == a) & (rest[j] == b)
    left = jnp.where(valid, _falling(rest.at[j].set(result)), world.left)
    last = left[1] == 0
    solved = last & (result == world.target)
    world = world._replace(left=jnp.where(last & ~solved, world.given, left))
    reply = jnp.select(
      [~valid, solved, last],
      [
        self.say("invalid"),
        self.say("solved"),
        self.say("missed", n=result, puzzle=_shown(world)),
      ],
      self.say("puzzle", **_shown(world)),
    )
    return Outcome(world, reply, success=solved, valid=valid)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The first step of a solution, by exhaustive search."""
    shown = re.findall(r"Make (\d+) from ([\d ]+)", " ".join(seen))[-1]
    a, b, *_ = numbers = tuple(map(int, shown[1].split()))
    return _solve(int(shown[0]), numbers) or f"{a} + {b}"


def _results(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
  """For each sign, on a new first axis: the result, and whether it is allowed."""
  exact = a % b.clip(1) == 0
  results = jnp.stack([a + b, a - b, a * b, exact * (a // b.clip(1))])
  return results, (a > 0) & (b > 0) & (results > 0) & (results <= _LIMIT)


def _falling(numbers: jax.Array) -> jax.Array:
  return jnp.sort(numbers, descending=True)


def _shown(world: Puzzle) -> dict[str, Any]:
  return {"target": world.target, "numbers": Items(world.left, (world.left > 0).sum())}


@functools.lru_cache(maxsize=2**16)
def _solve(target: int, numbers: tuple[int, ...]) -> str | None:
  for i, j in itertools.combinations(range(len(numbers)), 2):
    a, b = numbers[i], numbers[j]
    rest = numbers[:i] + numbers[i + 1 : j] + numbers[j + 1 :]
    results = a + b, a - b, a * b, 0 if a % b else a // b
    for sign, n in zip(_SIGNS, results, strict=True):
      left = tuple(sorted((n, *rest), reverse=True))
      if 0 < n <= _LIMIT and (left == (target,) or _solve(target, left)):
        return f"{a} {sign} {b}"
  return None
