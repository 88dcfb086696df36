"""Sentences with slots: how an environment declares its observations and commands.

A template is cut into phrases, which a tokenizer encodes one by one. Cuts fall only
before a space or after a line break, where tokenizers split too, so a slot's phrase
takes along the text that touches it: its `lead` and its `tail`.
"""

from __future__ import annotations

import abc
import operator
import random
import re
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from arl_jax.errors import UsageError

MAX_OPTIONS = 100_000
"""The most values that one slot may have."""

MAX_SLOTS = 10_000
"""The most slots that one template may have, with its repeats written out."""


class _Text(abc.ABC):
  """What every kind of slot can do outside a compiled program."""

  @abc.abstractmethod
  def phrases(self, value: Any, lead: str, tail: str) -> list[str]:
    """The text for a value, between `lead` and `tail`, cut into phrases."""

  def show(self, value: Any) -> str:
    """The text for a value."""
    return "".join(self.phrases(value, "", ""))


class Choice(_Text):
  """A slot that shows one of `options`. Its values count up from `low`."""

  options: tuple[str, ...]
  low: int = 0
  slot_count = 1

  def phrases(self, value: Any, lead: str, tail: str) -> list[str]:
    return [lead + self.options[int(value) - self.low] + tail]

  def sample(self, rng: random.Random) -> Any:
    """A random value."""
    return self.low + rng.randrange(len(self.options))

  def describe(self) -> str:
    """The slot's values, for the help text."""
    return "one of " + ", ".join(self.options)


class Words(Choice):
  """A slot for one word or phrase from a list. Its value is the index.

  >>> Words("up", "down").show(1)
  'down'
  """

  def __init__(self, *options: str):
    strings = all(isinstance(option, str) for option in options)
    if not 0 < len(options) <= MAX_OPTIONS or not strings:
      raise UsageError(
        f"Words takes 1 to {MAX_OPTIONS:,} strings, as in Words('up', 'down'); "
        "unpack a list with *."
      )
    self.options = options


class Integer(Choice):
  """A slot for a whole number from `low` to `high`, both included."""

  def __init__(self, low: int, high: int):
    if not 0 <= high - low < MAX_OPTIONS or max(-low, high) >= 10**9:
      raise UsageError(
        f"Integer({low}, {high}) must span 1 to {MAX_OPTIONS:,} values of at most nine "
        "digits. Narrow the range, or use several slots."
      )
    self.low, self.high = low, high
    self.options = tuple(map(str, range(low, high + 1)))

  def describe(self) -> str:
    return f"a number from {self.low} to {self.high}"


class Items(NamedTuple):
  """The value of a `Repeat` whose length varies: the first `length` of `values`."""

  values: Any
  length: Any


class Repeat(_Text):
  """A slot for a list; a list of lists is a grid.

  The value is the item's value with a leading axis of `most`. If `least` is smaller
  than `most`, the value is `Items(values, length)`.

  >>> Repeat(Integer(0, 9), 3, least=1, separator=", ").show(Items([4, 2, 0], 2))
  '4, 2'
  """

  def __init__(
    self,
    item: Slot,
    most: int,
    *,
    least: int | None = None,
    separator: str = " ",
    empty: str = "nothing",
  ):
    """Declares `least` to `most` items; a list without any reads as `empty`."""
    _check_slot("A Repeat's item", item)
    self.item, self.most, self.separator, self.empty = item, most, separator, empty
    self.least = most if least is None else least
    self.slot_count: int = most * item.slot_count
    if most < 1 or not 0 <= self.least <= most:
      raise UsageError(
        f"Repeat needs most >= 1 and 0 <= least <= most, not {most=}, {least=}."
      )

  def borders(self, lead: str, tail: str, first: bool, last: bool) -> tuple[str, str]:
    """The lead and tail of an item, given those of the whole list."""
    joint, middle, next_lead = _cut(self.separator, True, True)
    return lead if first else next_lead, tail if last else joint + middle

  def items(self, value: Any) -> Items:
    """A value as `Items`, whether or not the length varies."""
    if self.least == self.most:
      # With an array of lengths it is a list of lists, not one list.
      own = isinstance(value, Items) and not np.ndim(value.length)
      return value if own else Items(value, self.most)
    if not isinstance(value, tuple):
      raise UsageError("A Repeat with least < most takes Items(values, length).")
    return Items(*value)

  def phrases(self, value: Any, lead: str, tail: str) -> list[str]:
    values, length = self.items(value)
    values = np.asarray(values) if isinstance(values, list) else values
    phrases = []
    for i in range(length):
      item = jax.tree.map(operator.itemgetter(i), values)
      borders = self.borders(lead, tail, i == 0, i == length - 1)
      phrases += self.item.phrases(item, *borders)
    return phrases or [lead + self.empty + tail]

  def sample(self, rng: random.Random) -> Any:
    """A random value."""
    samples = [self.item.sample(rng) for _ in range(self.most)]
    values = jax.tree.map(lambda *xs: np.stack(xs), *samples)
    if self.least == self.most:
      return values
    return Items(values, rng.randint(self.least, self.most))

  def describe(self) -> str:
    """The slot's values, for the help text."""
    count = self.most if self.least == self.most else f"{self.least} to {self.most}"
    joint = "spaces" if self.separator == " " else repr(self.separator)
    return f"{count} items separated by {joint}, each {self.item.describe()}"


class Part(NamedTuple):
  """A slot in its place in a template."""

  name: str
  slot: Slot
  lead: str
  tail: str


class Template(_Text):
  """Text with named slots. Its value is a dict with a value for each.

  >>> Template("Take {n} steps.", n=Integer(1, 5)).show({"n": 3})
  'Take 3 steps.'
  """

  def __init__(self, text: str, /, **slots: Slot):
    self.text, self.slots, self.fields = text, slots, parse_fields(text)
    names = [name for _, name in self.fields if name is not None]
    if sorted(names) != sorted(slots):
      raise UsageError(
        f"Template {text!r} has the fields {names} but the slots {list(slots)}. "
        "Give each field one slot, and use each slot once."
      )
    for name, slot in slots.items():
      _check_slot(f"Slot {name!r}", slot)
    self.slot_count: int = 1 + sum(slot.slot_count for slot in slots.values())
    if self.slot_count > MAX_SLOTS:
      raise UsageError(f"Template {text!r} has over {MAX_SLOTS:,} slots. Shorten it.")

  def parts(self, lead: str = "", tail: str = "") -> Iterator[str | Part]:
    """The fixed phrases and the slots in order, between `lead` and `tail`."""
    literals, names = map(list, zip(*self.fields, strict=True))
    literals[0] = lead + literals[0]
    literals[-1] += tail
    cuts = [_cut(x, i > 0, names[i] is not None) for i, x in enumerate(literals)]
    for i, (_, middle, next_lead) in enumerate(cuts):
      if middle:
        yield middle
      if (name := names[i]) is not None:
        yield Part(name, self.slots[name], next_lead, cuts[i + 1][0])

  def phrases(self, value: Any, lead: str, tail: str) -> list[str]:
    phrases = []
    for part in self.parts(lead, tail):
      if isinstance(part, str):
        phrases.append(part)
      else:
        phrases += part.slot.phrases(value[part.name], part.lead, part.tail)
    return phrases

  def sample(self, rng: random.Random) -> Any:
    """A random value."""
    return {name: slot.sample(rng) for name, slot in self.slots.items()}

  def describe(self) -> str:
    """The template's form, for the help text."""
    if [text for text, _ in self.fields] == ["", ""]:
      return next(iter(self.slots.values())).describe()
    form = "".join(text + (f"<{name}>" if name else "") for text, name in self.fields)
    notes = [f"<{name}> is {slot.describe()}" for name, slot in self.slots.items()]
    return f"{form} ({'; '.join(notes)})" if notes else form


Slot = Choice | Repeat | Template


def as_template(template: Template | str) -> Template:
  """Lets a plain string stand for a template without slots."""
  return Template(template) if isinstance(template, str) else template


def parse_fields(text: str) -> list[tuple[str, str | None]]:
  """Each stretch of fixed text with the name of the field after it; `None` at last."""
  fields: list[tuple[str, str | None]] = [("", None)]
  try:
    for literal, name, _, _ in string.Formatter().parse(text):
      fields[-1] = fields[-1][0] + literal, name
      if name is not None:
        fields.append(("", None))
  except ValueError as error:
    raise UsageError(f"Template {text!r}: {error}. Double a plain brace.") from None
  return fields


def _check_slot(what: str, slot: Any) -> None:
  if not isinstance(slot, _Text):
    raise UsageError(
      f"{what} must be Words, Integer, Repeat or Template, not {slot!r}."
    )


def _cut(text: str, after_slot: bool, before_slot: bool) -> tuple[str, str, str]:
  """Splits fixed text into one slot's tail, a phrase, and the next slot's lead."""
  tail = re.findall(r"\A\S*\n*", text)[0] if after_slot else ""
  rest = text.removeprefix(tail)
  lead = re.findall(r" *\S*\Z", rest)[0] if before_slot else ""
  return tail, rest.removesuffix(lead), lead
