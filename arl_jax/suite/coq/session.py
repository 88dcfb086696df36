"""One Coq process in the sandbox, driven through Coq's XML IDE protocol."""

import os
import pathlib
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from arl_jax import sandbox
from arl_jax._utils.strings import common_prefix
from arl_jax.errors import InfrastructureError

_FLAGS = ("-q", "-main-channel", "stdfds", "-async-proofs", "off")
_LIMITS = sandbox.Limits(memory=2**31)


class Rejected(Exception):
  """Coq's error. The session is as it was before the sentence."""


class Stopped(Exception):
  """Coq did not answer in time, or died. The session is closed."""


class Goal(NamedTuple):
  """A conclusion to prove, from hypotheses such as `n, m : nat` and `H : n = m`."""

  hypotheses: tuple[str, ...]
  conclusion: str


class Reply(NamedTuple):
  """The state after a sentence, and what it printed."""

  goals: tuple[Goal, ...]
  shelved: bool
  given_up: bool
  printed: str


class Session:
  """A document of sentences that Coq has accepted. Coq starts on first use."""

  def __init__(self, program: str):
    self._program = os.path.realpath(program)
    self._process: sandbox.Process | None = None
    self._sentences: list[str] = []
    self._states: list[str] = []

  def go_to(self, sentences: Sequence[str], seconds: float) -> None:
    """Replaces the document. A prefix shared with the old one is not run again."""
    if self._process and self._process.poll() is not None:
      self.close()
    if not self._process:
      prefix = pathlib.Path(self._program).parent.parent
      installed = [str(x) for x in (prefix / "bin", prefix / "lib") if x.exists()]
      argv = [self._program, *_FLAGS]
      self._process = sandbox.start(argv, limits=_LIMITS, readable=installed)
      self._states = [_state(self._call("Init", '<option val="none"/>', seconds))]
    kept = len(common_prefix([self._sentences, [*sentences]]))
    if kept < len(self._sentences):
      self._roll_back(kept, seconds)
    for sentence in sentences[kept:]:
      self.run(sentence, seconds)

  def run(self, sentence: str, seconds: float) -> Reply:
    """Adds one sentence, or raises `Rejected` or `Stopped`."""
    text = f"<pair><string>{escape(sentence)}</string><int>-1</int></pair>"
    after = f'<pair><state_id val="{self._states[-1]}"/><bool val="true"/></pair>'
    line = "<pair><int>0</int><int>0</int></pair>"
    request = f"<pair><pair><pair>{text}{after}</pair><int>0</int></pair>{line}</pair>"
    try:
      state = _state(self._call("Add", request, seconds))
      reply = self._call("Goal", "<unit/>", seconds)
    except Rejected:
      self._roll_back(len(self._sentences), seconds)
      raise
    self._sentences.append(sentence)
    self._states.append(state)
    notices = reply.iterfind(".//message/message_level[@val='notice']/../richpp")
    printed = "\n".join("".join(x.itertext()) for x in notices)
    if (lists := reply.find("value/option/goals")) is None:
      return Reply((), False, False, printed)
    focused, _, shelved, given_up = lists
    goals = tuple(Goal(tuple(map(_text, x[1])), _text(x[2])) for x in focused)
    return Reply(goals, len(shelved) > 0, len(given_up) > 0, printed)

  def close(self) -> None:
    if self._process:
      self._process.close()
    self._process, self._sentences, self._states = None, [], []

  def _roll_back(self, count: int, seconds: float) -> None:
    del self._sentences[count:], self._states[count + 1 :]
    self._call("Edit_at", f'<state_id val="{self._states[-1]}"/>', seconds)

  def _call(self, name: str, argument: str, seconds: float) -> ElementTree.Element:
    assert self._process, "Call go_to first."
    try:
      self._process.write(f'<call val="{name}">{argument}</call>'.encode(), seconds)
      data = self._process.read_until(b"</value>", seconds)
      text = data.decode(errors="replace").replace("&nbsp;", " ")
      reply = ElementTree.fromstring(f"<reply>{text}</value></reply>")
    except BrokenPipeError:
      self.close()
      raise InfrastructureError("Coq died between two sentences.") from None
    except (OSError, EOFError, ElementTree.ParseError) as error:
      self.close()
      raise Stopped(str(error) or f"No answer in {seconds} seconds.") from None
    if reply[-1].get("val") != "good":
      raise Rejected("".join(reply[-1].itertext()).strip())
    return reply


def _state(reply: ElementTree.Element) -> str:
  return next(reply[-1].iter("state_id")).attrib["val"]


def _text(element: ElementTree.Element) -> str:
  return " ".join("".join(element.itertext()).split())
