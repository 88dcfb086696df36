"""Several attempts at a task."""

import agents
import pytest
import python_envs

from arl_jax import envs
from arl_jax.config.features import MemoryConfig, ReflectionConfig
from arl_jax.features.memory.store import Stored
from arl_jax.features.reflection import hosted
from arl_jax.features.reflection.compiled import Attempts
from arl_jax.hosted import scripted
from arl_jax.trajectory import Ending

THREE = ReflectionConfig(attempts=3, discount=0.5)


class Tips(envs.TextEnv):
  """A `tip` earns 0.3 and loses; `win` earns 1."""

  def __init__(self):
    commands = {"tip": "tip", "win": "win"}
    super().__init__(
      instructions="",
      task="Go.",
      replies={"end": "End."},
      commands=commands,
      max_turns=2,
    )

  def start(self, key, params):
    return 0, {}

  def act(self, key, world, command, params):
    won = command.chosen["win"]
    return envs.Outcome(world, self.say("end"), won, ~won, 0.3 + 0.7 * won)


def test_later_attempts_pay_less_and_failing_pays_nothing():
  game = agents.told(
    Attempts(Tips(), THREE), "tip", "anything", "retry", "x", "", "win"
  )
  failed = "You failed. Reflect, and retry."
  assert game.seen[1:] == (
    *(f"End.\n{failed}", "Start again."),
    *("Invalid.", f"Invalid.\n{failed}", "Start again."),
  )
  assert game.rewards == pytest.approx([0.3, -0.3, -0.1, -0.1, 0, 0.25])
  assert [x.asks for x in game.scenes] == [0, 1, 0, 0, 1, 0]
  assert [x.closes for x in game.scenes] == [0, 0, 1, 0, 0, 1]
  assert game.success


def test_the_last_failure_ends_the_episode():
  game = agents.told(Attempts(Tips(), THREE), *["tip", "retry"] * 3)
  assert (game.ending, len(game.said)) == (Ending.FAILURE, 5)
  assert sum(game.rewards) == pytest.approx(0.3 / 4)


@pytest.mark.slow
def test_the_store_outlasts_an_attempt():
  env = Attempts(Stored(Tips(), MemoryConfig(slots=1, keys=("a",))), THREE)
  agents.check_wrapped(env)
  game = agents.told(env, "write a", "tip", "retry", "retrieve a", "win")
  assert game.seen[-1] == "Stored: a.\nGo.\nGo."


def test_a_hosted_environment_begins_again_and_a_discounted_win_is_a_win():
  env = hosted.Attempts(python_envs.Coin(), THREE)
  played = scripted.play(env, {"side": "a", "number": 0}, ["b", "b", "Not b.", "a"])
  assert [x.text for x in played.steps[:3]] == [
    *("No.", "No.\nYou failed. Reflect, and retry.", "Start again.")
  ]
  assert played.success and played.reward == 0.5
