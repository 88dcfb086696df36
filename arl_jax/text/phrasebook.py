"""Writes templates as phrase ids, inside a compiled program."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.errors import UsageError, unknown
from arl_jax.text.templates import Choice, Repeat, Slot, Template

BLANK = 0
"""The empty phrase, which pads an observation."""

OUT_OF_RANGE = 1
"""The phrase written for a value that its slot does not have. It reads `?`."""


class _Writer(NamedTuple):
  """`write(value)` gives one phrase id for each set of `candidates`."""

  write: Callable[[Any], jax.Array]
  candidates: list[frozenset[int]]


class Phrasebook:
  """Every phrase of a set of templates, numbered.

  Attributes:
    phrases: The text of each phrase id.
    size: The number of ids in a written template.
  """

  def __init__(
    self,
    templates: Mapping[str, Template],
    tails: Mapping[str, str],
    lines: Sequence[Sequence[str]] = (),
  ):
    """Numbers the phrases.

    Args:
      tails: Text that follows a template, by the template's name.
      lines: For each line that `stack` may be given, the templates that can fill it.
    """
    self.templates, self._lines = dict(templates), lines
    self._ids = {"": BLANK, None: OUT_OF_RANGE}
    self._slots: dict[frozenset[int], None] = {}
    self._writers = {
      name: self._writer(template, "", tails.get(name, ""))
      for name, template in templates.items()
    }
    for name in dict.fromkeys(name for line in lines for name in line):
      self._writers[name + "\n"] = self._writer(templates[name], "", "\n")
    self.phrases = tuple("?" if text is None else text for text in self._ids)
    sizes = {name: len(writer.candidates) for name, writer in self._writers.items()}
    self.size = max(self.of_stack(sizes.__getitem__), *sizes.values())

  def write(self, name: str, values: Mapping[str, Any]) -> jax.Array:
    """`[size]` int32: the named template with its slots filled."""
    if name not in self.templates:
      raise unknown("template", name, self.templates)
    ids = self._writers[name].write(values)
    return jnp.pad(ids, (0, self.size - len(ids)), constant_values=BLANK)

  def stack(self, *lines: jax.Array) -> jax.Array:
    """Written templates as one text, each on a line. A blank one takes no line."""
    ended = [self._ids.get(f"{phrase}\n", OUT_OF_RANGE) for phrase in self.phrases]
    ids = jnp.stack(lines)
    live = ids != BLANK
    to_come = jax.lax.cumsum(live.astype(jnp.int32), 1, reverse=True)
    more = jax.lax.cumsum(live.sum(1), reverse=True) > live.sum(1)
    last = live & (to_come == 1) & more[:, None]
    ids = jnp.where(last, jnp.asarray(np.array(ended))[ids], ids)
    return ids.ravel()[jnp.argsort(~live.ravel())[: self.size]]

  def read(self, ids: Any) -> str:
    """The text of written ids."""
    return "".join(self.phrases[i] for i in np.asarray(ids).tolist())

  def translator(self, other: "Phrasebook") -> Callable[[jax.Array], jax.Array]:
    """Maps `other`'s phrase ids to this book's, which must have all its phrases."""
    table = np.array([self._ids[phrase] for phrase in other._ids])
    return lambda ids: jnp.pad(jnp.asarray(table)[ids], (0, self.size - len(ids)))

  def id_of(self, phrase: str) -> int:
    """The number of one of the `phrases`."""
    return self._ids[phrase]

  def alternatives(self) -> list[list[int]]:
    """All phrases, in sets whose members can stand in exactly the same slots."""
    homes: list[list[int]] = [[] for _ in self.phrases]
    for number, ids in enumerate(self._slots):
      for i in ids:
        homes[i].append(number)
    alike = collections.defaultdict(list)
    for i, slots in enumerate(homes):
      alike[tuple(slots) if i > OUT_OF_RANGE else i].append(i)
    return list(alike.values())

  def longest(self, name: str, first: Sequence[int], rest: Sequence[int]) -> int:
    """A template's greatest length, given each phrase's length when first or later."""
    return sum(
      max((rest if place else first)[i] for i in candidates)
      for place, candidates in enumerate(self._writers[name].candidates)
    )

  def of_stack(self, measure: Callable[[str], int]) -> int:
    """The greatest length of a `stack`, given a `measure` of each template's."""
    ends = "", "\n"
    return sum(max(measure(x + y) for x in line for y in ends) for line in self._lines)

  def _writer(self, slot: Slot, lead: str, tail: str) -> _Writer:
    if isinstance(slot, Choice):
      return self._choice([lead + text + tail for text in slot.options], slot.low)
    if isinstance(slot, Repeat):
      return self._repeat(slot, lead, tail)
    return self._template(slot, lead, tail)

  def _choice(self, phrases: Sequence[str], low: int = 0) -> _Writer:
    ids = [self._ids.setdefault(phrase, len(self._ids)) for phrase in phrases]
    self._slots[frozenset(ids)] = None

    def write(value: Any) -> jax.Array:
      if jnp.shape(value):
        raise UsageError(
          f"The slot for {phrases[0].strip()!r} takes one integer, not an array of "
          f"shape {jnp.shape(value)}. Use Repeat for a list."
        )
      index = jnp.asarray(value, jnp.int32) - low
      inside = (index >= 0) & (index < len(ids))
      return jnp.where(inside, jnp.asarray(np.array(ids))[index], OUT_OF_RANGE)[None]

    return _Writer(write, [frozenset(ids)])

  def _template(self, template: Template, lead: str, tail: str) -> _Writer:
    writers = [
      (None, self._choice([part]))
      if isinstance(part, str)
      else (part.name, self._writer(part.slot, part.lead, part.tail))
      for part in list(template.parts(lead, tail)) or [""]
    ]

    def write(values: Mapping[str, Any]) -> jax.Array:
      if set(values) != set(template.slots):
        raise UsageError(
          f"Template {template.text!r} needs values for {list(template.slots)}, "
          f"and got {list(values)}."
        )
      return jnp.concatenate(
        [writer.write(values[name] if name else 0) for name, writer in writers]
      )

    return _Writer(write, [c for _, writer in writers for c in writer.candidates])

  def _repeat(self, repeat: Repeat, lead: str, tail: str) -> _Writer:
    # An item's phrases depend on whether it is the first and whether it is the last.
    variants = {
      (first, last): self._writer(repeat.item, *repeat.borders(lead, tail, first, last))
      for first in (False, True)
      for last in (False, True)
    }
    width = max(len(writer.candidates) for writer in variants.values())
    candidates = [frozenset({BLANK})] * (repeat.most * width)
    for (first, last), writer in variants.items():
      for i in range(1) if first else range(1, repeat.most):
        if (i + 1 >= repeat.least) if last else (i + 1 < repeat.most):
          for j, ids in enumerate(writer.candidates):
            candidates[i * width + j] |= ids
    empty = self._choice([lead + repeat.empty + tail if repeat.least == 0 else ""])
    candidates[0] |= empty.candidates[0]

    def write(value: Any) -> jax.Array:
      values, length = repeat.items(value)
      values = jnp.asarray(values) if isinstance(values, list) else values
      if any(jnp.shape(x)[:1] != (repeat.most,) for x in jax.tree.leaves(values)):
        raise UsageError(
          f"A Repeat of {repeat.most} takes arrays whose first axis is {repeat.most}, "
          f"not {jax.tree.map(jnp.shape, values)}."
        )
      place = jnp.arange(repeat.most)[:, None]
      ids = jnp.full((repeat.most, width), BLANK)
      for (first, last), writer in variants.items():
        written = jax.vmap(writer.write, axis_size=repeat.most)(values)
        written = jnp.pad(written, ((0, 0), (0, width - written.shape[1])))
        here = ((place == 0) == first) & ((place == length - 1) == last)
        ids = jnp.where(here & (place < length), written, ids)
      ids = ids.ravel()
      head = jnp.where(length == 0, empty.write(0)[0], ids[0])
      inside = (length >= repeat.least) & (length <= repeat.most)
      return ids.at[0].set(jnp.where(inside, head, OUT_OF_RANGE))

    return _Writer(write, candidates)
