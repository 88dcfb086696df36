"""Requests to a local model, which a worker sends to the training process."""

from typing import NamedTuple


class Conversation(NamedTuple):
  """Messages by role. User (`asked`) and assistant alternate, the user first."""

  system: str
  asked: tuple[str, ...]
  replies: tuple[str, ...]


class Complete(NamedTuple):
  """The arguments of `consult.complete`."""

  model: str
  conversation: Conversation
  max_tokens: int
  seed: int
  temperature: float


class Weigh(NamedTuple):
  """The arguments of `consult.weigh`."""

  model: str
  conversation: Conversation
  words: tuple[str, ...]


class Score(NamedTuple):
  """The arguments of `consult.score`."""

  model: str
  conversation: Conversation


Request = Complete | Weigh | Score
