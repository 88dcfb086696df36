"""A web page as text: its elements, their names, and the commands that they allow."""

import collections
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from arl_jax._utils.strings import truncate_end

MAX_CHARACTERS = 1500
MAX_COMMANDS = 300
_MAX_NAME = 60
_TYPED = ("textbox", "textarea")


class Element(NamedTuple):
  """A control, or a run of plain text.

  Attributes:
    kind: text, button, link, icon, checkbox, radio, list, textbox, textarea, or field
      (a read-only textbox).
    label: Its text on the page, which may be empty or shared with other elements.
    name: The unique name by which commands refer to a control.
  """

  kind: str
  label: str
  value: str
  options: Sequence[str]
  name: str


Action = tuple[str, int, str | int]
"""The verb, the element's index, and the text to type or the option's index."""


class View:
  """The page's current elements, named. With `text`, plain text is shown too."""

  def __init__(self, found: Iterable[Sequence[Any]], text: bool):
    found = list(found)
    stems = [label[:_MAX_NAME].strip() or kind for kind, label, *_ in found]
    counts = collections.Counter(
      stem for stem, (kind, *_) in zip(stems, found, strict=True) if kind != "text"
    )
    taken = set(counts)
    self.controls: dict[int, Element] = {}
    self._shown: list[Element] = []
    for index, (kind, label, value, options) in enumerate(found):
      name = label if kind == "text" else stems[index]
      if kind != "text" and counts[name] > 1:
        numbered = (f"{stems[index]} {n}" for n in itertools.count(1))
        taken.add(name := next(x for x in numbered if x not in taken))
      element = Element(kind, label, value, options, name)
      if kind != "text":
        self.controls[index] = element
      if kind != "text" or text:
        self._shown.append(element)

  def of_kind(self, *kinds: str) -> dict[int, Element]:
    """The controls of some kinds, by index."""
    return {i: x for i, x in self.controls.items() if x.kind in kinds}

  def describe(self, before: "View | None" = None) -> str:
    """The page, or only its changed values if it has the same elements as `before`."""
    shown = self._shown
    if before and _layout(before._shown) == _layout(shown):
      shown = [x for x, old in zip(shown, before._shown, strict=True) if x != old]
      shown = [x._replace(options=()) for x in shown]
      if not shown:
        return "No change."
    lines = []
    for kind, run in itertools.groupby(shown, lambda x: x.kind):
      if kind == "text":
        lines.append(" ".join(x.name for x in run))
      else:
        line = " | ".join(map(_describe, run))
        lines.append(line if re.match(rf"{kind}\b", line) else f"{kind} {line}")
    return truncate_end("\n".join(lines), MAX_CHARACTERS)

  def usage(self) -> str:
    """The syntax of the commands that apply to this page."""
    forms = ["click NAME"]
    if self.of_kind(*_TYPED):
      forms.append('type "TEXT" into NAME')
    if lists := self.of_kind("list"):
      forms.append("select OPTION" + " in NAME" * (len(lists) > 1))
    return f"Reply {' or '.join(forms)}"

  def commands(self, strings: Iterable[str]) -> dict[str, Action]:
    """Every click, every choice from a list, and `strings` typed into every box."""
    lists, boxes = self.of_kind("list"), self.of_kind(*_TYPED)
    found: dict[str, Action] = {
      f"click {x.name}": ("click", i, "")
      for i, x in self.controls.items()
      if i not in lists
    }
    for text, (i, box) in itertools.product(strings, boxes.items()):
      found[f'type "{text}" into {box.name}'] = ("type", i, text)
    for i, x in lists.items():
      where = f" in {x.name}" * (len(lists) > 1)
      for n, option in enumerate(x.options):
        found.setdefault(f"select {option}{where}".strip(), ("select", i, n))
    return found

  def parse(self, command: str) -> Action | None:
    """Parses a command, ignoring its case, quotes and a final full stop."""
    command = command.strip()
    typing = re.fullmatch(r'type (?:"(.*)"|(.+?))(?: into (.+))?', command, re.I)
    strings = []
    if typing and (boxes := list(self.of_kind(*_TYPED).values())):
      strings = [typing[2] or typing[1]]
      name = typing[3] or (boxes[0].name if len(boxes) == 1 else "")
      command = f'type "{strings[0]}" into {name}'
    known = self.commands(strings)
    for loosen in (str, _bare, lambda x: _bare(x).lower()):
      matches = [x for text, x in known.items() if loosen(text) == loosen(command)]
      if len(matches) == 1:
        return matches[0]
    return None


def _bare(command: str) -> str:
  return " ".join(command.replace('"', "").split()).rstrip(".")


def _layout(elements: Sequence[Element]) -> list[Element]:
  return [x._replace(value="") for x in elements]


def _describe(x: Element) -> str:
  text = x.name if len(x.label) <= _MAX_NAME else f"{x.name} ({x.label[_MAX_NAME:]})"
  if x.value:
    text += " (checked)" if x.kind in ("checkbox", "radio") else f' = "{x.value}"'
  return f"{text}: {' | '.join(x.options)}" if x.options else text
