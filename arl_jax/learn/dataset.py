"""Examples as tokens, and their batches. A batch follows from the seed and the step."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from arl_jax._utils.strings import common_prefix
from arl_jax.config.data import DataConfig
from arl_jax.data import order
from arl_jax.data.layouts import Conversation, Example
from arl_jax.errors import UsageError, located
from arl_jax.text.chat import Chat
from arl_jax.text.framing import Framing
from arl_jax.trajectory import Allowed, Prefixes, Source, Support, Tokens

HostArray = Any
"""A NumPy array that stands where `jit` will put a JAX one."""

_SCORED = ("reward_model", "process_reward_model")


class Batch(NamedTuple):
  """Rows in the form that `PackedForward` takes; a marked token counts as sampled.

  Attributes:
    prefixes: What all examples begin with, once for each shard.
    tokens: `[rows, T]`.
    labels: `[rows, T]` float32, on the marked tokens.
    mismatched: For KTO, each row's prompt with another row's response.
  """

  prefixes: Prefixes
  tokens: Tokens
  labels: HostArray
  mismatched: Tokens | None


class Encoded(NamedTuple):
  """A context that is tokens already, and `[T]` bool: which of them to train on."""

  ids: Sequence[int]
  marked: Sequence[bool]


class _Row(NamedTuple):
  """A conversation: its ids, a label on each marked token and -1 on the others."""

  ids: np.ndarray
  labels: np.ndarray
  prompt: int

  def answering(self, other: "_Row") -> "_Row":
    """This row's response, after the other's prompt."""
    ids, labels = (
      np.concatenate([first[: other.prompt], second[self.prompt :]])
      for first, second in [(other.ids, self.ids), (other.labels, self.labels)]
    )
    return _Row(ids, labels, other.prompt)


class Dataset:
  """The examples of one run.

  Attributes:
    train: For each example, its rows.
    test: The same, for those that are held out.
    rows_each: 2 for pairs, and otherwise 1.
    batch_size: Examples in a batch.
    longest: The most tokens in a conversation.
    fingerprint: A hash of the training examples' tokens and labels.
  """

  def __init__(
    self,
    train: Sequence[Example | Encoded],
    test: Sequence[Example | Encoded],
    chat_for: Callable[[str], Chat],
    config: DataConfig,
    *,
    loss: str,
    shards: int,
    max_positions: int,
  ):
    """Tokenises the examples. `chat_for` gives the framing for a system prompt."""
    if config.batch % shards:
      raise UsageError(
        f"A batch ({config.batch}) must divide by mesh.data x mesh.fsdp ({shards}). "
        f"Use --data.batch={-(-config.batch // shards) * shards}, or before RL the "
        "same as --demos.batch."
      )
    if loss == "kto" and config.batch < 2:
      raise UsageError(
        "kto swaps responses within a batch. Use --data.batch=2 or more."
      )
    self.batch_size, self._shards, self._loss = config.batch, shards, loss
    self._limit = min(config.max_tokens, max_positions)
    framing_for = functools.cache(lambda system: Framing(chat_for(system)))
    self.train, self.test = (
      list(self._encode_all(examples, framing_for, config.skip_long))
      for examples in (train, test)
    )
    if not self.train:
      raise UsageError(
        "No example is left to train on. Give more, lower --data.test_share or raise "
        "--data.max_tokens."
      )
    self.rows_each, self.fingerprint = len(self.train[0]), 0
    for example in self.train:
      for row in example:
        self.fingerprint = zlib.crc32(row.ids.data, self.fingerprint)
        self.fingerprint = zlib.crc32(row.labels.data, self.fingerprint)
    rows = [row for example in self.train + self.test for row in example]
    self._size = self.longest = max(len(row.ids) for row in rows)
    if loss == "kto":
      responses = max(len(row.ids) - row.prompt for row in rows)
      self._size = min(max(row.prompt for row in rows) + responses, self._limit)
    # A row needs a token of its own before its first marked one.
    beginnings = [row.ids[: row.prompt - 1].tolist() for row in rows]
    self._shared = common_prefix(beginnings)

  def batch(self, step: int, seed: int) -> Batch:
    """The batch after `step` others. Each pass over the examples has its own order."""
    size = self.batch_size
    chosen = order.shuffled((seed,), len(self.train), step * size, size)
    return self._stack([self.train[i] for i in chosen])

  def test_batches(self) -> Iterator[Batch]:
    """Each held-out example once. The last batch is filled up with empty rows."""
    for first in range(0, len(self.test), self.batch_size):
      yield self._stack(self.test[first : first + self.batch_size])

  def _encode_all(
    self,
    examples: Sequence[Example | Encoded],
    framing_for: Callable[[str], Framing],
    skip: bool,
  ) -> Iterator[list[_Row]]:
    for example in examples:
      if isinstance(example, Encoded):
        ids, labels = np.array(example.ids, np.int32), np.where(example.marked, 1, -1)
        yield [_Row(ids, labels.astype(np.float32), int(labels.argmax()))]
        continue
      with located(example.where):
        rows = [self._encode(x, framing_for(x.system)) for x in example.conversations]
      if (length := max(len(row.ids) for row in rows)) <= self._limit:
        yield rows
      elif not skip:
        raise UsageError(
          f"{example.where} has {length:,} tokens, and data.max_tokens and the model "
          f"allow {self._limit:,}. Raise that, or leave such out with --data.skip_long."
        )

  def _encode(self, conversation: Conversation, framing: Framing) -> _Row:
    said = conversation.asked, conversation.replies, conversation.tools
    ids, replies = framing.conversation(*said, conversation.verbatim)
    steps = [span for reply in replies[conversation.first :] for span in reply]
    labels, prompt = np.full(len(ids), -1, np.float32), steps[0].start
    given = conversation.labels
    if self._loss == "reward_model":
      steps = steps[-1:]
    for i, span in enumerate(steps):
      marked = span[-1:] if self._loss in _SCORED else span
      labels[marked.start : marked.stop] = given[i % len(given)]
    return _Row(np.array(ids, np.int32), labels, prompt)

  def _stack(self, examples: Sequence[Sequence[_Row]]) -> Batch:
    rows = [row for example in examples for row in example]
    prefix = np.array(self._shared or [0], np.int32)
    ids: HostArray = np.tile(prefix, (self._shards, 1))
    lengths: HostArray = np.full(self._shards, len(self._shared), np.int32)
    mismatched = None
    if self._loss == "kto":
      swapped = [rows[i - 1].answering(row) for i, row in enumerate(rows)]
      mismatched = self._tokens(swapped)[0]
    return Batch(Prefixes(ids, lengths), *self._tokens(rows), mismatched)

  def _tokens(self, rows: Sequence[_Row]) -> tuple[Tokens, np.ndarray]:
    start = len(self._shared)
    shape = self.batch_size * self.rows_each, self._size - start
    ints: HostArray = np.zeros(shape, np.int32)
    floats: HostArray = np.zeros(shape, np.float32)
    ids, source, labels = ints.copy(), ints.copy(), floats.copy()
    for i, row in enumerate(rows):
      own, marks = row.ids[start : self._size], row.labels[start : self._size]
      ids[i, : len(own)], labels[i, : len(own)] = own, np.maximum(marks, 0)
      source[i, : len(own)] = np.where(marks >= 0, Source.SAMPLED, Source.OBSERVATION)
    allowed = Allowed(ints + int(Support.ANY), ints[..., None] - 1)
    blank = Tokens(ints, ints, ints, allowed, floats, floats, ints)
    return dataclasses.replace(blank, ids=ids, source=source), labels
