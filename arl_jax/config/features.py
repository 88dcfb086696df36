"""The flags of the optional features. All are off by default."""

import re

from arl_jax.config.base import Settings, section, setting
from arl_jax.errors import UsageError

SELF, SCRIPTED = "self", "scripted"


@section("search.")
class SearchConfig(Settings):
  """Monte Carlo tree search (MCTS) over turns, in a compiled environment."""

  simulations: int = setting(0, least=0, most=4096)
  """The maximum number of simulated turns in one search; 0 for no search."""
  width: int = setting(8, least=1, most=256)
  """The maximum number of actions that a search tries in one state."""
  exploration: float = setting(1.0, least=0)
  """The weight of the policy's prior against the values, in units of reward."""
  turns: int = setting(0, least=0)
  """Start a search only in this many first turns of an episode; 0 for every turn."""
  episodes: int = setting(1, least=1)
  """The number of episodes per training group that search. In `eval`, all do."""
  imitation: float = setting(1.0, least=0)
  """The weight of the imitation loss on the actions with which search succeeded."""


@section("memory.")
class MemoryConfig(Settings):
  """The agent's memory: context resets, latent vectors and a key-value store."""

  forget_every: int = setting(0, least=0)
  """Start a fresh context after every this many turns; 0 for never."""
  kept_turns: int = setting(1, least=1)
  """The number of last turns that a fresh context repeats after the task."""
  latents: int = setting(0, least=0, most=64)
  """Latent memory: a fresh context gets a vector from this many earlier contexts."""
  slots: int = setting(0, least=0, most=256)
  """The number of entries in the agent's key-value store; 0 for no store."""
  keys: tuple[str, ...] = setting(())
  """The words that the agent may use as keys of the store."""
  actions: int = setting(2, least=1, most=16)
  """The maximum number of store commands between two actions in the environment."""
  lasting: bool = setting(False)
  """Keep the store's contents from one episode to the next."""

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


@section("reflection.")
class ReflectionConfig(Settings):
  """Several attempts at a task, with a turn for reflection between them."""

  attempts: int = setting(1, least=1, most=64)
  """The maximum number of attempts in an episode; 1 for no reflection."""
  discount: float = setting(0.8, above=0, most=1)
  """The weight of each attempt's rewards, relative to the previous attempt's."""


@section("self_training.")
class SelfTrainingConfig(Settings):
  """Self-training, on tasks that the model proposes or on rewards without labels."""

  propose: bool = setting(False)
  """The model proposes the tasks that it trains on."""
  novelty: float = setting(1.0, least=0)
  """The penalty for proposing a task that the same batch has more than once."""
  vote: bool = setting(False)
  """Majority voting in place of labels: reward the group's most common answer."""


@section("opponent.")
class OpponentConfig(Settings):
  """The opponent, in a multi-agent environment (one with seats)."""

  name: str = setting(SELF)
  """'self' for self-play, 'scripted' for the environment's own player, or a frozen
  model: a hub name, or a model's or a run's folder."""
  seat: int = setting(1, least=0)
  """The seat (player index) that the opponent takes, counting from 0."""

  @property
  def model(self) -> str:
    """The frozen model's name; empty if there is none."""
    return "" if self.name in (SELF, SCRIPTED) else self.name


@section("vision.")
class VisionConfig(Settings):
  """Images as observations."""

  size: int = setting(0, least=0, most=2048)
  """The side of an image observation, in pixels; 0 for text observations."""
  look: bool = setting(False)
  """Add the action `look`, which zooms in on a quarter of the image."""
  blank: bool = setting(False)
  """Show black images, as an ablation that tests whether the agent uses its images."""

  def __post_init__(self) -> None:
    super().__post_init__()
    if (self.look or self.blank) and not self.size:
      raise UsageError("vision.look and vision.blank need images. Set --vision.size.")


@section("curriculum.")
class CurriculumConfig(Settings):
  """The curriculum, which chooses the training tasks. Evaluation ignores it."""

  adaptive: bool = setting(False)
  """Start at difficulty 1, and adapt the difficulty to the success rate. In a hosted
  environment, stop drawing the tasks that are always solved."""
  target: float = setting(0.5, least=0, most=1)
  """The success rate that the adaptive curriculum aims for."""
  rate: float = setting(0.1, above=0)
  """After each step, the difficulty moves by this rate times (success - target)."""
  solved_after: int = setting(1, least=1, most=100)
  """Hosted: a task counts as solved after this many groups in a row with no failure."""
  revisit: float = setting(0.1, least=0, most=1)
  """Hosted: the chance that a solved task is still played when its turn comes."""
  pool: int = setting(0, least=0, most=2**20)
  """The size of a pool of sometimes-solved tasks to sample again; 0 for no pool."""
  pool_share: float = setting(0.5, above=0, most=0.95)
  """The largest share of a batch's groups that take their task from the pool."""
