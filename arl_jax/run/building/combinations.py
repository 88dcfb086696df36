"""Which abilities cannot work together, or in a kind of environment, and why."""

from typing import Any

from arl_jax.abilities import SELF
from arl_jax.errors import UsageError
from arl_jax.hosted.base import HostedEnv
from arl_jax.learn.curriculum import Curriculum
from arl_jax.run.configuration.config import Config
from arl_jax.wrapping import PerturbConfig

HOSTED, MIXTURE, SEATS = (
  "a hosted environment",
  "a mixture",
  "an environment with seats",
)
_REWARD_MODEL, _TEACHER = "a reward model", "algo.teacher"
_NO_ANSWERS = "an environment without answers"
_PERTURB, _CURRICULUM = "the perturb flags", "a curriculum"
_SEARCH, _FORKS = "search.simulations", "algo.forks"
_STORE, _LATENTS, _ATTEMPTS = "memory.slots", "memory.latents", "reflection.attempts"
_PROPOSE, _VOTE, _PIXELS = "self_training.propose", "self_training.vote", "vision.size"

# Any of the first cannot go with any of the second, because of the third.
_CONFLICTS = [
  ((_SEARCH, _FORKS), (HOSTED,), "a Python process cannot be copied mid-episode"),
  ((_LATENTS, "memory.lasting", _PROPOSE), (HOSTED,), "it lives in the compiled step"),
  (("vision.look",), (HOSTED,), "the environment's own actions decide what it shows"),
  ((_SEARCH,), (SEATS,), "the tree assumes that one agent makes every move"),
  (
    (_SEARCH,),
    (_PROPOSE, _VOTE, _REWARD_MODEL),
    "search steers by the environment's true rewards",
  ),
  (
    (_SEARCH, _PROPOSE),
    ("algo.keep=won",),
    "the value head and the proposer must learn from failures too",
  ),
  (("memory.lasting",), ("algo.rounds",), "a group would inherit another's store"),
  (
    (_VOTE, "eval.choose=vote"),
    (SEATS, _NO_ANSWERS),
    "its last command is no answer",
  ),
  (
    (_FORKS,),
    (_REWARD_MODEL, _PROPOSE, _VOTE),
    "a fork earns only the environment's rewards",
  ),
  (
    (_STORE, _ATTEMPTS, _PIXELS, _PROPOSE, _PERTURB),
    (SEATS,),
    "it follows what one agent alone is shown",
  ),
  (
    (_STORE, _ATTEMPTS, _PIXELS, _PROPOSE),
    (MIXTURE,),
    "each member has its own commands and text",
  ),
  (
    (_PROPOSE,),
    (_STORE, _ATTEMPTS, _PIXELS, _PERTURB, _CURRICULUM, "algo.rounds"),
    "the proposer sets tasks of the plain environment, and chooses them itself",
  ),
  (
    (_VOTE,),
    (_PROPOSE, _ATTEMPTS, _CURRICULUM, "algo.keep=won", _REWARD_MODEL),
    "that needs to know which answers are right",
  ),
  (
    (_LATENTS, _PIXELS),
    (_REWARD_MODEL, _TEACHER, "opponent.name"),
    "another model reads only tokens",
  ),
  ((_PIXELS,), ("demos.steps",), "demonstrations hold no images"),
]


def check(config: Config, env: Any, training: bool) -> None:
  """Refuses a config that cannot work in this environment, which is still unwrapped."""
  hosted, algo, memory = isinstance(env, HostedEnv), config.algo, config.memory
  seats = () if hosted else env.seats
  used = {
    HOSTED: hosted,
    MIXTURE: not hosted and env.members,
    SEATS: seats,
    _NO_ANSWERS: hosted and not env.has_answers,
    "eval.choose=vote": config.eval.choose == "vote",
    _REWARD_MODEL: algo.reward_model or algo.process_reward_model,
    _PERTURB: config.perturb != PerturbConfig(),
    _SEARCH: config.search.simulations,
    _STORE: memory.slots,
    _LATENTS: memory.latents,
    _ATTEMPTS: config.reflection.attempts > 1,
    _PIXELS: config.vision.size,
    "memory.lasting": memory.lasting,
    "vision.look": config.vision.look,
    "opponent.name": config.opponent.model,
  }
  if training:
    used |= {
      _TEACHER: algo.teacher,
      _CURRICULUM: config.curriculum != Curriculum(),
      _FORKS: algo.forks,
      _PROPOSE: config.self_training.propose,
      _VOTE: config.self_training.vote,
      "algo.rounds": algo.rounds > 1,
      "algo.keep=won": algo.keep == "won",
      "demos.steps": config.demos.steps,
    }
  conflicts = [*_CONFLICTS]
  if not hosted:
    reason = "that acts on text, which the image replaces"
    conflicts.append(((_PIXELS,), (_PERTURB, _STORE), reason))
  for firsts, seconds, reason in conflicts:
    for first in filter(used.get, firsts):
      for second in filter(used.get, seconds):
        raise UsageError(f"{first} cannot go with {second}: {reason}. Leave one out.")
  if config.opponent.name != SELF and config.opponent.seat >= len(seats):
    raise UsageError(
      f"{config.env.name} has no seat {config.opponent.seat} for an opponent. Leave "
      "--opponent.name out, or choose an environment with seats, such as tictactoe."
    )
  closes = not hosted and env.contexts > 1
  if memory.latents and not (memory.forget_every or used[_ATTEMPTS] or closes):
    raise UsageError(
      "memory.latents passes vectors from one context to the next, and there is only "
      "one. Set --memory.forget_every."
    )
