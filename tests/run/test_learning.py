"""The presets learn. These take minutes each, so they run only with `-m slow`."""

import commands
import pytest
import resources

import arl_jax
from arl_jax.config.methods import ONLINE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ONLINE)
def test_every_method_learns_the_quick_start(tmp_path, method):
  overrides = {"workdir": tmp_path, "algo.name": method}
  arl_jax.train(arl_jax.load_config("quickstart", overrides))
  assert arl_jax.evaluate(tmp_path)["success"] >= 0.6


@pytest.mark.parametrize(
  ("preset", "method", "seed"),
  [
    *[("quickstart", "grpo", seed) for seed in (0, 1, 2)],
    ("quickstart", "ppo", 0),
    ("smollm2_guess", None, 0),
  ],
)
def test_a_preset_wins_nine_games_in_ten(tmp_path, preset, method, seed):
  overrides = {"workdir": tmp_path, "seed": seed, "model.dtype": "float32"}
  config = arl_jax.load_config(
    preset, overrides | ({"algo.name": method} if method else {})
  )
  if preset == "smollm2_guess":
    resources.hub(config.model.name)
  arl_jax.train(config)
  assert arl_jax.evaluate(tmp_path)["success"] >= 0.9
  assert max(line["logprob_gap"] for line in commands.metrics(tmp_path)) < 1e-4
