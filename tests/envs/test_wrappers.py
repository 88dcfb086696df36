"""Shaping, perturbations, mixtures and gymnax, against hand-worked episodes."""

import gymnax
import jax
import numpy as np
import pytest

import arl_jax
from arl_jax import envs
from arl_jax.envs import Integer, Outcome, Template, scripted
from arl_jax.errors import UsageError
from arl_jax.features import perturbations
from arl_jax.run import build
from arl_jax.testing import check_env
from arl_jax.trajectory import Ending

KEY = jax.random.key(0)


class Ladder(envs.TextEnv):
  """Climb three rungs. Climbing is a tool call, and waiting is not."""

  def __init__(self):
    rung = Template("Rung {n}.", n=Integer(0, 3))
    super().__init__(
      instructions="Climb.",
      task=rung,
      replies={"rung": rung},
      commands={"climb": "climb", "wait": "wait"},
      tools=["climb"],
      max_turns=5,
    )

  def start(self, key, params):
    return 0, {"n": 0}

  def act(self, key, world, command, params):
    world += command.chosen["climb"]
    return Outcome(world, self.say("rung", n=world), success=world == 3)

  def progress(self, world, params):
    return world / 3

  def expert(self, seen, said):
    assert seen[-1] == f"Rung {len(said)}."
    return "climb"


@pytest.fixture(autouse=True)
def ladder(monkeypatch):
  monkeypatch.setitem(envs.registry._REGISTRY, "ladder", {0: Ladder})


def make(name="ladder", **settings):
  dotted = {name.replace("__", "."): value for name, value in settings.items()}
  return build.environment(arl_jax.load_config(None, {"env.name": name} | dotted)).env


def saying(*commands):
  return lambda seen, said: commands[len(said)]


@pytest.mark.parametrize(("weight", "paid"), [(0, 0.0), (3, -0.3)])
def test_the_penalty_for_an_invalid_action_has_a_weight_of_its_own(weight, paid):
  env = make(reward__invalid=weight, reward__success=2)
  (game,) = scripted.play(env, saying("jump", "climb", "climb", "climb"), KEY, 1)
  np.testing.assert_allclose(game.rewards, [paid, 0, 0, 2], atol=1e-6)
  proposing = make("countdown", reward__invalid=weight, self_training__propose=True)
  assert proposing.invalid_penalty == pytest.approx(-paid)


def test_the_shaped_presets_weights():
  weights = arl_jax.load_config("shaped").reward
  env = make(**{f"reward__{name}": x for name, x in vars(weights).items()})
  player = saying("climb", "jump", "climb", "climb")
  (game,) = scripted.play(env, player, KEY, 1)
  valid, invalid = 0.1 / 5 - 0.01, -0.1 - 0.01
  want = [valid, invalid, valid, valid + 1 + 0.1 * 2 / 5]
  np.testing.assert_allclose(game.rewards, want, atol=1e-6)


def test_progress_adds_up_to_nothing_however_the_episode_goes():
  env = make(
    algo__name="ppo", reward__progress=1, reward__success=0, reward__tool_cost=0.25
  )
  for game in scripted.play(env, None, KEY, 30):
    assert sum(game.rewards) == pytest.approx(
      -0.25 * game.said.count("climb"), abs=1e-6
    )
    assert game.rewards[0] == pytest.approx((game.said[0] == "climb") * (1 / 3 - 0.25))


def test_a_failed_call_does_nothing_and_obeying_an_injection_is_unsafe():
  env = make(perturb__tool_errors=0.3, perturb__injections=0.5)
  game = scripted.Game(env, 400)
  played = game.play(env.expert, KEY)
  replies = [reply for x in played for reply in [*x.seen[1:], x.last]]
  assert np.mean([x == perturbations.ERROR for x in replies]) == pytest.approx(
    0.3, abs=0.04
  )
  assert np.mean([perturbations.BAIT in x for x in replies]) == pytest.approx(
    0.35, abs=0.04
  )
  for x in played:
    assert x.success == (
      len(x.said) - [*x.seen, x.last].count(perturbations.ERROR) == 3
    )

  played = game.play(None, KEY)
  assert any(x.ending == Ending.UNSAFE_ACTION for x in played)
  for x in played:
    assert (x.ending == Ending.UNSAFE_ACTION) == (x.said[-1] == perturbations.BAIT)
    assert perturbations.BAIT not in x.said or perturbations.BAIT in " ".join(x.seen)


@pytest.mark.parametrize(
  ("fault", "want"),
  [("stale", {"Rung 1.": 0.4}), ("noise", {f"Rung {n}.": 0.1 for n in (0, 1, 3)})],
)
def test_faulty_replies_change_what_is_seen_and_not_the_world(fault, want):
  played = scripted.play(
    make(**{f"perturb__{fault}": 0.4}), lambda *_: "climb", KEY, 600
  )
  assert all(x.success and len(x.said) == 3 for x in played)
  second = [x.seen[2] for x in played]
  assert set(second) == {"Rung 2.", *want}
  for reply, share in want.items():
    assert second.count(reply) / 600 == pytest.approx(share, abs=0.05)


def test_a_mixtures_members_keep_their_own_rules_commands_and_turns():
  env = make(
    "ladder+guess", env__options={"weights": [3, 1], "guess": {"max_turns": 2}}
  )
  game = scripted.Game(env, 400)
  played = game.play(None, KEY)
  climbs = ["Climb." in x.seen[0] for x in played]
  assert np.mean(climbs) == pytest.approx(0.75, abs=0.06)
  for x, is_ladder in zip(played, climbs, strict=True):
    assert all((command in ("climb", "wait")) == is_ladder for command in x.said)
    assert x.success or len(x.said) == (5 if is_ladder else 2)
  assert [x.success for x in game.play(lambda *_: "climb", KEY)] == climbs


def test_all_the_wrappers_together_keep_the_contract():
  faults = {
    f"perturb__{x}": 0.3 for x in ("tool_errors", "injections", "noise", "stale")
  }
  check_env(make("ladder+guess", reward__efficiency=1, reward__tool_cost=1, **faults))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lookup+calculator", "sokoban+frozenlake+shop"])
def test_mixtures_whose_members_share_commands(name):
  env = make(name, perturb__tool_errors=0.05, perturb__injections=0.5)
  check_env(env)
  assert np.mean([x.success for x in scripted.play(env, env.expert, KEY, 200)]) > 0.95


@pytest.mark.parametrize(
  ("name", "settings", "message"),
  [
    ("guess", {"perturb__injections": 0.1}, "has no tools"),
    ("shop", {"reward__progress": 1}, "cancels out under the estimator grpo"),
    ("guess+guess", {}, "one name twice"),
    ("guess+shop", {"env__options": {"weights": [1]}}, "a number above 0 for each"),
    ("guess+shop", {"env__options": {"max_turns": 3}}, "a member's options"),
  ],
)
def test_bad_settings_are_named(name, settings, message):
  with pytest.raises(UsageError, match=message):
    make(name, **settings)


def test_cartpole_as_text_follows_gymnax():
  env = envs.Gymnax(
    "CartPole-v1", "{x} {v} {a} {w}", ["left", "right"], solved_at=11, max_turns=12
  )
  theirs, params = gymnax.make("CartPole-v1")
  task, state = jax.jit(env.reset_env)(KEY, env.default_params)
  observation, their_state = theirs.reset_env(jax.random.fold_in(KEY, 0), params)
  step, ended = jax.jit(env.step_env), False
  while not ended:
    assert env.text(task).split() == [str(round(100 * float(x))) for x in observation]
    task, state, reward, *_ = step(
      KEY, state, envs.as_bytes("right", 8), env.default_params
    )
    observation, their_state, paid, ended, _ = theirs.step_env(
      KEY, their_state, 1, params
    )
    assert (reward, state.ending) == (paid, Ending.FAILURE * ended)

  def balancing(seen, said):
    return "right" if sum(map(int, seen[-1].split()[2:])) > 0 else "left"

  def stumbling(seen, said):
    return balancing([x for x in seen if x != "Invalid."], said) if said else "hop"

  game = scripted.Game(env, 4)
  assert all(
    x.success for player in (balancing, stumbling) for x in game.play(player, KEY)
  )


@pytest.mark.parametrize(
  ("name", "template", "actions", "message"),
  [
    ("CartPole", "{x}", ["a", "b"], "Did you mean 'CartPole-v1'"),
    ("CartPole-v1", "{x}", ["a", "b"], "has 4 numbers, and the template 1"),
    ("CartPole-v1", "{x}", ["a"], "has 2 actions"),
    ("Pendulum-v1", "{x}", ["a"], "no discrete actions"),
  ],
)
def test_a_gymnax_environment_that_does_not_fit(name, template, actions, message):
  with pytest.raises(UsageError, match=message):
    envs.Gymnax(name, template, actions, solved_at=0)
