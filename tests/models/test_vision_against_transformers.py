"""Float32 logits after an image agree with transformers' Idefics3."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import resources
import transformers

from arl_jax import models, sharding
from arl_jax.errors import UsageError
from arl_jax.models import Options, attention, saving
from arl_jax.text import tokenizers
from arl_jax.text.chat import Chat
from arl_jax.text.vocabulary import Vocabulary

torch = pytest.importorskip("torch")

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY = jax.random.key(0)
TOKENS = np.array([[3, 9, 49, 49, 49, 49, 9, 20, 21]])
IMAGE = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3), np.uint8)
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
TEXT = {"vocab_size": 50, "hidden_size": 32, "num_key_value_heads": 2, **LAYERS}
VISION = {"hidden_size": 24, "image_size": 16, "patch_size": 4, **LAYERS}


def write(folder, **settings):
  """A random model saved by transformers."""
  config = transformers.Idefics3Config(
    text_config=dict(TEXT), vision_config=dict(VISION), image_token_id=49, **settings
  )
  torch.manual_seed(0)
  model = transformers.Idefics3ForConditionalGeneration(config)
  for name, weight in model.named_parameters():
    torch.nn.init.normal_(weight, float("norm" in name and "weight" in name), 0.2)
  model.save_pretrained(folder)
  return folder


def load(source, **options):
  model = models.pretrained(source, Options(**options))
  return model, model.load(KEY, sharding.named(sharding.make_mesh()))


def reference(source):
  model, report = transformers.AutoModelForImageTextToText.from_pretrained(
    source, dtype=torch.float32, output_loading_info=True
  )
  assert not any(report.values()), report
  return model


def logits(model, params, tokens=TOKENS, image=IMAGE):
  mask, size = tokens == model.vision.token_id, tokens.size

  @jax.jit
  def run(params, image):
    vectors = model.see(params, image)[:, jnp.maximum(mask.cumsum() - 1, 0)]
    hidden, _ = model.hidden(
      params,
      tokens,
      np.arange(size)[None],
      attention.causal(size),
      None,
      (vectors, mask),
    )
    return hidden @ model.output_matrix(params).T

  return np.asarray(run(params, image))


def assert_agree(ours, *others, atol=1e-4, **inputs):
  pixels = torch.tensor(IMAGE).permute(0, 3, 1, 2)[None] / 127.5 - 1
  inputs = inputs or {"input_ids": torch.tensor(TOKENS), "pixel_values": pixels}
  for other in others:
    with torch.no_grad():
      theirs = other(**inputs).logits.numpy()
    print("largest difference:", np.abs(ours - theirs).max())
    np.testing.assert_allclose(ours, theirs, atol=atol, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_a_random_model_loads_and_exports(tmp_path, tied):
  model, params = load(write(tmp_path, tie_word_embeddings=tied))
  models.export(model, params, tmp_path / "out")
  assert_agree(logits(model, params), reference(tmp_path), reference(tmp_path / "out"))


@pytest.mark.parametrize("layers", [0, 1])
def test_a_tiny_model_exports(tmp_path, layers):
  sizes = {"width": 32, "layers": 1, "heads": 4, "kv_heads": 2, "max_positions": 16}
  model = models.tiny(
    50, **sizes, image_size=16, image_tokens=4, vision_layers=layers, image_token_id=49
  )
  params = jax.jit(model.init)(KEY)
  models.export(model, params, tmp_path)
  assert_agree(logits(model, params), reference(tmp_path), atol=1e-5)


def test_lora_merged_and_in_peft_format(tmp_path):
  peft = pytest.importorskip("peft")
  base = write(tmp_path / "base")
  model, params = load(base, lora_rank=3, frozen_layers=1)
  rng = np.random.default_rng(0)
  params = jax.tree.map(
    lambda x, trained: rng.normal(0, 0.1, x.shape).astype(x.dtype) if trained else x,
    params,
    model.trainable(params),
  )
  models.export(model, params, tmp_path / "merged")
  models.export(model, params, tmp_path / "adapter", adapter_only=True)
  adapted = peft.PeftModel.from_pretrained(reference(base), str(tmp_path / "adapter"))

  assert sum("lora_" in name for name, _ in adapted.named_parameters()) == 7 * 2
  assert_agree(logits(model, params), reference(tmp_path / "merged"), adapted)


def test_other_pixel_statistics_are_refused(tmp_path):
  settings = {"image_mean": [0.48, 0.46, 0.41]}
  (write(tmp_path) / "preprocessor_config.json").write_text(json.dumps(settings))
  with pytest.raises(UsageError, match=r"image_mean \[0.48"):
    models.pretrained(tmp_path)


@pytest.mark.slow
def test_smolvlm(tmp_path):
  model, params = load(resources.hub(SMOLVLM))
  words = Vocabulary(tokenizers.load(SMOLVLM))
  chat = Chat(words, stop_ids=model.stop_ids)
  image = np.full((1, 512, 512, 3), 255, np.uint8)
  image[:, 128:384, 128:384] = 220, 20, 20
  question = "What colour is the square? Answer in one word."
  before, placeholder, after = model.image_frame(words)
  ids = words.encode_start(chat.head.rstrip()) + before
  ids += [placeholder] * model.vision.tokens + after
  ids += words.encode(question) + words.encode(chat.close, markup=True)
  models.export(model, params, tmp_path)
  words.tokenizer.save_pretrained(tmp_path)
  saving.write_processor(model.vision, tmp_path)

  def processed(source, **settings):
    processor = transformers.AutoProcessor.from_pretrained(source, **settings)
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(
      [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    return processor(text=text, images=[image[0]], return_tensors="pt")

  ours = logits(model, params, np.array([ids]), image)

  assert words.decode([ours[0, -1].argmax()]) == " Red"
  assert words.decode(chat.stop_ids) == "<end_of_utterance>"
  whole = {"do_image_splitting": False, "size": {"longest_edge": 512}}
  for source, inputs in [
    (SMOLVLM, processed(SMOLVLM, **whole)),
    (tmp_path, processed(tmp_path)),
  ]:
    assert inputs["input_ids"].tolist() == [ids]
    assert_agree(ours, reference(source), atol=1e-3, **inputs)
