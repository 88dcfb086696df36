"""Find a hidden code from counts of its right and misplaced colours."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.envs.base import Outcome, TextEnv, check_test_share
from arl_jax.errors import check_range
from arl_jax.text.grammar import Command
from arl_jax.text.templates import Integer, Items, Repeat, Template, Words

_COLOURS = ("red", "blue", "green", "pink", "black", "white", "gold", "brown")
_MAX_LENGTH = 5


class Secret(NamedTuple):
  """A code, and the guesses that are given with their feedback.

  Attributes:
    code: `[length]` int32.
    clues: `[clues, length]` int32.
    colours: How many colours are in use.
  """

  code: jax.Array
  clues: jax.Array
  colours: jax.Array


class Mastermind(TextEnv):
  """Guess a code of colours, told only how many are exact and how many near."""

  def __init__(
    self,
    difficulty: int = 3,
    length: int = 3,
    clues: int = 1,
    max_turns: int = 5,
    test_share: float = 0.2,
  ):
    """A code has `length` pegs in `difficulty + 1` colours, which may repeat.

    A task is a code together with `clues`: random wrong guesses and their feedback.
    """
    check_range("difficulty", difficulty, 1, len(_COLOURS) - 1)
    check_range("length", length, 3, _MAX_LENGTH)
    check_range("clues", clues, 0, 16)
    check_test_share(test_share)
    colour, count = Words(*_COLOURS[: difficulty + 1]), Integer(0, length)
    code = Repeat(colour, length)
    feedback = Template("{exact} exact, {near} near.", exact=count, near=count)
    clue = Template("{guess}: {feedback}", guess=code, feedback=feedback)
    slots: dict[str, Any] = {"colours": Repeat(colour, difficulty + 1, least=1)}
    slots |= {"clues": Repeat(clue, clues)} if clues else {}
    super().__init__(
      instructions=(
        "Guess my code. A colour in its right place is exact, and one in a wrong "
        "place is near."
      ),
      task=Template("Colours: {colours}." + " Tried {clues}" * (clues > 0), **slots),
      replies={"feedback": feedback},
      commands={"guess": Template("{code}", code=code)},
      max_turns=max_turns,
      difficulty=difficulty,
      test_share=test_share,
    )
    self.length, self.clues = length, clues

  def start(self, key: jax.Array, params: Any) -> tuple[Secret, dict[str, Any]]:
    colours = jnp.asarray(params.difficulty + 1)
    drawn = jax.random.randint(key, (1 + self.clues, self.length), 0, colours)
    code, clues = drawn[0], drawn[1:]
    clues = (clues + (clues == code).all(1, keepdims=True)) % colours
    in_use = Items(jnp.arange(self.difficulty + 1), colours)
    values: dict[str, Any] = {"colours": in_use}
    if self.clues:
      values["clues"] = {"guess": clues, "feedback": _feedback(jnp, code, clues)}
    return Secret(code, clues, colours), values

  def legal(self, world: Secret, params: Any) -> dict[str, Any]:
    return {"guess": {"code": jnp.arange(self.difficulty + 1) < world.colours}}

  def act(
    self, key: jax.Array, world: Secret, command: Command, params: Any
  ) -> Outcome:
    counts = _feedback(jnp, world.code, command.slots["guess"]["code"])
    reply = self.say("feedback", **counts)
    return Outcome(world, reply, success=counts["exact"] == self.length)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    """The first code, in the order of the colours, that fits all feedback."""
    lines = [seen[0], *map("{}: {}".format, said, seen[1:])]
    codes = _codes(len(seen[0].partition(".")[0].split()) - 1, self.length)
    pattern = rf"((?:\w+ ){{{self.length - 1}}}\w+): (\d) exact, (\d) near"
    for guess, exact, near in re.findall(pattern, "\n".join(lines)):
      counts = _feedback(np, codes, np.array([*map(_COLOURS.index, guess.split())]))
      codes = codes[(counts["exact"] == int(exact)) & (counts["near"] == int(near))]
    return " ".join(_COLOURS[i] for i in codes[0])


def _feedback(xp: Any, code: Any, guess: Any) -> dict[str, Any]:
  """The counts for codes and guesses that broadcast together. `xp` is np or jnp."""
  each = [(x[..., None] == xp.arange(len(_COLOURS))).sum(-2) for x in (code, guess)]
  exact = (code == guess).sum(-1)
  return {"exact": exact, "near": xp.minimum(*each).sum(-1) - exact}


@functools.cache
def _codes(colours: int, length: int) -> np.ndarray:
  return np.array(list(itertools.product(range(colours), repeat=length)))
