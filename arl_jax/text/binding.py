"""Joins an environment's script to a tokenizer: phrase ids in, framed tokens out."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.text import joins
from arl_jax.text.chat import Chat
from arl_jax.text.ragged import Ragged
from arl_jax.text.script import OPENING, Script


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
    joins.check(script, chat, self._preface, head)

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
