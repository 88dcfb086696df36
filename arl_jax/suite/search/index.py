"""A BM25 index of paragraphs: built once, and memory-mapped by every worker."""

import functools
import hashlib
import importlib
import json
import logging
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from arl_jax.errors import InfrastructureError, UsageError

# Increment this when the tokenization or the weighting changes.
_VERSION = 1
# A query is mostly a name, and should find that page before those that mention it.
_TITLE_WEIGHT = 3


class Paragraph(NamedTuple):
  title: str
  text: str


def build_index(paragraphs: Sequence[Paragraph], parent: str) -> str:
  """The folder of these paragraphs' index, made under `parent` if it is new."""
  digest = hashlib.sha256(f"{_VERSION} {_bm25s().__version__}".encode())
  for paragraph in paragraphs:
    digest.update(json.dumps(paragraph).encode())
  folder = pathlib.Path(parent).expanduser().resolve() / digest.hexdigest()[:20]
  try:
    if not folder.is_dir():
      folder.parent.mkdir(parents=True, exist_ok=True)
      with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        _save(paragraphs, draft := os.path.join(scratch, "index"))
        os.rename(draft, folder)
  except OSError as error:
    if not os.path.isdir(folder):  # Another run may have been quicker.
      raise UsageError(
        f"Cannot write an index in {parent}: {error.strerror}. Name another folder in "
        "the option index_dir."
      ) from None
  return str(folder)


class Index:
  """Searches the index in a folder that `build_index` gave."""

  def __init__(self, folder: str) -> None:
    try:
      self._bm25 = _bm25s().BM25.load(
        folder, mmap=True, load_corpus=True, show_progress=False
      )
    except (OSError, ValueError) as error:
      raise InfrastructureError(
        f"Cannot read the index in {folder} ({error}). Remove it, and start again."
      ) from None

  def search(self, query: str, most: int) -> list[Paragraph]:
    """The best paragraphs that share a word with the query. Ties go to the earlier."""
    if not (ids := self._bm25.get_tokens_ids(_words(query))):
      return []
    scores = self._bm25.get_scores(ids)
    (found,) = scores.nonzero()
    best = found[(-scores[found]).argsort(kind="stable")[:most]]
    return [Paragraph(**self._bm25.corpus[int(i)]) for i in best]

  def close(self) -> None:
    self._bm25.corpus.close()


def _save(paragraphs: Sequence[Paragraph], folder: str) -> None:
  bm25 = _bm25s().BM25()
  words = [_words(x.title) * _TITLE_WEIGHT + _words(x.text) for x in paragraphs]
  bm25.index(words, show_progress=False)
  bm25.save(folder, corpus=[x._asdict() for x in paragraphs], show_progress=False)


def _words(text: str) -> list[str]:
  return re.findall(r"\w+", text.casefold())


@functools.cache
def _bm25s() -> Any:
  """Imports bm25s with `jax.lax` hidden, or bm25s would take the accelerator."""
  modules: dict[str, Any] = sys.modules
  loaded = modules.get("jax.lax")
  modules["jax.lax"] = None
  try:
    bm25s = importlib.import_module("bm25s")
  finally:
    if loaded:
      modules["jax.lax"] = loaded
    else:
      del modules["jax.lax"]
  logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets itself to DEBUG.
  return bm25s
