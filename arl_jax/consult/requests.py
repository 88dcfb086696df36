"""What can be asked of a local model. A worker sends these to the training process."""

from typing import NamedTuple


class Conversation(NamedTuple):
  """Messages by role. The user speaks first, and the two take turns."""

  system: str
  asked: tuple[str, ...]
  replies: tuple[str, ...]


class Complete(NamedTuple):
  """The request of `complete`."""

  model: str
  conversation: Conversation
  max_tokens: int
  seed: int
  temperature: float


class Weigh(NamedTuple):
  """The request of `weigh`."""

  model: str
  conversation: Conversation
  words: tuple[str, ...]


class Score(NamedTuple):
  """The request of `score`."""

  model: str
  conversation: Conversation


Request = Complete | Weigh | Score
