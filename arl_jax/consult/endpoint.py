"""A client for the chat completions of an OpenAI-compatible server."""

import http.client
import json
import math
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any

from arl_jax.errors import ActionError, InfrastructureError, UsageError

# Not OPENAI_API_KEY, which would then be sent to whatever server a config names.
KEY = "ARL_JAX_API_KEY"
TIMEOUT = "ARL_JAX_API_TIMEOUT"
# Less than the step timeout, so that a silent server is not blamed on the agent.
_SECONDS = 20.0
_TOO_LONG = re.compile("context|too long", re.IGNORECASE)
_PAUSES = (0.0, 0.25, 0.5, 1.0)
_MAX_BYTES = 2**20


def is_url(model: str) -> bool:
  """Whether a model name is an endpoint's URL."""
  return model.lower().startswith(("http://", "https://"))


def complete(url: str, messages: Sequence[Mapping[str, str]], **settings: Any) -> str:
  """The reply of the model at `url`, which may end in `#` and the model's name."""
  address, name = _parse(url)
  body = {"messages": [dict(x) for x in messages], **settings}
  body |= {"model": name} if name else {}
  headers = {"Content-Type": "application/json"}
  if key := _key():
    headers["Authorization"] = f"Bearer {key}"
  request = urllib.request.Request(address, json.dumps(body).encode(), headers)
  deadline = time.monotonic() + _seconds()
  cause = "timed out"
  for pause in _PAUSES:
    if time.monotonic() + pause >= deadline:
      break
    time.sleep(pause)
    try:
      status, reply = _post(request, deadline)
    except (OSError, http.client.HTTPException) as error:
      cause = _quote(str(error))
      continue
    if status == 200:
      return _content(address, reply)
    cause = f"HTTP {status} {_quote(reply.decode(errors='replace'))}".strip()
    if status in (401, 403):
      raise UsageError(f"{address} refused access ({cause}). Put a valid key in {KEY}.")
    if status in (404, 405) or 300 <= status < 400:
      raise UsageError(
        f"{address} does not serve {name or 'a model'} ({cause}). Give the server's "
        "final address and the model's name, as in http://HOST/v1#NAME."
      )
    if status == 413 or (status in (400, 422) and _TOO_LONG.search(cause)):
      # Any other error drops the episode, so long replies would go unjudged.
      raise ActionError(f"{address} finds the request too long: {cause}")
    if status < 500 and status not in (408, 429):
      break
  raise InfrastructureError(f"{address} gave no reply: {cause}")


def _parse(url: str) -> tuple[str, str]:
  """The address to post to, and the model name. Errors never quote the URL."""
  base, _, name = url.partition("#")
  try:
    parts = urllib.parse.urlsplit(base)
    valid = parts.hostname and parts.port != 0 and base.isascii() and " " not in base
  except ValueError:
    valid = False
  if not valid:
    raise UsageError("An endpoint is named as in http://HOST:PORT/v1#NAME.")
  if "@" in parts.netloc or parts.query:
    raise UsageError(
      "An endpoint's URL is stored with the run, so it may hold no password or query. "
      f"Put the key in {KEY}."
    )
  route = "/chat/completions"
  return base.rstrip("/").removesuffix(route) + route, name


def _key() -> str:
  key = os.environ.get(KEY, "").strip()
  if not (key.isascii() and key.isprintable()):
    raise UsageError(f"{KEY} must be one line of ASCII. Set it to the key alone.")
  return key


def _seconds() -> float:
  try:
    seconds = float(os.environ.get(TIMEOUT, _SECONDS))
  except ValueError:
    seconds = 0.0
  if not 0 < seconds < math.inf:
    raise UsageError(f"{TIMEOUT} must be a number of seconds above 0.")
  return seconds


class _NoRedirects(urllib.request.HTTPRedirectHandler):
  """Refuses redirects, since urllib would send the API key to the new address."""

  def redirect_request(self, *_: Any, **__: Any) -> None:
    return None


def _post(request: urllib.request.Request, deadline: float) -> tuple[int, bytes]:
  """The status and the body. Reading stops just after `_MAX_BYTES`."""
  opener = urllib.request.build_opener(_NoRedirects)
  try:
    response = opener.open(request, timeout=max(deadline - time.monotonic(), 0.01))
  except urllib.error.HTTPError as error:
    response = error
  body = bytearray()
  with response:
    while len(body) <= _MAX_BYTES and (piece := response.read1(2**16)):
      if time.monotonic() > deadline:
        raise TimeoutError("timed out")
      body += piece
  return response.status, bytes(body)


def _content(address: str, reply: bytes) -> str:
  if len(reply) > _MAX_BYTES:
    raise InfrastructureError(f"{address} sent more than {_MAX_BYTES:,} bytes.")
  try:
    # The content is null after a refusal, or if reasoning used up `max_tokens`.
    content = json.loads(reply)["choices"][0]["message"]["content"] or ""
  except (ValueError, LookupError, TypeError, RecursionError):
    content = None
  if not isinstance(content, str):
    shown = _quote(reply.decode(errors="replace"))
    raise InfrastructureError(f"{address} sent no chat completion: {shown}")
  return content


def _quote(text: str) -> str:
  """A server's message on one short line, with any echo of the API key masked."""
  if key := _key():
    text = text.replace(key, "***")
  return " ".join(text.split())[:200]
