"""Calls an auxiliary model: an LLM judge, a reward model or a simulated user.

A model is a hub name, a folder, a run's folder, or an OpenAI-compatible endpoint, as in
`http://host:8000/v1#served-name`. This module imports no JAX, so workers can use it.
Their requests for local models are routed to the training process, which holds the
weights once.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import arl_jax
from arl_jax._utils import imports
from arl_jax.consult import endpoint
from arl_jax.consult.requests import Complete, Conversation, Request, Score, Weigh
from arl_jax.errors import UsageError

__all__ = ["complete", "score", "weigh"]

Messages = Sequence[Mapping[str, str]]
"""Chat messages: an optional system prompt, then user and assistant in turn."""


def complete(
  model: str,
  messages: Messages,
  *,
  max_tokens: int = 64,
  seed: int = 0,
  temperature: float = 0.0,
) -> str:
  """The model's completion of a conversation that ends with a user message.

  Raises:
    InfrastructureError: If an endpoint gives no usable reply.
    UsageError: If there is no such model, or an endpoint refuses the key.
  """
  if max_tokens < 1 or not 0 <= temperature < math.inf:
    raise UsageError(
      "max_tokens must be at least 1 and temperature at least 0; got "
      f"{max_tokens} and {temperature}."
    )
  model, conversation = _name(model), _conversation(messages, last="user")
  seed %= 2**31
  if endpoint.is_url(model):
    return endpoint.complete(
      model, messages, max_tokens=max_tokens, seed=seed, temperature=temperature
    )
  return _handler(Complete(model, conversation, max_tokens, seed, temperature))


def weigh(model: str, messages: Messages, words: Sequence[str]) -> list[float]:
  """The log-probability that a local model's reply starts with each word's first token.

  All are minus infinity if the messages do not fit in the model's context.
  """
  request = Weigh(_local(model), _conversation(messages, last="user"), tuple(words))
  return _handler(request)


def score(run: str, messages: Messages) -> float:
  """A reward model's score of a conversation that ends with an assistant message."""
  return _handler(Score(_local(run), _conversation(messages, last="assistant")))


def answer(request: Request) -> Any:
  """Serves a request in this process. A model is loaded on its first request."""
  return imports.load(arl_jax.LOCAL_MODELS)(request)


_handler: Callable[[Request], Any] = answer


def route(handler: Callable[[Request], Any] | None) -> None:
  """Sends requests for local models to `handler`. `None` restores `answer`."""
  global _handler
  _handler = handler or answer


def _name(model: str) -> str:
  if not model:
    raise UsageError(
      "Name a model: a hub name, a folder, or an endpoint as in http://HOST/v1#NAME."
    )
  return os.fspath(model)


def _local(model: str) -> str:
  if endpoint.is_url(model := _name(model)):
    raise UsageError("An endpoint only writes text. Name a local model or run here.")
  return model


def _conversation(messages: Messages, last: str) -> Conversation:
  roles, texts = ([x.get(key) for x in messages] for key in ("role", "content"))
  start = int(roles[:1] == ["system"])
  turns = [("user", "assistant")[i % 2] for i in range(len(roles) - start)]
  if roles[start:] != turns or turns[-1:] != [last]:
    raise UsageError(
      "After an optional system prompt, messages must alternate from the user's to the "
      f"{last}'s; got the roles {str(roles)[:120]}."
    )
  plain = tuple(text for text in texts if isinstance(text, str))
  if len(plain) != len(texts):
    raise UsageError("Each message needs text as its 'content'.")
  return Conversation(plain[0] if start else "", plain[start::2], plain[start + 1 :: 2])
