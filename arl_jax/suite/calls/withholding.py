"""Removes one argument's value from a request, and detects a question about it."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from arl_jax.hosted.base import Task

BLANK = "___"
_NUMBER = re.compile(r"(?<![\w.^])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_NUMBER_WORDS = """zero one two three four five six seven eight nine ten eleven twelve
  thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"""
_STOP_WORDS = """a about an and are as at be by can could do does e eg etc for from g
  get give has have how i if in is it its like me my need of on or please s should such
  tell that the this to use used value want what when where which who whose will with
  would you your"""

SEVERAL_CALLS = "it needs several calls"
NO_PLAIN_ARGUMENT = "no required argument is free text or a number"
NOT_STATED = "the request does not spell out such an argument's value"
GIVEN_AWAY = "the value would still show in the request or the tools"


class Unusable(Exception):
  """A case from which nothing can be withheld. The message says why."""


def withhold(task: Task) -> Task:
  """The task with a blank in its request, where a required argument's value was.

  It gains `request` (the original text), `withheld` (the argument's name), `value` (the
  words taken out) and `parameters` (the schemas of the function's arguments).
  """
  if len(task["accepted"]) != 1:
    raise Unusable(SEVERAL_CALLS)
  ((name, accepted),) = task["accepted"][0].items()
  schema = next(
    x["function"]["parameters"] for x in task["tools"] if x["function"]["name"] == name
  )
  parameters, request = schema.get("properties", {}), task["prompt"]
  plain = [
    x
    for x in schema.get("required", ())
    if x in parameters and _is_plain(x, parameters[x], accepted.get(x, ()))
  ]
  if not plain:
    raise Unusable(NO_PLAIN_ARGUMENT)
  stated = {x: spans for x in plain if (spans := mentions(request, accepted[x]))}
  if not stated:
    raise Unusable(NOT_STATED)
  tools, choices = json.dumps(task["tools"], ensure_ascii=False), []
  for argument, spans in stated.items():
    start, end = max(spans, key=lambda span: span[1] - span[0])
    value, prompt = request[start:end], request[:start] + BLANK + request[end:]
    others = [x for key, values in accepted.items() if key != argument for x in values]
    forms = [value, *accepted[argument]]
    if not (
      mentions(prompt, forms + re.findall(r"[^\W\d]{4,}", value))
      or mentions(tools, forms)
      or mentions(value, others)
    ):
      choices.append({"prompt": prompt, "withheld": argument, "value": value})
  if not choices:
    raise Unusable(GIVEN_AWAY)
  choice = choices[zlib.crc32(ascii(request).encode()) % len(choices)]
  return {**task, **choice, "request": request, "parameters": parameters}


def mentions(text: str, values: Iterable[Any]) -> list[tuple[int, int]]:
  """Where a text has any of these values, as whole words or numbers.

  >>> mentions("Invest $5,000 for five years, not 15.", [5000, 5])
  [(8, 13), (18, 22)]
  """
  spans, spelled = [], _NUMBER_WORDS.split()
  for value in values:
    if type(value) in (int, float):
      spans += [
        x.span()
        for x in _NUMBER.finditer(text)
        if float(x[0].replace(",", "")) == value
      ]
      value = spelled[int(value)] if value in range(len(spelled)) else ""
    if isinstance(value, str) and (words := value.replace("_", " ").split()):
      phrase = r"[\s_]+".join(map(re.escape, words))
      found = re.finditer(rf"(?<!\w){phrase}(?!\w)", text, re.IGNORECASE)
      spans += [x.span() for x in found]
  return spans


def asks_for(question: str, name: str, parameters: Mapping[str, Any]) -> bool:
  """Whether a question has an argument's name, or a word that sets it apart.

  Such a word is in its name or its description, and in no other argument's.
  """
  words = {x: _words(f"{x} {y.get('description', '')}") for x, y in parameters.items()}
  others = [x for x in parameters if x != name]
  keywords = _words(name).difference(*map(_words, others))
  keywords |= words[name].difference(*(words[x] for x in others))
  said = _words(question)
  return bool(said & keywords) or _words(name) <= said


def _words(text: str) -> set[str]:
  """The content words, in the singular. Identifiers are split into their words."""
  spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
  words = set(re.findall(r"[^\W\d_]+|\d+", spaced)).difference(_STOP_WORDS.split())
  return {x.removesuffix("s") for x in words}


def _is_plain(name: str, schema: Mapping[str, Any], accepted: Iterable[Any]) -> bool:
  """Whether an argument can be asked for by name, and not picked from a few choices."""
  return (
    bool(_words(name))
    and "enum" not in schema
    and all(type(x) in (str, int, float) and x != "" for x in accepted)
  )
