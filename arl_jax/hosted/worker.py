"""The main loop of a worker process, which plays one episode after another."""

import contextlib
import math
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from arl_jax import consult
from arl_jax._utils import strings
from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.hosted import scripted
from arl_jax.hosted.base import HostedEnv, Step, Task, checked

MAX_CHARACTERS = 1_000_000
"""A longer message is truncated in the middle."""


class Reset(NamedTuple):
  """Asks for a new episode."""

  task: Task
  seed: int


class Seen(NamedTuple):
  """The answer to a `Reset` or to an action: a `Step`, with its defaults filled in."""

  text: str
  legal: tuple[str, ...] = ()
  tools: Sequence[Mapping[str, Any]] = ()
  reward: float = 0.0
  terminated: bool = False
  truncated: bool = False
  success: bool = False
  valid: bool = True
  unsafe: bool = False
  tool_calls: float = 0.0
  from_tool: bool = False
  state: int = 0
  answer: int = 0
  closes: bool = False
  asks: bool = False
  image: Any = None


class Fault(NamedTuple):
  """The answer when the environment fails. `kind` is one of `FAULTS`."""

  kind: str
  detail: str


FAULTS = TIMEOUT, EXCEPTION, CRASH, INFRASTRUCTURE = (
  "timeout",
  "exception",
  "crash",
  "infrastructure",
)


class Question(NamedTuple):
  """A request to a local model, whose weights are in the training process."""

  request: Any


def answer(env: HostedEnv, request: Reset | str, constrained: bool) -> Seen:
  """Resets or steps an environment, and checks what it returns."""
  name = type(env).__name__
  if isinstance(request, Reset):
    step, tools = checked(env, Step(env.reset(*request))), list(env.tools())
  else:
    step, tools = checked(env, env.step(request)), []
  if not math.isfinite(step.reward):
    raise ValueError(f"{name} gave the reward {step.reward}.")
  text, info = _sanitized(step.text), step.info
  ended = step.terminated or step.truncated or info.get("unsafe")
  legal = env.legal() if constrained and not ended else None
  if isinstance(legal, str):
    raise UsageError(f"{name}.legal must return a list of commands, not one text.")
  is_not_answer = isinstance(request, Reset) or info.get("tool_calls")
  given = str(info.get("answer", "" if is_not_answer else request))
  return Seen(
    text,
    legal=tuple(map(_sanitized, legal or ())),
    tools=tools,
    reward=float(step.reward),
    terminated=bool(step.terminated),
    truncated=bool(step.truncated),
    success=scripted.succeeded(step),
    valid=bool(info.get("valid", True)),
    unsafe=bool(info.get("unsafe")),
    tool_calls=float(info.get("tool_calls", 0)),
    from_tool=bool(info.get("from_tool")),
    state=zlib.crc32(_sanitized(str(info.get("state", text))).encode()),
    answer=zlib.crc32(" ".join(_sanitized(given).lower().split()).encode()),
    closes=bool(env.closes_contexts and info.get("closes")),
    asks=bool(info.get("asks")),
    image=env.image() if env.sends_images and not ended else None,
  )


def main(descriptor: int, parent: int) -> None:
  """Serves requests from a socket until the socket is closed."""
  threading.Thread(target=_die_with_parent, args=(parent,), daemon=True).start()
  pipe = Connection(descriptor)
  os.set_inheritable(descriptor, False)

  def ask_parent(request: Any) -> Any:
    pipe.send(Question(request))
    if isinstance(reply := pipe.recv(), Exception):
      raise reply
    return reply

  consult.route(ask_parent)
  with contextlib.suppress(EOFError, ConnectionError):
    sys.path[:], recipe, constrained = pipe.recv()
    _serve(pipe, lambda: pickle.loads(recipe)(), constrained)


def _serve(pipe: Connection, make: Callable[[], HostedEnv], constrained: bool) -> None:
  env = None
  try:
    while True:
      request = pipe.recv()
      reply: Seen | Fault | UsageError
      try:
        env = env or make()
        reply = answer(env, request, constrained)
      except UsageError as error:
        reply = UsageError(str(error))
      except Exception as error:
        outside = isinstance(error, InfrastructureError | ConnectionError)
        detail = "".join(traceback.format_exception(error, limit=-4))[-4000:]
        reply = Fault(INFRASTRUCTURE if outside else EXCEPTION, detail.rstrip())
      pipe.send(reply)
      if isinstance(reply, Fault):  # The next episode gets a fresh instance.
        env = _close(env)
  finally:
    _close(env)


def _close(env: HostedEnv | None) -> Any:
  if env is not None:
    with contextlib.suppress(Exception):
      env.close()


def _sanitized(text: str) -> str:
  return strings.encodable(strings.truncate_middle(text, MAX_CHARACTERS, ""))


def _die_with_parent(parent: int) -> None:
  """Kills this process and its children if the trainer dies while a step hangs."""
  while os.getppid() == parent:
    time.sleep(1)
  time.sleep(5)  # An idle worker closes its environment meanwhile.
  os.killpg(0, signal.SIGKILL)
