"""Compares short answers as SQuAD and HotpotQA do."""

import collections
import re
import string
import unicodedata
from collections.abc import Sequence

Answers = str | float | Sequence[str]

# A minus sign and a decimal point are kept, or -1.5 would be the same answer as 15.
_PUNCTUATION = re.compile(
  rf"((?<!\S)-(?=\d)|(?<=\d)\.(?=\d))|[{re.escape(string.punctuation)}]"
)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])


def exact_match(response: str, answer: Answers) -> bool:
  """Whether the response equals the answer, ignoring case, punctuation and articles.

  `answer` may be a list, of which any one may match.

  >>> exact_match("the Eiffel Tower.", "Eiffel tower")
  True
  """
  predicted = _words(response)
  return bool(predicted) and any(predicted == _words(x) for x in _each(answer))


def f1(response: str, answer: Answers) -> float:
  """The F1 score, from 0 to 1, of the words that `exact_match` compares.

  Yes and no get no partial credit. With a list of answers, the best score counts.

  >>> f1("Barack Hussein Obama", "Barack Obama")
  0.8
  """
  predicted = _words(response)
  return max((_overlap(predicted, _words(x)) for x in _each(answer)), default=0.0)


def _overlap(predicted: list[str], gold: list[str]) -> float:
  if predicted != gold and (predicted in _ALL_OR_NOTHING or gold in _ALL_OR_NOTHING):
    return 0.0
  shared = (collections.Counter(predicted) & collections.Counter(gold)).total()
  return 2 * shared / (len(predicted) + len(gold)) if shared else 0.0


def _each(answer: Answers) -> list[str]:
  return [str(x) for x in answer] if isinstance(answer, list | tuple) else [str(answer)]


def _words(text: str) -> list[str]:
  text = unicodedata.normalize("NFC", text).lower()
  bare = _PUNCTUATION.sub(r"\1", text)
  # Answers such as "A" and "!!!" must not all become the empty one.
  return _ARTICLES.sub(" ", bare).split() or bare.split() or text.split()
