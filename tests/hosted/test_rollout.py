"""The hosted rollout and its learner, with real workers and a tiny model."""

import dataclasses
import functools

import agents
import fake_tokenizers
import jax
import numpy as np
import pytest
import python_envs

from arl_jax import UsageError
from arl_jax.rollout import hosted
from arl_jax.rollout.base import Windowing
from arl_jax.rollout.blank import Shape
from arl_jax.suite import guess
from arl_jax.trajectory import Ending, Source, Support

pytestmark = pytest.mark.xdist_group("hosted_rollout")

CONTEXT = 300


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
  folder = tmp_path_factory.mktemp("tokenizer")
  fake_tokenizers.chatml().save_pretrained(folder)
  return str(folder)


def play(built, state, chosen):
  return agents.hosted_batch(built.play, state, chosen)


def test_guess_gives_the_tokens_and_the_update_of_the_compiled_rollout(tokenizer):
  same = {
    "model__tokenizer": tokenizer,
    "model__layers": 1,
    "algo__name": "ppo",
    "optim__name": "sgd",
    "optim__learning_rate": 1.0,
    "reward__efficiency": 0.5,
    "reward__token_cost": 0.01,
  }
  compiled = agents.learner(**same)
  state = agents.random_state(compiled)
  after, metrics, want = jax.device_get(jax.jit(compiled.advance)(state))
  env, keys = compiled.play.env, jax.random.wrap_key_data(want.episodes.task_seed[::4])
  secrets = [int(env.reset_env(key, env.default_params)[1].world) for key in keys]

  # Only two groups are live at once.
  built = agents.learner(**same, env__name="hosted_guess", rollout__workers=8)
  places = [x["secret"] for x in guess.HostedGuess().generate(False)]
  state = agents.random_state(built)
  got = play(built, state, [places.index(x) for x in secrets]).trajectory
  assert agents.contexts(got) == agents.contexts(want)
  assert len({*want.episodes.turns}) > 1
  size = want.rows.tokens.ids.shape[1]
  for name in ("source", "turn", "log_prob", "value"):
    ours, theirs = (getattr(x.rows.tokens, name)[:, :size] for x in (got, want))
    np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=name)
  np.testing.assert_array_equal(got.episodes.ending, want.episodes.ending)
  np.testing.assert_allclose(got.turns.reward, want.turns.reward, atol=1e-6)

  updated, measured = jax.jit(built.update)(state, got)
  changes = [
    jax.tree.map(np.subtract, x.params, state.params) for x in (updated, after)
  ]
  agents.assert_trees_close(*changes)
  assert measured["logprob_gap"] < 1e-5
  np.testing.assert_allclose(measured["loss"], metrics["loss"], atol=1e-5)


@pytest.fixture(scope="module")
def acting(tokenizer):
  """A group for each kind of task, sharded over four devices."""
  built = agents.learner(
    model__tokenizer=tokenizer,
    model__layers=1,
    env__name="python_envs:Acting",
    agent__command_tokens=3,
    rollout__groups=8,
    rollout__group_size=2,
    rollout__cohorts=1,
    rollout__context=CONTEXT,
    rollout__kept_turns=2,
    rollout__choices=4,
    rollout__step_timeout=5,
    reward__invalid=2,
    algo__name="ppo",
    mesh__fsdp=2,
    mesh__tensor=2,
  )
  state = agents.random_state(built)
  return built, state, play(built, state, range(8))


def of(kind):
  return 2 * python_envs.KINDS.index(kind) + np.arange(2)


@pytest.mark.slow
def test_each_fault_has_its_ending_and_earlier_rewards_are_kept(acting):
  built, _, (t, faults, _) = acting
  assert dict(zip(python_envs.KINDS, t.episodes.ending[::2], strict=True)) == {
    "fine": Ending.SUCCESS,
    "long": Ending.TURN_LIMIT,
    "hang": Ending.TIMEOUT,
    "raise": Ending.ENVIRONMENT_ERROR,
    "die": Ending.FAILURE,
    "outage": Ending.ENVIRONMENT_ERROR,
    "bad_reset": Ending.ENVIRONMENT_ERROR,
    "wordy": Ending.ENVIRONMENT_ERROR,
  }
  assert t.episodes.turns[::2].tolist() == [2, 7, 2, 2, 2, 2, 0, 0]
  assert faults == dict.fromkeys(faults, 2) | {"infrastructure": 4, "action": 0}
  decode, contexts = built.policy.actions.chat.vocabulary.decode, Shape.of(t).contexts
  for i in [*of("hang"), *of("die")]:
    said = decode(agents.contexts(t)[i * contexts]).split("assistant\n")[1]
    want = [0.25 * said.startswith("left<"), 2 * -0.1]
    np.testing.assert_allclose(t.turns.reward[i, :2], want)
    assert t.turns.costs["tool_calls"][i].tolist()[:2] == [2, 0]


@pytest.mark.slow
def test_commands_are_the_turns_legal_ones_or_free_where_it_lists_none(acting):
  built, _, (t, *_) = acting
  decode, tokens = built.policy.actions.chat.vocabulary.decode, t.rows.tokens
  said = (tokens.source == Source.SAMPLED) | (tokens.source == Source.FORCED)
  legal = [["left", "left twice", "up"], ["left", "right"]]
  for row, turn in {(r, tokens.turn[r, i]) for r, i in np.argwhere(said)}:
    here = said[row] & (tokens.turn[row] == turn)
    supports = {*tokens.allowed.support[row, here & tokens.sampled[row]]}
    if turn % 3 == 2:
      assert supports == {Support.ANY}
    else:
      assert supports == {Support.LISTED}
      assert decode(tokens.ids[row, here]).removesuffix("<|im_end|>") in legal[turn % 3]


@pytest.mark.slow
def test_a_long_episode_goes_on_with_its_task_and_its_last_turns(acting):
  built, _, (t, *_) = acting
  decode, tokens = built.policy.actions.chat.vocabulary.decode, t.rows.tokens
  contexts = agents.contexts(t)
  assert max(map(len, contexts)) <= CONTEXT
  for episode in of("long"):
    rows = np.flatnonzero((t.rows.episode == episode) & (t.rows.length > 0))
    assert len(rows) > 1
    turns = [sorted({*tokens.turn[row, tokens.sampled[row]]}) for row in rows]
    assert [x for own in turns for x in own] == list(range(7))
    for before, row, own in zip(rows, rows[1:], turns[1:], strict=False):
      old, new = decode(contexts[before]), decode(contexts[row])
      task, _, rest = new.partition("assistant\n")
      assert old.startswith(task)
      assert "Your luck is" in task
      assert rest.split("<|im_end|>")[0] + "<|im_end|>" in old
      assert f"Turn {own[0]} heard" in rest


@pytest.mark.slow
def test_the_learner_agrees_with_the_sampler_and_skips_the_infrastructures_faults(
  acting,
):
  built, state, (t, *_) = acting
  log_prob, _, value = jax.jit(agents.plain_scorer(built.policy, t))(state.weights)
  np.testing.assert_allclose(log_prob, t.rows.tokens.log_prob, atol=2e-5)
  np.testing.assert_allclose(value, t.rows.tokens.value, atol=2e-5)

  update = jax.jit(built.update)

  def after_reward_for(kind):
    rewards = t.turns.rewards["task"].copy()
    rewards[of(kind)[0], 0] += 5
    return update(state, t.with_rewards(task=rewards))[0].params

  unchanged, metrics = update(state, t)
  assert metrics["logprob_gap"] < 1e-5
  assert metrics["ending/environment_error"] == 0.5
  same = functools.partial(jax.tree.map, np.array_equal, unchanged.params)
  for kind in "outage", "raise", "wordy":
    assert jax.tree.all(same(after_reward_for(kind)))
  assert not jax.tree.all(same(after_reward_for("hang")))


@pytest.mark.slow
def test_a_larger_shape_holds_the_same_batch(acting):
  built, _, (t, *_) = acting
  large = built.play.resized(t.with_rewards(reward_model=t.turns.valid * 2.0))
  np.testing.assert_array_equal(large.turns.rewards["reward_model"], t.turns.valid * 2)
  assert Shape.of(large) == (CONTEXT, CONTEXT, 7) != Shape.of(t)
  used = [
    [
      (x.rows.episode[i], row)
      for i, row in enumerate(agents.contexts(x))
      if x.rows.length[i]
    ]
    for x in (large, t)
  ]
  assert used[0] == used[1]
  assert large.rows.episode.tolist() == np.repeat(range(16), 7).tolist()


@pytest.mark.slow
def test_other_prompts_and_turns_compile_nothing(acting):
  built, state, _ = acting
  engine = built.play.engine
  play(built, state, [1, 0, 0])
  assert engine.tick._cache_size() == len(engine.sizes.budgets)


@pytest.mark.slow
@pytest.mark.parametrize("order", [{"cohorts": 99}, {"schedule": "eager"}])
def test_a_small_pool_few_workers_and_any_order_play_the_same_episodes(acting, order):
  built, state, _ = acting
  chosen = [1, 0, 1, 1, 0, 1]
  changes = {"cache_tokens": CONTEXT, "workers": 9, **order}
  config = dataclasses.replace(built.play.config, **changes)
  tight = hosted.HostedRollout(built.policy, built.play.env, config, Windowing())
  got, want = (agents.hosted_batch(x, state, chosen) for x in (tight, built.play))
  assert got.usage["recomputed"] > 0 == want.usage["recomputed"]
  assert agents.contexts(got.trajectory) == agents.contexts(want.trajectory)
  np.testing.assert_array_equal(got.trajectory.returns, want.trajectory.returns)


@pytest.mark.slow
def test_with_one_context_a_long_episode_is_cut_and_the_critic_sees_on(acting):
  built, state, _ = acting
  config = dataclasses.replace(built.play.config, contexts=1)
  short = hosted.HostedRollout(built.policy, built.play.env, config, Windowing())
  short.engine = built.play.engine
  short.close()
  t = agents.hosted_batch(short, state, [1, 0]).trajectory
  assert (
    t.episodes.ending[:4].tolist() == [Ending.TOKEN_LIMIT] * 2 + [Ending.SUCCESS] * 2
  )
  assert (t.rows.bootstrap[:4] != 0).tolist() == [True, True, False, False]
  assert max(map(len, agents.contexts(t))) <= CONTEXT


@pytest.mark.parametrize(
  ("kind", "cause"), [("bad_reset", "no such level"), ("wordy", "--rollout.context")]
)
def test_a_first_batch_with_nothing_to_play_stops_before_compiling(
  tokenizer, kind, cause
):
  built = agents.learner(
    model__tokenizer=tokenizer,
    env__name="python_envs:Acting",
    rollout__context=CONTEXT,
    rollout__group_size=2,
  )
  with pytest.raises(UsageError, match=f"(?s)No episode .*{cause}"):
    play(built, agents.random_state(built), [python_envs.KINDS.index(kind)])
  assert built.play.engine.tick._cache_size() == 0


@pytest.mark.slow
def test_a_trie_that_is_too_wide_names_the_flag(acting):
  with pytest.raises(UsageError, match=r"5 ways.*--rollout\.choices"):
    acting[0].policy.actions.trie([[7, i] for i in range(5)])
