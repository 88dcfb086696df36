"""Tokens as bytes."""

import copy
import random

import fake_tokenizers
import pytest

from arl_jax.errors import UsageError
from arl_jax.text import markers, tokenizers
from arl_jax.text.vocabulary import Vocabulary

MAKERS = {"builtin": lambda: tokenizers.builtin(["hi ab"]), **fake_tokenizers.FAMILIES}


@pytest.fixture(scope="module", params=MAKERS)
def vocabulary(request):
  return Vocabulary(MAKERS[request.param]())


def test_pieces_spell_the_text_with_nothing_added(vocabulary):
  rng = random.Random(0)
  parts = [
    "up",
    " ",
    "\n",
    "\t",
    "12",
    "é",
    "語",
    "🙂",
    "\xad",
    "\0",
    "#",
    "Ġ",
    "<0x41>",
  ]
  for _ in range(200):
    text = "".join(rng.choices(parts, k=rng.randrange(6)))
    ids = vocabulary.encode(text)
    assert b"".join(vocabulary.pieces[i] for i in ids) == text.encode()


def test_special_tokens_stay_plain_text_unless_markup(vocabulary):
  for token in vocabulary.special:
    name = vocabulary.decode([token])
    assert vocabulary.encode(name, markup=True) == [token]
    assert vocabulary.special.isdisjoint(vocabulary.encode(name))
    assert vocabulary.decode(vocabulary.encode(name)) == name


@pytest.mark.parametrize("goal", ["abab", "b\na", "é b"])
def test_matcher_finds_text_across_token_borders(vocabulary, goal):
  rng, table = random.Random(0), markers.matcher(vocabulary, goal)
  parts = ["a", "b", "ab", "abab", " ab", "\n", "é", " "]
  pool = [i for part in parts for i in vocabulary.encode(part)]
  found = 0
  for _ in range(200):
    matched, seen = 0, b""
    for token in rng.choices(pool, k=30) + vocabulary.encode(goal) * rng.randrange(2):
      matched, seen = table[matched, token], seen + vocabulary.pieces[token]
      assert (matched == len(goal.encode())) == (goal.encode() in seen)
    found += goal.encode() in seen
  assert 0 < found < 200


def test_matcher_refuses_text_longer_than_it_can_count(vocabulary):
  with pytest.raises(UsageError, match="255 bytes"):
    markers.matcher(vocabulary, "a" * 256)


def test_builtin_has_one_token_for_each_word():
  vocabulary = Vocabulary(tokenizers.builtin(["Go north 12."]))
  ids = vocabulary.encode("Go north 12.")
  assert [vocabulary.decode([i]) for i in ids] == ["Go", " north", " 1", "2", "."]


def test_load_gives_a_plain_chat_template_where_there_is_none(tmp_path):
  bare = copy.deepcopy(fake_tokenizers.chatml())
  bare.chat_template = None
  bare.save_pretrained(tmp_path)
  text = tokenizers.load(str(tmp_path)).apply_chat_template(
    [{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True
  )
  assert text == "User:\nhi<|im_end|>Assistant:\n"


def test_load_explains_a_folder_without_a_tokenizer(tmp_path):
  with pytest.raises(UsageError, match=r"--model\.tokenizer"):
    tokenizers.load(str(tmp_path))
