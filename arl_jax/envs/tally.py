"""A sum that is easy at a glance when short, and needs working out when long."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.envs import hashing
from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Integer, Items, Repeat, Template, Words


class Tally(TextEnv):
  """Give the remainder of a sum of digits. The world is the digits, and then -1s."""

  def __init__(
    self, difficulty: int = 6, fewest: int = 2, base: int = 7, test_share: float = 0.2
  ):
    """A sum has `fewest` to `difficulty` digits, each below the divisor `base`."""
    check_range("difficulty", difficulty, 1, 100)
    check_range("fewest", fewest, 1, 100)
    check_range("base", base, 4, 10)
    check_test_share(test_share)
    digit = Integer(0, base - 1)
    super().__init__(
      instructions=f"Add the numbers, and give the remainder on division by {base}.",
      task=Template("Add {digits}.", digits=Repeat(digit, difficulty, least=1)),
      replies={"verdict": Template("{verdict}.", verdict=Words("Wrong", "Right"))},
      commands={"answer": Template("{n}", n=digit)},
      max_turns=1,
      difficulty=difficulty,
      test_share=test_share,
    )
    self.fewest, self.base = fewest, base

  def start(self, key: jax.Array, params: Any) -> tuple[jax.Array, dict[str, Any]]:
    keys, most = jax.random.split(key), params.difficulty
    count = jax.random.randint(keys[0], (), jnp.minimum(self.fewest, most), most + 1)
    digits = jax.random.randint(keys[1], (self.difficulty,), 0, self.base)
    world = jnp.where(jnp.arange(self.difficulty) < count, digits, -1)
    return world, {"digits": Items(digits, count)}

  def task_hash(self, world: jax.Array) -> jax.Array:
    return hashing.of_tree(hashing.of_live(world, world >= 0))

  def act(self, key: jax.Array, world: Any, command: Command, params: Any) -> Outcome:
    right = command.slots["answer"]["n"] == world.clip(0).sum() % self.base
    return Outcome(world, self.say("verdict", verdict=right), right, ~right)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The remainder."""
    return self.expert_thought(seen, said).split()[-1]

  def expert_thought(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The remainder after each digit."""
    sums = itertools.accumulate(map(int, re.findall(r"\d", seen[0])))
    return "".join(f" {x % self.base}" for x in sums)
