"""What a run needs from an environment, whether it is compiled or hosted."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from arl_jax.config.agent import AgentConfig
from arl_jax.config.root import Config
from arl_jax.rollout.base import Rollout
from arl_jax.sampling.actions import ActionSpace
from arl_jax.sampling.policy import Policy
from arl_jax.text.chat import Chat
from arl_jax.trajectory import Trajectory


class Examples(NamedTuple):
  """An offline stage's examples. `encode` turns some into a `Dataset`'s input."""

  train: list[Any]
  test: list[Any]
  texts: Iterable[str]
  encode: Callable[[Policy, list[Any]], list[Any]] = lambda _, examples: examples


class Shown(NamedTuple):
  """An episode as text, with one more observation than actions, and its return."""

  observations: Sequence[str]
  actions: Sequence[str]
  ending: str
  total: float


class EnvSetup(abc.ABC):
  """An environment in all its wrappers, with the config that it was made from.

  Attributes:
    env: What the rollout plays.
    training: False if it is only to play test episodes.
  """

  hosted: bool

  def __init__(self, config: Config, env: Any, training: bool):
    self.config, self.env, self.training = config, env, training

  @abc.abstractmethod
  def texts(self) -> Iterable[str]:
    """Text with the words that a built-in tokenizer should have."""

  @abc.abstractmethod
  def action_space(self, agent: AgentConfig, chat: Chat) -> ActionSpace:
    """What the agent may answer."""

  @abc.abstractmethod
  def demonstrations(self, count: int, held_out: int) -> Examples:
    """So many episodes of the expert on training tasks, and on test tasks."""

  @abc.abstractmethod
  def show(self, player: str, ask: Callable[[str], str]) -> Iterator[Shown]:
    """Plays test tasks with the expert, at random, or with a person through `ask`."""

  @abc.abstractmethod
  def test_size(self, rollout: Rollout, stored: Config) -> tuple[int, int]:
    """The number of test tasks, and how many fit in a batch. `stored` is the run's."""

  @abc.abstractmethod
  def test_facts(self, policy: Policy, stored: Config, won: list[int]) -> dict:
    """What `eval.json` says of a test beside its scores."""

  def check_test(self, played: Trajectory) -> None:  # noqa: B027
    """Refuses a test batch whose tasks are not held out."""
