"""Fresh contexts, latents and the store, compiled and hosted."""

import random
import re

import agents
import fake_tokenizers
import jax
import numpy as np
import pytest

import arl_jax
from arl_jax import envs
from arl_jax.config.features import MemoryConfig
from arl_jax.envs import scripted
from arl_jax.features.memory import hosted_store
from arl_jax.features.memory.store import Stored
from arl_jax.hosted import scripted as hosted_scripted
from arl_jax.rollout.actor import ActorState
from arl_jax.run import build
from arl_jax.run.setup import resolving
from arl_jax.run.training import demos
from arl_jax.suite.guess import HostedGuess
from arl_jax.trajectory import Source

STORE = MemoryConfig(slots=2, keys=("Ann", "Ben", "Carl"))


@pytest.mark.slow
def test_a_fresh_context_has_the_task_and_the_very_tokens_of_the_last_turn():
  built = agents.learner(
    model__layers=1,
    env__name="recall",
    agent__thought_tokens=3,
    memory__forget_every=1,
    memory__latents=2,
  )
  state = agents.random_state(built)
  _, metrics, trajectory = jax.device_get(jax.jit(built.advance)(state))
  assert metrics["logprob_gap"] < 1e-5
  tokens = jax.tree.map(
    lambda x: x.reshape(16, 10, *x.shape[1:]), trajectory.rows.tokens
  )
  for episode, turns in enumerate(trajectory.episodes.turns):
    own = jax.tree.map(lambda x, i=episode: x[i], tokens)
    assert (own.source[turns:] == Source.PADDING).all() and turns >= 7
    for turn in range(1, turns):
      note = own.ids[turn - 1][own.said[turn - 1]].tolist()
      assert own.ids[turn][1 : 1 + len(note)].tolist() == note
      assert {*own.turn[turn][own.said[turn]]} == {turn}
      assert not own.log_prob[turn][~own.sampled[turn]].any()
      older, newest = own.vector[turn][own.source[turn] == Source.LATENT]
      before = own.vector[turn - 1][own.source[turn - 1] == Source.LATENT]
      np.testing.assert_array_equal(older, before[-1] if turn > 1 else 0)
      assert np.mean(newest**2) == pytest.approx(1, abs=1e-3)
  for text in filter(None, agents.texts(built, trajectory)):
    assert text.count("<|assistant|>") <= 2


def test_a_context_is_no_larger_in_a_longer_episode():
  def longest(**more):
    return agents.learner(env__name="recall", **more).play.longest

  longer = {"env__options": {"difficulty": 30}}
  assert longest(memory__forget_every=1) == longest(memory__forget_every=1, **longer)
  assert longest() < longest(**longer)


@pytest.mark.parametrize(
  "ability",
  [
    {"memory__forget_every": 2},
    {"reflection__attempts": 2, "memory__forget_every": 3},
  ],
)
@pytest.mark.slow
def test_a_hosted_episode_forgets_and_retries_as_a_compiled_one(ability, tmp_path):
  fake_tokenizers.chatml().save_pretrained(tmp_path)
  same = {"model__tokenizer": str(tmp_path), "model__layers": 1, **ability}
  same |= {"rollout__groups": 2, "rollout__group_size": 3}
  compiled = agents.learner(**same)
  want = agents.played(compiled)
  env, keys = envs.make("guess"), jax.random.wrap_key_data(want.episodes.task_seed[::3])
  secrets = [int(env.reset_env(key, env.default_params)[1].world) for key in keys]
  built = agents.learner(**same, env__name="hosted_guess")
  places = [x["secret"] for x in HostedGuess().generate(False)]
  got = agents.hosted(built, agents.random_state(built), [*map(places.index, secrets)])
  ours, theirs = ([*filter(None, agents.texts(compiled, x))] for x in (got, want))
  assert ours == theirs and len(ours) > 6
  np.testing.assert_allclose(got.turns.reward, want.turns.reward, atol=1e-6)
  np.testing.assert_array_equal(got.episodes.ending, want.episodes.ending)


def test_demonstrations_are_cut_into_the_rollouts_contexts():
  config = arl_jax.load_config("token_memory", {"demos.episodes": 1, "demos.batch": 1})
  fitter, _ = build.assemble(resolving.resolve(demos.stage(config)), None)
  decode, cities = fitter.policy.actions.chat.vocabulary.decode, {}
  rows = [row for (row,) in fitter.dataset.train]
  assert len(rows) == 8
  for row, before in zip(rows, [None, *rows], strict=False):
    prompt, reply = decode(row.ids[row.labels < 0]), decode(row.ids[row.labels > 0])
    message = prompt.rpartition("<|user|>")[2].splitlines()[-1]
    cities |= dict(re.findall(r"(\w+) moves to (\w+)", message))
    note = "".join(f" {cities.get(x, '?')}" for x in ("Ann", "Ben", "Carl", "Dan"))
    assert reply.startswith(note + "\n")
    assert prompt.count("<|assistant|>") == 1 + (before is not None)
    assert before is None or decode(before.ids[before.labels > 0]) in prompt


def test_the_store_by_hand():
  game = agents.told(
    Stored(envs.make("guess", max_turns=5), STORE),
    *("write Ann", "write ann", "1", "write Ben", "write Carl", "2", "delete Ann"),
    *("retrieve Ben", "retrieve Ben", "2", "retrieve Ann", "update Ben", "9"),
    seed=1,
  )
  assert game.seen[1:13] == (
    *["Stored: Ann.\nYou have 5 tries."] * 2,
    "Stored: Ann.\nHigher.",
    *["Stored: Ann Ben.\nHigher."] * 3,
    "Stored: Ben.\nHigher.",
    "Stored: Ben.\nHigher.\nHigher.",
    *["Stored: Ben.\nHigher."] * 4,
  )
  # A key that is held, a full store, a third action in a row, a key that is not held.
  assert [i for i, x in enumerate(game.rewards[:13]) if x < 0] == [1, 4, 8, 10]


def test_the_hosted_store_follows_the_same_rules_at_random():
  rng, env = random.Random(0), Stored(envs.make("guess"), STORE)
  commands = [f"{x} {y}" for x in hosted_store.VERBS for y in STORE.keys] + [
    *"123456789"
  ]
  key, python = jax.random.key(0), hosted_store.Stored(HostedGuess(), STORE)
  won = [
    x
    for x in scripted.play(env, lambda *_: rng.choice(commands), key, 200)
    if x.success
  ]
  assert len(won) > 40
  for game in won:
    twin = hosted_scripted.play(python, {"secret": int(game.said[-1])}, game.said)
    first = twin.first.partition("\n")[2]
    replies = [x.text.replace(first, game.seen[0]) for x in twin.steps]
    assert replies == [*game.seen[1:], game.last]
    assert [x.info.get("valid", True) for x in twin.steps] == [
      x >= 0 for x in game.rewards
    ]


def test_a_hosted_agent_stores_its_own_words():
  env = hosted_store.Stored(HostedGuess(), STORE)
  said = ["write Ann: 5 is too low", "5", "retrieve Ann"]
  played = hosted_scripted.play(env, {"secret": 7}, said)
  assert played.steps[-1].text == "Stored: Ann.\n5 is too low\nHigher."


@pytest.mark.slow
def test_a_stored_environment_keeps_the_contract_and_its_expert_still_wins():
  env = Stored(envs.make("recall"), STORE)
  agents.check_wrapped(env)
  games = scripted.play(env, env.expert, jax.random.key(0), 50)
  assert all(x.success and min(x.rewards) == 0 for x in games)
  assert {x.split()[0] for game in games for x in game.said} >= {*hosted_store.VERBS}


@pytest.mark.slow
def test_a_lasting_store_is_what_the_groups_next_episodes_begin_with():
  built = agents.learner(
    model__layers=1, memory__slots=1, memory__keys=["a", "b"], memory__lasting=True
  )
  advance, state = jax.jit(built.advance), agents.uniform_state(built)
  state = state.replace(carried=built.hooks.init(built.play.blank()))
  after, _, first = advance(state)
  best = np.argmax(first.returns.reshape(4, 4), 1) + 4 * np.arange(4)
  np.testing.assert_array_equal(after.carried["store"], first.episodes.store[best])
  held = np.repeat(after.carried["store"][:, :, 0] >= 0, 4, 0)
  assert held.any()
  for text, own in zip(agents.texts(built, advance(after)[2]), held, strict=True):
    found = re.search(r"assistant\|>(\d|update \w|retrieve \w)<.*?Stored: (\w+)", text)
    if found and found.start() == text.index("assistant|>"):
      assert found[2] == ("ab"[own.argmax()] if own.any() else "nothing")


def test_a_wrapped_worlds_hash_does_not_count_the_turns():
  env = Stored(envs.make("guess"), MemoryConfig(slots=1, keys=("a",)))
  _, state = env.reset_env(jax.random.key(0), env.default_params)
  inner = state.world.inner

  def hashed(**changes):
    changed = state.replace(world=state.world._replace(inner=inner.replace(**changes)))
    return ActorState(jax.tree.map(lambda x: x[None], changed), *[None] * 5).world_hash[
      0
    ]

  other = jax.tree.map(lambda x: x + 1, inner.world)
  assert hashed() == hashed(time=inner.time + 1) != hashed(world=other)
