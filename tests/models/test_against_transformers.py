"""Float32 logits agree with transformers and PEFT, after loading and after export."""

import json

import jax
import numpy as np
import pytest
import resources
import transformers
from safetensors.numpy import load_file

from arl_jax import models, sharding
from arl_jax.models import Options, attention, saving

torch = pytest.importorskip("torch")

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(0, 50, (2, 8))
NEAR = np.arange(8)
# Only distances matter to RoPE, so positions near 2000 must see some near 0.
FAR = np.array([0, 1, 30, 500, 1200, 1998, 1999, 2000])
SIZES = {
  "vocab_size": 50,
  "hidden_size": 32,
  "intermediate_size": 48,
  "num_hidden_layers": 2,
  "num_attention_heads": 4,
  "num_key_value_heads": 2,
  "max_position_embeddings": 4096,
}
ORIGINAL = {"original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, **ORIGINAL}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}
YARN_TUNED = {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}
YARN_TUNED |= {"mscale": 1.0, "mscale_all_dim": 0.5}


def write(folder, family, **settings):
  """A random model saved by transformers, beside a config spelt as given."""
  config = {"model_type": family, **SIZES, **settings}
  (folder / "config.json").write_text(json.dumps(config))
  torch.manual_seed(0)
  model = transformers.AutoModelForCausalLM.from_config(
    transformers.AutoConfig.from_pretrained(folder)
  )
  for name, weight in model.named_parameters():
    torch.nn.init.normal_(weight, float("norm" in name), 0.2)
  model.save_pretrained(folder)
  (folder / "config.json").write_text(json.dumps(config))
  return folder


def load(source, **options):
  model = models.pretrained(source, Options(**options))
  return model, model.load(KEY, sharding.named(sharding.make_mesh()))


def logits(model, params, tokens, positions):
  attend = attention.causal(len(positions))
  hidden, _ = model.hidden(params, tokens, positions[None], attend, None)
  return hidden @ model.output_matrix(params).T


def reference(source):
  model, report = transformers.AutoModelForCausalLM.from_pretrained(
    source, dtype=torch.float32, output_loading_info=True
  )
  assert not any(report.values()), report
  return model


def assert_agree(model, params, *others, tokens=TOKENS, positions=NEAR, atol=1e-4):
  ours = jax.jit(logits, static_argnums=0)(model, params, tokens, positions)
  ids = torch.tensor(tokens)
  for other in others:
    with torch.no_grad():
      theirs = other(
        input_ids=ids,
        position_ids=torch.tensor(positions[None]),
        attention_mask=torch.ones_like(ids),
      ).logits.numpy()
    print("largest difference:", np.abs(ours - theirs).max())
    np.testing.assert_allclose(ours, theirs, atol=atol, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
  ("name", "stop"), [(resources.SMOLLM2, 2), (resources.GRANITE, 100257)]
)
def test_a_real_model(name, stop):
  name = resources.hub(name)
  text = (
    "<|im_start|>user\nGuess a digit from 1 to 9.<|im_end|>\n<|im_start|>assistant\n"
  )
  tokens = np.array([transformers.AutoTokenizer.from_pretrained(name).encode(text)])
  model, params = load(name)
  positions = np.arange(tokens.size)

  assert model.stop_ids == (stop,)
  assert_agree(
    model, params, reference(name), tokens=tokens, positions=positions, atol=1e-3
  )


@pytest.mark.parametrize(
  ("family", "settings"),
  [
    ("llama", {"num_key_value_heads": None, "tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    ("qwen2", {"rms_norm_eps": 1e-2, "rope_theta": 1e6}),
    ("qwen3", {"tie_word_embeddings": True}),
    ("qwen3", {"attention_bias": True, "head_dim": 16}),
  ],
)
def test_each_family_loads_and_exports(tmp_path, family, settings):
  model, params = load(write(tmp_path, family, **settings))
  models.export(model, params, tmp_path / "out")
  assert_agree(model, params, reference(tmp_path), reference(tmp_path / "out"))


@pytest.mark.parametrize(
  "rope",
  [
    {"rope_theta": 5e5},
    {"rope_scaling": {"type": "linear", "factor": 4.0}},
    {"rope_theta": 5e5, "rope_scaling": LLAMA3},
    {"rope_parameters": {"rope_theta": 5e5, **LLAMA3}},
    {"rope_theta": 1e6, "rope_scaling": YARN},
    {"rope_parameters": {"rope_theta": 1e4, **YARN, **YARN_TUNED}},
  ],
)
def test_rope_at_position_2000(tmp_path, rope):
  model, params = load(write(tmp_path, "llama", head_dim=64, **rope))
  models.export(model, params, tmp_path / "out")
  others = reference(tmp_path), reference(tmp_path / "out")
  assert_agree(model, params, *others, positions=FAR)


def test_tied_embeddings_take_one_step_as_in_torch(tmp_path):
  model, params = load(write(tmp_path, "llama", tie_word_embeddings=True))

  @jax.jit
  def step(params):
    gradient = jax.grad(lambda p: logits(model, p, TOKENS, NEAR)[..., 3].mean())(params)
    return jax.tree.map(lambda x, g: x - 0.1 * g, params, gradient)

  stepped = reference(tmp_path)
  stepped(torch.tensor(TOKENS)).logits[..., 3].mean().backward()
  for weight in stepped.parameters():
    weight.data -= 0.1 * weight.grad
  params = step(params)
  models.export(model, params, tmp_path / "out")

  assert "lm_head.weight" not in load_file(tmp_path / "out/model.safetensors")
  assert_agree(model, params, stepped, reference(tmp_path / "out"))


def test_a_tiny_model_exports_in_shards(tmp_path, monkeypatch):
  monkeypatch.setattr(saving, "SHARD_BYTES", 40_000)
  model = models.tiny(
    50, width=32, layers=2, heads=4, kv_heads=2, max_positions=16, stop_ids=(3,)
  )
  params = jax.jit(model.init)(KEY)
  models.export(model, params, tmp_path)
  exported = reference(tmp_path)

  assert (tmp_path / "model.safetensors.index.json").exists()
  assert exported.generation_config.eos_token_id == 3
  assert_agree(model, params, exported, atol=1e-5)


@pytest.mark.parametrize("frozen_layers", [0, 1])
def test_lora_merged_and_in_peft_format(tmp_path, frozen_layers):
  peft = pytest.importorskip("peft")
  (tmp_path / "base").mkdir()
  base = write(tmp_path / "base", "qwen2")
  model, params = load(base, lora_rank=3, lora_alpha=5.0, frozen_layers=frozen_layers)
  rng = np.random.default_rng(0)
  params = jax.tree.map(
    lambda x, trained: rng.normal(0, 0.2, x.shape).astype(x.dtype) if trained else x,
    params,
    model.trainable(params),
  )
  models.export(model, params, tmp_path / "merged")
  models.export(model, params, tmp_path / "adapter", adapter_only=True)
  adapted = peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "adapter"))

  assert_agree(model, params, reference(tmp_path / "merged"), adapted)
