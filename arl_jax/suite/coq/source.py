"""Reads Coq source: its sentences, and the lemmas among them."""

import re
from collections.abc import Iterator, Sequence

from arl_jax.errors import UsageError
from arl_jax.hosted.base import Task

_KINDS = "Lemma|Theorem|Example|Fact|Remark|Corollary|Proposition"
LEMMA = re.compile(
  rf"(?:#\[[^]]*\]\s*|Local\s+|Global\s+)*(?:{_KINDS})\s+([\w']+)(.*)", re.S
)
"""A lemma's first sentence. The groups are its name and the rest."""

_OTHER = re.compile(
  r"#\[|(Definition|Fixpoint|Instance|Goal|Let|Program|Next|Local|Global|End)\b"
)
_END = re.compile(r"(Qed|Defined|Admitted|Abort)\b|Proof\s+(?!using\b|with\b)[^.\s]")
_BULLET = re.compile(r"-+|\++|\*+|(\d+\s*:\s*)?\{|\}")
_TOKEN = re.compile(r'\(\*|\*\)|"[^"]*"|\.+|\s+|\w+|.', re.S)


def sentences(source: str) -> list[str]:
  r"""The sentences, without comments. A bullet or a brace is one.

  >>> sentences('Check Nat.add. (* a. (* b *) *) - idtac "c. d".')
  ['Check Nat.add.', '-', 'idtac "c. d".']
  """
  found: list[str] = []
  words: list[str] = []
  at = depth = 0
  while at < len(source):
    bullet = None if words or depth else _BULLET.match(source, at)
    match = bullet or _TOKEN.match(source, at)
    assert match
    word, at = match[0], match.end()
    if word == "(*":
      depth += 1
    elif depth:
      depth -= word == "*)"
      words += " " if words and not depth else ""
    elif words or not word.isspace():
      words.append(word)
      if bullet or (word in (".", "...") and not source[at : at + 1].strip()):
        found.append("".join(words))
        words = []
  if depth:
    raise UsageError("A comment is never closed. End it with *).")
  if words:
    raise UsageError(f"{''.join(words)[:60]!r} does not end. Add a full stop.")
  return found


def tactics(proof: Sequence[str]) -> list[str]:
  """The tactics among a proof's sentences; none if it was left unfinished."""
  if any(re.match(r"(Admitted|Abort)\b", x) for x in proof):
    return []
  frame = re.compile(r"(Proof|Qed|Defined|Unshelve)\b")
  kept = [x for x in proof if not frame.match(x) and not _BULLET.fullmatch(x)]
  return [" ".join(x.removesuffix(".").split()) for x in kept]


def lemmas(source: str) -> Iterator[Task]:
  """A task for each lemma that is not aborted. Earlier sentences are its preamble."""
  found = sentences(source)
  start = None

  def task(start: int, end: int) -> Task:
    proof = tactics(found[start + 1 : end])
    return {"preamble": found[:start], "statement": found[start], "proof": proof}

  for i, sentence in enumerate(found):
    if LEMMA.match(sentence):
      start = i
    elif start is not None and _END.match(sentence):
      if not sentence.startswith("Abort"):
        yield task(start, i + 1)
      start = None
    elif _OTHER.match(sentence):
      start = None
  if start is not None and ":=" not in found[start]:
    yield task(start, start)
