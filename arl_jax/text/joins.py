"""Checks that phrases which are encoded apart join up as the whole text would."""

import random

from arl_jax.errors import UsageError
from arl_jax.text.chat import Chat
from arl_jax.text.script import OPENING, Script

_CHECKED_SAMPLES = 32


def check(script: Script, chat: Chat, preface: str, head: list[int]) -> None:
  """Compares seeded random sentences, in their frames, with the tokenizer."""
  book, vocabulary, rng = script.phrasebook, chat.vocabulary, random.Random(0)
  close = vocabulary.encode(chat.close, markup=True)

  def tokens(phrases: list[str], lead: str = "") -> list[int]:
    texts = [lead + phrases[0], *phrases[1:]]
    return [i for text in texts for i in vocabulary.encode(text)] + close

  def sample(name: str, tail: str = "") -> list[str]:
    template = book.templates[name]
    return template.phrases(template.sample(rng), "", tail) or [""]

  for _ in range(_CHECKED_SAMPLES):
    first = sample(rng.choice(script.tasks), "\n" * script.has_opening)
    first += sample(OPENING) if script.has_opening else []
    whole = chat.head + preface + "".join(first) + chat.close
    _compare(first, head + tokens(first), vocabulary.encode_start(whole))
    for name in script.replies:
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
