"""Vectors in place of tokens, and the image encoder's own contract."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax import models, sharding
from arl_jax.config.model import ModelConfig
from arl_jax.errors import UsageError
from arl_jax.models import Options, adoption, attention, products
from arl_jax.run.setup import loading
from arl_jax.text import tokenizers
from arl_jax.text.vocabulary import Vocabulary

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(0, 40, (2, 5))
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
MASK = np.array([[0, 1, 0, 0, 0], [0, 0, 1, 1, 0]], bool)
SIZES = {"width": 24, "layers": 2, "heads": 2, "kv_heads": 2, "max_positions": 16}


def tiny(**changes):
  return models.tiny(40, **{**SIZES, "image_size": 16, **changes})


def noise(model):
  rng = np.random.default_rng(1)
  return jax.tree.map(
    lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32),
    jax.eval_shape(model.init, KEY),
  )


def read(model, params, vectors=None, tokens=TOKENS):
  embedded = None if vectors is None else (vectors, MASK)
  positions, attend = np.arange(5)[None], attention.causal(5)
  return model.hidden(params, tokens, positions, attend, None, embedded)[0]


def test_a_vector_stands_for_the_token_whose_embedding_it_is():
  model = tiny(image_size=0)
  params = noise(model)
  vectors = np.where(MASK[..., None], params["embedding"][7], np.nan)

  found = jax.jit(lambda x: read(model, params, x))(vectors)
  expected = jax.jit(lambda x: read(model, params, tokens=x))(np.where(MASK, 7, TOKENS))
  gradient = jax.jit(jax.grad(lambda x: read(model, params, x).sum()))(vectors)

  np.testing.assert_allclose(found, expected, atol=1e-6)
  np.testing.assert_array_equal(np.abs(gradient).sum(-1) > 0, MASK)


@pytest.mark.parametrize(("layers", "tokens"), [(0, 1), (1, 4)])
def test_a_new_encoder_gives_vectors_as_large_as_embeddings(layers, tokens):
  model = tiny(vision_layers=layers, image_tokens=tokens)
  params = jax.jit(model.init)(KEY)
  vectors = jax.jit(model.see)(params, IMAGES)
  halved = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)

  assert (model.vision.size, model.vision.tokens) == (16, tokens)
  assert vectors.shape == (2, tokens, 24)
  assert 0.7 < vectors.std() / params["embedding"].std() < 1.4
  assert jax.eval_shape(model.see, halved, IMAGES).dtype == jnp.bfloat16


def test_an_image_of_another_size_is_resized():
  model = tiny(vision_layers=0)
  see, params = jax.jit(model.see), noise(model)
  small, exact = (
    np.full((1, *x, 3), (9, 99, 199), np.uint8) for x in [(5, 7), (16, 16)]
  )
  np.testing.assert_allclose(see(params, small), see(params, exact), atol=1e-4)


@pytest.mark.parametrize(
  ("options", "trained"),
  [({}, True), ({"lora_rank": 2}, False), ({"frozen_layers": 1}, False)],
)
def test_the_encoder_is_trained_only_with_the_whole_model(options, trained):
  model = tiny(options=Options(**options))
  params = noise(model)
  gradient = jax.jit(jax.grad(lambda p: (model.see(p, IMAGES) ** 2).sum()))(params)

  assert set(jax.tree.leaves(model.trainable(params)["vision"])) == {trained}
  assert bool(gradient["vision"]["patches"].any()) == trained


def test_the_encoder_survives_sharding_decoding_and_adoption(monkeypatch):
  monkeypatch.setattr(products, "worth_unstacking", lambda _: True)
  model, other = tiny(), tiny(options=Options(lora_rank=2, frozen_layers=1))
  params = noise(model)
  mesh = sharding.make_mesh(fsdp=2, tensor=2)
  split = jax.device_put(params, sharding.of_tree(mesh, params, model.axes(params)))
  adopted = jax.jit(lambda p: adoption.adopt(model, p, other, KEY))(params)

  found = jax.jit(lambda p: model.see(model.for_decoding(p), IMAGES))(split)

  np.testing.assert_allclose(found, jax.jit(model.see)(params, IMAGES), atol=1e-5)
  chex.assert_trees_all_equal(adopted["vision"], params["vision"])
  assert not split["vision"]["layers"]["up"]["kernel"].is_fully_replicated


def test_a_run_keeps_its_encoder(tmp_path):
  words = Vocabulary(tokenizers.builtin(["look"]))
  settings, mesh = ModelConfig(image_size=16, vision_layers=0), sharding.make_mesh()
  model = loading.policy_model(settings, None, lambda: words, mesh).model
  loading.save(tmp_path, words, {"": model})
  reopened = loading.policy_model(settings, tmp_path, lambda: words, mesh).model
  before, placeholder, after = reopened.image_frame(words)

  assert reopened.architecture == model.architecture
  assert (before, words.decode([placeholder]), after) == ([], "\x1a", [])


@pytest.mark.parametrize(
  ("attempt", "message"),
  [
    (lambda: tiny(image_tokens=2), "must be a square"),
    (lambda: tiny(image_tokens=9), "multiple of 12"),
    (lambda: tiny(patch_size=5), "multiple of 5"),
    (lambda: tiny().see({}, IMAGES / 255), "uint8.*got float64"),
    (lambda: tiny().see({}, IMAGES[0]), r"got uint8 \[16, 16, 3\]"),
    (lambda: tiny(image_size=0).see({}, IMAGES), "no image encoder"),
    (lambda: tiny(image_size=0).image_frame(None), "no image encoder"),
  ],
)
def test_refusals(attempt, message):
  with pytest.raises(UsageError, match=message):
    attempt()
