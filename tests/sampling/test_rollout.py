"""Whole batches of episodes, against chat templates and the environments' own rules."""

import itertools

import agents
import fake_tokenizers
import jax
import numpy as np
import pytest
import resources

from arl_jax.trajectory import Ending, Source


def play(built, state=None):
  return jax.device_get(jax.jit(built.rollout)(state or agents.random_state(built)))


def replies(built, trajectory, row):
  """The text of each of a row's actions, without its stop token."""
  tokens, decode = trajectory.rows.tokens, built.play.binding.chat.vocabulary.decode
  own = np.isin(tokens.source[row], [Source.SAMPLED, Source.FORCED])
  return [
    decode(tokens.ids[row][own & (tokens.turn[row] == turn)][:-1]).strip()
    for turn in range(trajectory.episodes.turns[row])
  ]


@pytest.mark.parametrize("family", ["llama2", "llama3", "smollm2"])
def test_an_episode_is_the_chat_templates_own_rendering(family, tmp_path):
  source = resources.hub(resources.SMOLLM2) if family == "smollm2" else str(tmp_path)
  if family != "smollm2":
    fake_tokenizers.FAMILIES[family]().save_pretrained(source)
  built = agents.learner(
    model__name="agents:Gpt",
    model__tokenizer=source,
    agent__system="Be brief.",
    agent__examples="[{user: Say 5., assistant: 5}]",
    env__options={"max_turns": 3},
  )
  t, env = play(built), built.play.env
  tokenizer = built.play.binding.chat.vocabulary.tokenizer
  assert set(t.episodes.ending) == {Ending.SUCCESS, Ending.TURN_LIMIT}
  for row, context in enumerate(agents.contexts(t)):
    key = jax.random.wrap_key_data(t.episodes.task_seed[row])
    secret = int(env.reset(key)[1].world)
    chat = [
      ("system", "Be brief."),
      ("user", "Say 5."),
      ("assistant", "5"),
      ("user", env.script.preface() + "You have 3 tries."),
    ]
    guesses = replies(built, t, row)
    for guess in guesses:
      chat += [
        ("assistant", guess),
        ("user", ["Lower.", "Higher."][int(guess) < secret]),
      ]
    want = tokenizer.apply_chat_template(
      [{"role": role, "content": text} for role, text in chat[:-1]], tokenize=False
    )
    if family == "llama3":
      want = want.replace(want.split("Date: ")[1][:11], "26 Jul 2024")
    assert context == tokenizer.encode(want.rstrip("\n"), add_special_tokens=False)
    assert t.episodes.success[row] == (int(guesses[-1]) == secret) == t.returns[row]
    assert str(secret) not in guesses[:-1]


@pytest.mark.slow
def test_an_episode_does_not_depend_on_the_rest_of_its_batch():
  small = agents.learner(
    model__name="agents:Gpt", rollout__groups=2, rollout__group_size=2
  )
  large = agents.learner(model__name="agents:Gpt", rollout__groups=16)
  few, many = agents.contexts(play(small)), agents.contexts(t := play(large))
  assert few == [many[i] for i in (0, 1, 4, 5)]
  assert len({tuple(context) for context in many}) > 8
  assert t.episodes.group.tolist() == np.repeat(range(16), 4).tolist()
  assert (t.episodes.task.reshape(16, 4) == t.episodes.task[::4, None]).all()

  # E4: a row that is cut leaves the others alone, and keeps what it had.
  room = large.play.binding.prefix_size + 12
  cut = play(
    agents.learner(model__name="agents:Gpt", rollout__groups=16, rollout__context=room)
  )
  assert {Ending.TOKEN_LIMIT, Ending.SUCCESS} <= set(cut.episodes.ending)
  for row, context in enumerate(agents.contexts(cut)):
    assert context == many[row][: len(context)]
    assert (context == many[row]) == (cut.episodes.ending[row] != Ending.TOKEN_LIMIT)


def test_a_constrained_agent_says_only_what_is_legal(monkeypatch):
  monkeypatch.syspath_prepend(resources.ROOT / "envs")
  shape = {"model__name": "agents:Gpt", "rollout__groups": 16}
  t = play(built := agents.learner(env__name="coins:Coins", **shape))
  assert (t.turns.valid.sum(-1) == t.episodes.turns).all()
  offered = (t.rows.tokens.allowed.choices >= 0).sum(-1)[t.rows.tokens.sampled]
  assert 2 <= offered.min() < offered.max() <= built.play.policy.actions.width


@pytest.mark.slow
def test_moves_of_varying_number_are_played_as_written():
  built = agents.learner(
    model__name="agents:Gpt", env__name="sokoban", rollout__groups=2
  )
  t = play(built)
  said = list(itertools.chain(*(replies(built, t, row) for row in range(8))))
  assert {len(reply.split()) for reply in said} == {1, 2}
  assert (t.turns.valid.sum(-1) == t.episodes.turns).all()


@pytest.mark.slow(first=True)
def test_a2_the_learner_sees_the_reasoning_that_the_template_would_drop(tmp_path):
  fake_tokenizers.qwen3().save_pretrained(tmp_path)
  built = agents.learner(
    model__layers=1, model__tokenizer=tmp_path, agent__thought_tokens=3
  )
  state = agents.random_state(built)
  _, metrics, played = jax.device_get(jax.jit(built.advance)(state))
  assert max(x.count("</think>") for x in agents.texts(built, played)) >= 4
  assert metrics["logprob_gap"] < 1e-5
  plain = jax.jit(agents.plain_scorer(built.policy, played))(state.weights)[0]
  np.testing.assert_allclose(played.rows.tokens.log_prob, plain, atol=1e-5)
