"""Arithmetic with tools that cost and sometimes fail. Easy items need no tool."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.envs import hashing
from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Integer, Template, Words

_TOOLS = {"times": "multiply", "divided by": "divide"}
# The least and the greatest value of each factor, by difficulty.
_FACTORS = (((11, 2), (99, 9)), ((11, 11), (99, 99)), ((101, 11), (999, 99)))
_EASY = (1, 10)


class Sum(NamedTuple):
  """A question: `left` times `right`, or divided by it."""

  left: jax.Array
  divides: jax.Array
  right: jax.Array


class Calculator(TextEnv):
  """Answer a product or a quotient, calling a tool only where that is worth it."""

  def __init__(
    self,
    difficulty: int = 2,
    easy_share: float = 0.3,
    price: float = 0.05,
    error_rate: float = 0.1,
    max_turns: int = 4,
    test_share: float = 0.2,
    tools: bool = True,
  ):
    """Declares the environment.

    Args:
      difficulty: The factors' digits: 1 for 2 x 1, 2 for 2 x 2, and 3 for 3 x 2.
      easy_share: The probability that the second number is 1 or 10.
      price: The penalty for each tool call.
      error_rate: The probability that a tool call fails.
      tools: If false there is one turn, and the agent must work the answer out.
    """
    check_range("difficulty", difficulty, 1, len(_FACTORS))
    check_range("easy_share", easy_share, 0, 1)
    check_range("price", price, 0, 1)
    check_range("error_rate", error_rate, 0, 1)
    check_test_share(test_share)
    first, second = _FACTORS[difficulty - 1][1]
    second = max(second, *_EASY)
    number, by = Integer(0, first * second), Integer(1, second)
    calls = {
      "multiply": Template("multiply {a} {b}", a=Integer(0, first), b=by),
      "divide": Template("divide {a} {b}", a=number, b=by),
    }
    costs = " Each use of multiply or divide costs you."
    super().__init__(
      instructions="Answer the question." + costs * tools,
      task=Template("What is {a} {op} {b}?", a=number, op=Words(*_TOOLS), b=by),
      replies={
        "result": Template("It is {n}.", n=number),
        "error": "Error. Try again.",
        "verdict": Template("{verdict}.", verdict=Words("Wrong", "Right")),
      },
      commands=(calls if tools else {}) | {"answer": Template("answer {n}", n=number)},
      tools=[*calls] * tools,
      max_turns=max_turns if tools else 1,
      difficulty=difficulty,
      test_share=test_share,
    )
    self.easy_share, self.price, self.error_rate = easy_share, price, error_rate

  def start(self, key: jax.Array, params: Any) -> tuple[Sum, dict[str, Any]]:
    keys = jax.random.split(key, 3)
    low, high = jnp.array(_FACTORS)[params.difficulty - 1]
    a, b = jax.random.randint(keys[0], (2,), low, high + 1)
    chances = jnp.array([self.easy_share, 0.5])
    easy, divides = jax.random.uniform(keys[1], (2,)) < chances
    b = jnp.where(easy, jax.random.choice(keys[2], jnp.array(_EASY)), b)
    world = Sum(jnp.where(divides, a * b, a), divides, b)
    return world, {"a": world.left, "op": divides, "b": b}

  def task_hash(self, world: Sum) -> jax.Array:
    """Questions with the same two factors share a split, as one leaks the other."""
    factor = jnp.where(world.divides, _value(world), world.left)
    return hashing.of_tree(jnp.sort(jnp.array([factor, world.right])))

  def act(self, key: jax.Array, world: Sum, command: Command, params: Any) -> Outcome:
    chosen, slots = command
    answers = chosen["answer"]
    right = slots["answer"]["n"] == _value(world)
    if not self.tools:
      return Outcome(world, self.say("verdict", verdict=right), right, ~right)
    a, b = (
      jnp.where(chosen["divide"], slots["divide"][x], slots["multiply"][x])
      for x in "ab"
    )
    reply = jnp.select(
      [answers, jax.random.uniform(key) < self.error_rate],
      [self.say("verdict", verdict=right), self.say("error")],
      self.say("result", n=_value(Sum(a, chosen["divide"], b))),
    )
    reward = {"success": answers & right, "price": -self.price * ~answers}
    return Outcome(world, reply, answers & right, answers & ~right, reward)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """Answers an easy item at once, and otherwise calls until it has a result."""
    a, op, b = _question(seen)
    if b in _EASY or not self.tools:
      return f"answer {a * b if op == 'times' else a // b}"
    return self.with_tool(seen)

  def with_tool(self, seen: Sequence[str]) -> str:
    """The next command of an agent that works nothing out itself."""
    a, op, b = _question(seen)
    if result := re.fullmatch(r"It is (\d+)\.", seen[-1]):
      return f"answer {result[1]}"
    return f"{_TOOLS[op]} {a} {b}"


def _question(seen: Sequence[str]) -> tuple[int, str, int]:
  ((a, op, b),) = re.findall(r"(\d+) (\D+) (\d+)", seen[0])
  return int(a), op, int(b)


def _value(x: Sum) -> jax.Array:
  return jnp.where(x.divides, x.left // x.right, x.left * x.right)
