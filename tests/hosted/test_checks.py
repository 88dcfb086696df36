"""`check_env` on hosted environments."""

import random

import pytest
import python_envs

from arl_jax import UsageError, envs, testing
from arl_jax.hosted import HostedEnv, Step
from arl_jax.suite import guess


class Careless(guess.HostedGuess):
  def step(self, action):
    return super().step(str(int(action)))


class Unseeded(guess.HostedGuess):
  def reset(self, task, seed):
    return super().reset(task, seed) + str(random.SystemRandom().random())


class Short(guess.HostedGuess):
  def step(self, action):
    return Step("")[:4]


def test_sound_ones_pass(monkeypatch):
  resets, reset = [], guess.HostedGuess.reset
  monkeypatch.setattr(
    guess.HostedGuess, "reset", lambda *x: resets.append(x[2]) or reset(*x)
  )
  testing.check_env("hosted_guess")
  assert resets == [0, 0, 1, 1, 2, 2, 3, 3]  # Four tasks, twice each from one seed.
  testing.check_env(python_envs.Coin(), tasks=[{"side": "c", "number": 1}])


def test_a_task_must_be_plain_data():
  with pytest.raises(testing.ContractError, match="plain data"):
    testing.check_env("hosted_guess", tasks=[{"secret": lambda: 1}])


@pytest.mark.parametrize(
  ("kind", "cause"),
  [(Careless, "raised ValueError"), (Unseeded, "second time"), (Short, "must return")],
)
def test_each_breach_is_named(kind, cause):
  with pytest.raises(testing.ContractError, match=cause):
    testing.check_env(kind())


@pytest.mark.parametrize("name", envs.names(hosted=True))
def test_a_built_in_one_is_made_or_says_what_it_needs(name, monkeypatch):
  monkeypatch.setattr("importlib.util.find_spec", lambda *_: None)
  monkeypatch.setattr("shutil.which", lambda *_: None)
  try:
    assert isinstance(envs.make(name), HostedEnv)
  except UsageError as error:
    assert any(fix in str(error) for fix in ("install", "--env.options")), error
