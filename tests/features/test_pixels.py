"""Images as observations, compiled and hosted."""

import contextlib

import agents
import jax
import numpy as np
import pytest

from arl_jax import envs
from arl_jax.config.features import VisionConfig
from arl_jax.features.vision.compiled import Pixels
from arl_jax.trajectory import Source

COLOURS = {"_": (255, 255, 255), "H": (0, 0, 0), "G": (0, 200, 0), "P": (255, 0, 0)}
EYES = {"model__layers": 1, "model__image_size": 8, "model__image_tokens": 4}


@pytest.mark.slow
def test_the_image_is_the_map_and_look_shows_a_quarter_of_it():
  lake, key = envs.make("frozenlake"), jax.random.key(3)
  text = lake.text(lake.reset_env(key, lake.default_params)[0])
  want = np.array([[COLOURS[x] for x in row.split()] for row in text.splitlines()])
  env, params = Pixels(lake, VisionConfig(size=32, look=True)), lake.default_params
  agents.check_wrapped(env)
  task, state = env.reset_env(key, params)
  assert env.text(task) == ""
  np.testing.assert_array_equal(
    env.render(state.world, params), want.repeat(8, 0).repeat(8, 1)
  )
  _, state, *_ = env.step_env(key, state, envs.as_bytes("look bottom left", 20), params)
  zoomed = want[2:, :2].repeat(16, 0).repeat(16, 1)
  np.testing.assert_array_equal(env.render(state.world, params), zoomed)
  blank = Pixels(lake, VisionConfig(size=32, look=True, blank=True))
  assert not blank.render(state.world, params).any()


@pytest.mark.slow
def test_the_learner_sees_the_samplers_images_and_trains_the_encoder():
  built = agents.learner(
    **EYES,
    env__name="frozenlake",
    env__options={"max_turns": 5},
    vision__size=7,
    memory__forget_every=2,
    algo__name="ppo",
    optim__name="sgd",
    train__microbatch_tokens=64,
  )
  state = agents.random_state(built)
  after, metrics, played = jax.device_get(jax.jit(built.advance)(state))
  assert metrics["logprob_gap"] < 1e-5
  tokens, places = played.rows.tokens, played.rows.tokens.source == Source.IMAGE
  assert {*places.sum(1)} == {0, 4, 8, 12}  # The task's, and one for each turn after.
  assert not any(
    " _ " in x.rpartition("Reply with")[2] for x in agents.texts(built, played)
  )
  image = tokens.pixels[0][places[0]][:4].ravel()[:147].reshape(1, 7, 7, 3)
  want = built.policy.model.see(state.weights["model"], image)[0]
  np.testing.assert_allclose(tokens.vector[0][places[0]][:4], want, atol=1e-5)
  moved = jax.tree.map(np.not_equal, after.params, jax.device_get(state.params))
  for path, x in jax.tree.leaves_with_path(moved["model"]["vision"]):
    assert x.any() or "key" in str(path), path  # Softmax ignores the keys' bias.


@pytest.mark.slow
def test_a_hosted_environments_images_reach_sampler_and_learner():
  built = agents.learner(
    **EYES,
    env__name="python_envs:Lamp",
    vision__size=8,
    memory__forget_every=1,
    rollout__groups=2,
    rollout__group_size=3,
  )
  with contextlib.closing(built):
    state = agents.random_state(built)
    played = agents.hosted(built, state, [0, 1])
  tokens = played.rows.tokens
  for row in np.flatnonzero(played.rows.length):
    pixels = tokens.pixels[row][tokens.source[row] == Source.IMAGE].reshape(-1, 3)
    assert len(pixels) == 64 * (1 + row % 2)
    assert (pixels == ([255, 0, 0] if row < 6 else [0, 0, 255])).all()
  first = tokens.vector[[0, 6]][tokens.source[[0, 6]] == Source.IMAGE]
  assert np.abs(first[:4] - first[4:]).max() > 0.01
  assert jax.jit(built.update)(state, played)[1]["logprob_gap"] < 1e-5
