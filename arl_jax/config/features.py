"""The flags of the optional features. All are off by default."""

import dataclasses
import re

from arl_jax.config.base import Settings, setting
from arl_jax.errors import UsageError

SELF, SCRIPTED = "self", "scripted"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchConfig(Settings):
  """Tree search over turns, in a compiled environment."""

  prefix = "search."

  simulations: int = setting(
    0, "The most turns that one search tries; 0 for no search.", least=0, most=4096
  )
  width: int = setting(8, "The most actions tried in one state.", least=1, most=256)
  exploration: float = setting(
    1.0, "Weight of the model's prior against the values, in units of reward.", least=0
  )
  turns: int = setting(
    0, "Only an episode's first so many turns may start a search; 0 for all.", least=0
  )
  episodes: int = setting(
    1, "Of each group in training that search. In `eval` all do.", least=1
  )
  imitation: float = setting(
    1.0, "Weight of the loss on the actions by which search won.", least=0
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryConfig(Settings):
  """What the agent forgets, and what it may keep."""

  prefix = "memory."

  forget_every: int = setting(
    0, "Turns after which a fresh context begins; 0 for never.", least=0
  )
  kept_turns: int = setting(
    1, "The last replies, each with its answer, that follow the task in it.", least=1
  )
  latents: int = setting(
    0, "Vectors that it gets: one from each of the last contexts.", least=0, most=64
  )
  slots: int = setting(0, "Entries in a keyed store; 0 for none.", least=0, most=256)
  keys: tuple[str, ...] = setting((), "The words that entries can be stored under.")
  actions: int = setting(
    2, "The most actions on the store between two in the environment.", least=1, most=16
  )
  lasting: bool = setting(False, "Whether the store outlasts the episode.")

  def __post_init__(self) -> None:
    super().__post_init__()
    object.__setattr__(self, "keys", tuple(map(str, self.keys)))
    if bool(self.slots) != bool(self.keys) or (self.lasting and not self.slots):
      raise UsageError(
        "A store needs both its size and its keys, as in --memory.slots=2 "
        "--memory.keys='[door, key, goal]'."
      )
    words = {x.lower() for x in self.keys if re.fullmatch(r"\w{1,32}", x)}
    if len(words) < len(self.keys) or len(words) > 256:
      raise UsageError(
        f"memory.keys must be up to 256 different single words, not {list(self.keys)}."
      )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReflectionConfig(Settings):
  """Several attempts at a task, with a turn for reflection between them."""

  prefix = "reflection."

  attempts: int = setting(1, "The most in an episode.", least=1, most=64)
  discount: float = setting(
    0.8, "Each attempt's rewards count this much less than the last's.", above=0, most=1
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfTrainingConfig(Settings):
  """Training with no given tasks, or with no given answers."""

  prefix = "self_training."

  propose: bool = setting(False, "The model sets the tasks that it trains on.")
  novelty: float = setting(
    1.0, "Taken from a proposal that the step has more than once.", least=0
  )
  vote: bool = setting(False, "The reward is for giving the group's commonest answer.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpponentConfig(Settings):
  """Who plays the other side, in an environment with seats."""

  prefix = "opponent."

  name: str = setting(
    SELF,
    "'self' for shared weights, 'scripted' for the environment's own player, or a "
    "frozen model: a hub name, a model's folder or a run.",
  )
  seat: int = setting(1, "The seat that it takes, from 0.", least=0)

  @property
  def model(self) -> str:
    """The frozen model's name; empty if there is none."""
    return "" if self.name in (SELF, SCRIPTED) else self.name


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig(Settings):
  """Images as observations."""

  prefix = "vision."

  size: int = setting(
    0, "The side of an observed image, in pixels; 0 for none.", least=0, most=2048
  )
  look: bool = setting(False, "Adds the action `look`, which zooms in on a quarter.")
  blank: bool = setting(False, "Shows black images, to test that the agent uses them.")

  def __post_init__(self) -> None:
    super().__post_init__()
    if (self.look or self.blank) and not self.size:
      raise UsageError("vision.look and vision.blank need images. Set --vision.size.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurriculumConfig(Settings):
  """Which tasks training plays. Evaluation always plays the environment's own."""

  prefix = "curriculum."

  adaptive: bool = setting(False, "Start at difficulty 1, and let it follow success.")
  target: float = setting(0.5, "The success that it aims at.", least=0, most=1)
  rate: float = setting(
    0.1, "Levels that it moves in a step, for each unit of success off target.", above=0
  )
  pool: int = setting(
    0, "How many tasks to keep that were sometimes solved.", least=0, most=2**20
  )
  pool_share: float = setting(
    0.5, "The share of groups that play one of those again.", above=0, most=0.95
  )
