"""Joins an environment's script to a tokenizer: phrase ids in, framed tokens out."""

import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.errors import UsageError
from arl_jax.text.chat import Chat
from arl_jax.text.ragged import Ragged
from arl_jax.text.script import OPENING, Script

_CHECKED_SAMPLES = 32


class Span(NamedTuple):
  """Tokens padded on the right: `ids` is `[..., size]`, `length` is `[...]`."""

  ids: jax.Array
  length: jax.Array


class _Frame(NamedTuple):
  """The token table for one kind of message, and the message's maximum length."""

  table: Ragged
  size: int


class Binding:
  """Turns an environment's observations into tokens, inside a compiled program.

  A context is the `prefix`, which a group shares, then the `opening`, and then replies
  and `observation`s in turn. `prefix_size`, `opening_size` and `observation_size` are
  the most tokens in each, with its chat framing. `close` is the tokens that end every
  observation.
  """

  def __init__(
    self,
    script: Script,
    chat: Chat,
    note: str = "",
    *,
    unshared: bool = False,
    seated: bool = False,
  ):
    """Builds the tables, and checks them against the tokenizer's own encoding.

    Args:
      note: A line for the first message, on how to answer.
      unshared: Keeps all of `close` in the opening, so that an image can precede it.
      seated: Whether several agents play.
    """
    self.chat, self._script, self._preface = chat, script, script.preface(note)
    vocabulary = chat.vocabulary
    vocabulary.check_plain(self._preface, "the environment's instructions and commands")
    self._phrases = [vocabulary.encode(text) for text in script.phrasebook.phrases]
    head = vocabulary.encode_start(chat.head + self._preface)
    self.close = close = vocabulary.encode(chat.close, markup=True)
    # As much as possible goes into the prefix, but a row needs one token of its own,
    # whose output gives the first sampled token.
    shared = 0 if script.has_opening or unshared else len(close) - 1
    self._prefix = self._frame(list(script.tasks), head, "", close[:shared])
    # A seat that does not move first has a reply for its opening.
    openings = [OPENING] * script.has_opening + [*script.replies] * seated
    self._opening = self._frame(openings, [], "", close[shared:])
    self._reply = self._frame(
      list(script.replies), chat.between, chat.message_lead, close, stacked=True
    )
    self.prefix_size, self.opening_size = self._prefix.size, self._opening.size
    self.observation_size = self._reply.size
    self._check(head)

  def prefix(self, phrases: jax.Array) -> Span:
    """The context up to and including the task."""
    return self._write(self._prefix, phrases)

  def opening(self, phrases: jax.Array) -> Span:
    """The rest of the first message, up to where the model starts writing."""
    return self._write(self._opening, phrases)

  def observation(self, phrases: jax.Array) -> Span:
    """All that lies between one reply's stop token and the next reply."""
    return self._write(self._reply, phrases)

  def _frame(
    self,
    names: list[str],
    before: list[int],
    lead: str,
    after: list[int],
    stacked: bool = False,
  ) -> _Frame:
    book = self._script.phrasebook
    first = self._phrases
    if lead:
      first = [self.chat.vocabulary.encode(lead + text) for text in book.phrases]
    leading, later = ([*map(len, table)] for table in (first, self._phrases))
    length = functools.partial(book.longest, first=leading, rest=later)
    longest = max([stacked * book.of_stack(length), *map(length, names)])
    table = Ragged([*self._phrases, *first, before, after])
    return _Frame(table, len(before) + longest + len(after))

  def _write(self, frame: _Frame, phrases: jax.Array) -> Span:
    count = len(self._phrases)
    before, after = np.array([2 * count]), np.array([2 * count + 1])
    ids = jnp.concatenate([before, phrases[:1] + count, phrases[1:], after])
    tokens, length = frame.table.join(ids, frame.size, fill=0)
    return Span(tokens, jnp.minimum(length, frame.size))

  def _check(self, head: list[int]) -> None:
    """Compares seeded random sentences, in their frames, with the tokenizer."""
    book, chat, rng = self._script.phrasebook, self.chat, random.Random(0)
    vocabulary = chat.vocabulary

    def tokens(phrases: list[str], lead: str = "") -> list[int]:
      texts = [lead + phrases[0], *phrases[1:]]
      return [i for text in texts for i in vocabulary.encode(text)] + self.close

    def sample(name: str, tail: str = "") -> list[str]:
      template = book.templates[name]
      return template.phrases(template.sample(rng), "", tail) or [""]

    for _ in range(_CHECKED_SAMPLES):
      first = sample(rng.choice(self._script.tasks), "\n" * self._script.has_opening)
      first += sample(OPENING) if self._script.has_opening else []
      whole = chat.head + self._preface + "".join(first) + chat.close
      _compare(first, head + tokens(first), vocabulary.encode_start(whole))
      for name in self._script.replies:
        reply = sample(name)
        joined = chat.end_of_turn + chat.between + tokens(reply, chat.message_lead)
        whole = chat.joint + "".join(reply) + chat.close
        _compare(reply, joined, vocabulary.encode(whole, markup=True))


def _compare(phrases: list[str], joined: list[int], whole: list[int]) -> None:
  if joined != whole:
    raise UsageError(
      f"This tokenizer encodes the phrases {phrases} differently apart than together. "
      "In the environment's templates, put a space before each slot and between "
      "repeated items, no blank at the start or end, and no special token."
    )
