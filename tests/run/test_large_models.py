"""The presets for large models, from their shapes alone."""

import json
import os
import re
import subprocess
import sys

import fake_tokenizers
import jax
import pytest
import resources

import arl_jax
from benchmarks import workloads

# From each model's published config.json, and the number of weights on its model card.
_COMMON = "model_type vocab_size hidden_size intermediate_size num_hidden_layers"
_COMMON += " num_attention_heads num_key_value_heads head_dim tie_word_embeddings"
MODELS = {
  "qwen2.5_1.5b": (["qwen2", 151_936, 1536, 8960, 28, 12, 2, 128, True], 1.54e9),
  "qwen3_4b": (["qwen3", 151_936, 2560, 9728, 36, 32, 8, 128, True], 4.02e9),
  "llama3.1_8b": (["llama", 128_256, 4096, 14_336, 32, 32, 8, 128, False], 8.03e9),
}


def stand_in(preset, folder):
  """A folder with the model's architecture and style of tokenizer, but no weights."""
  config = dict(zip(_COMMON.split(), MODELS[preset][0], strict=True))
  config |= {"max_position_embeddings": 32_768, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
  (folder / "config.json").write_text(json.dumps(config))
  style = fake_tokenizers.llama3 if "llama" in preset else fake_tokenizers.qwen3
  style().save_pretrained(folder)
  return str(folder)


@pytest.mark.parametrize("preset", MODELS)
def test_a_preset_builds_without_weights(preset, tmp_path):
  overrides = {"model.name": stand_in(preset, tmp_path), "mesh.fsdp": -1}
  state = arl_jax.build(arl_jax.load_config(preset, overrides)).layout.abstract
  assert sum(x.size for x in jax.tree.leaves(state.params)) == pytest.approx(
    MODELS[preset][1], rel=0.005
  )


@pytest.mark.parametrize(
  ("preset", "weights"), [("qwen3.5_4b", 4.21e9), ("qwen3_30b_a3b", 30.5e9)]
)
def test_a_preset_for_tasks_builds_without_weights(preset, weights, tmp_path):
  (tmp_path / "config.json").write_text(json.dumps(workloads.PRESETS[preset][0]))
  fake_tokenizers.qwen3().save_pretrained(tmp_path)
  overrides = {
    "model.name": tmp_path,
    "tasks.path": resources.ROOT / "envs/my_tasks.csv",
  }
  state = arl_jax.build(arl_jax.load_config(preset, overrides)).layout.abstract
  found = sum(x.size for x in jax.tree.leaves(state.params))
  assert found == pytest.approx(weights, rel=0.005)


@pytest.mark.slow
def test_the_8b_preset_compiles_for_64_devices_and_none_holds_a_whole_tensor(
  tmp_path, monkeypatch
):
  monkeypatch.setenv(
    "XLA_FLAGS", f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path / 'programs'}"
  )
  monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
  flags = ["--config=llama3.1_8b", "--model.dtype=bfloat16", "--dry_run"]
  flags.append(f"--model.name={stand_in('llama3.1_8b', tmp_path)}")
  printed = subprocess.run(
    [sys.executable, "-m", "arl_jax", "train", *flags],
    check=True,
    stdout=subprocess.PIPE,
    text=True,
  ).stdout
  print(printed)
  sizes = {use: float(x) for use, x in re.findall(r"  (\w.*?) +(\S+) GiB", printed)}
  assert sizes["trained weights"] == pytest.approx(8.03e9 * 4 / 64 / 2**30, abs=0.01)
  assert sizes["total, at the peak"] < 32

  (program,) = tmp_path.glob("programs/*train_step*after_optimizations.txt")
  shapes = set(re.findall(r"(?:f32|bf16)\[([\d,]+)\]", program.read_text()))
  axes = [shape.split(",") for shape in shapes]
  assert ["32", "3584", "256"] in axes  # One device's part of the MLP's weights.
  for whole in ("128256", "14336"):
    assert not [shape for shape in axes if whole in shape and "4096" in shape]
  assert ["4096", "4096"] not in axes
