"""The host's account of a pool's pages: who holds each, and which can be shared."""

import collections
import hashlib
from collections.abc import Sequence

import numpy as np


def names(ids: Sequence[int], page: int) -> list[bytes]:
  """A hash for each full page of tokens, which covers all the tokens before it too."""
  digest, found = hashlib.blake2b(digest_size=16), []
  for end in range(page, len(ids) + 1, page):
    digest.update(np.asarray(ids[end - page : end], np.int32).tobytes())
    found.append(digest.digest())
  return found


class Pages:
  """Counts references to pages, and does prefix caching.

  A full page of a prompt gets a name, by which other sequences find it. It can still be
  found when nothing holds it, until it is needed for something else.

  Attributes:
    references: How many sequences hold each page, summed over the pages.
  """

  def __init__(self, count: int):
    self._holders = [0] * count
    self._free = collections.OrderedDict.fromkeys(range(count))  # Named ones are last.
    self._by_name: dict[bytes, int] = {}
    self._names: dict[int, bytes] = {}
    self.references = 0

  @property
  def free(self) -> int:
    """The pages that no sequence holds."""
    return len(self._free)

  @property
  def held(self) -> int:
    """The pages that some sequence holds."""
    return len(self._holders) - len(self._free)

  def take(self, count: int) -> list[int]:
    """So many free pages, to write to."""
    taken = [self._hold(next(iter(self._free))) for _ in range(count)]
    for page in taken:
      if page in self._names:
        del self._by_name[self._names.pop(page)]
    return taken

  def find(self, wanted: Sequence[bytes]) -> list[int]:
    """The pages with the first of these names, up to one that is missing."""
    found = []
    for name in wanted:
      if name not in self._by_name:
        break
      found.append(self._hold(self._by_name[name]))
    return found

  def name(self, page: int, name: bytes) -> None:
    """Lets others find a page that is now full."""
    if self._by_name.setdefault(name, page) == page:
      self._names[page] = name

  def release(self, pages: Sequence[int]) -> None:
    """Ends a sequence's hold on its pages. A prompt's first pages are kept longest."""
    self.references -= len(pages)
    for page in reversed(pages):
      self._holders[page] -= 1
      if not self._holders[page]:
        self._free[page] = None
        self._free.move_to_end(page, last=page in self._names)

  def _hold(self, page: int) -> int:
    self._free.pop(page, None)
    self._holders[page] += 1
    self.references += 1
    return page
