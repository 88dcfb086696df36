"""Files of examples, clean and as people save them."""

import json
import random

import pytest

from arl_jax import UsageError
from arl_jax.data import layouts, records
from arl_jax.data.layouts import Conversation


def chat(*texts, first=0):
  roles = ["user", "assistant"]
  return [{"role": roles[(i + first) % 2], "content": x} for i, x in enumerate(texts)]


def read(tmp_path, loss, content):
  if not isinstance(content, str | bytes):
    content = json.dumps(content)
  path = tmp_path / "x.jsonl"
  path.write_bytes(content.encode() if isinstance(content, str) else content)
  return [example.conversations for example in layouts.read(str(path), loss)]


BLUE, GREEN = (Conversation("", ("The sky is",), ((x,),)) for x in ("blue.", "green."))


@pytest.mark.parametrize(
  "record",
  [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
    {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    {
      "prompt": chat("The sky is"),
      "chosen": chat("blue.", first=1),
      "rejected": chat("green.", first=1),
    },
    {"chosen": chat("The sky is", "blue."), "rejected": chat("The sky is", "green.")},
    {
      "prompt": "The sky is",
      "chosen": chat("The sky is", "blue."),
      "rejected": chat("The sky is", "green."),
      "score": 8,
    },
  ],
)
def test_every_layout_of_a_pair(tmp_path, record):
  assert read(tmp_path, "dpo", record) == [(BLUE, GREEN)]
  assert read(tmp_path, "kto", record) == [(BLUE,), (GREEN._replace(labels=(0,)),)]


def test_replies_in_a_prompt_or_shared_by_a_pair_do_not_count(tmp_path):
  record = {"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "b", "c", "e")}
  assert [x.first for x in read(tmp_path, "dpo", record)[0]] == [1, 1]
  record = {"prompt": chat("a", "b", "c"), "completion": "d"}
  assert read(tmp_path, "sft", record) == [
    (Conversation("", ("a", "c"), (("b",), ("d",)), first=1),)
  ]


def test_steps_and_turns_have_a_label_each(tmp_path):
  record = {"prompt": "q", "completions": ["a", "b"], "labels": [True, 0.25]}
  assert read(tmp_path, "process_reward_model", record) == [
    (Conversation("", ("q",), (("a", "b"),), 0, (1, 0.25)),)
  ]
  record = {"messages": chat("q", "a", "r", "b"), "labels": ["FALSE", 1]}
  assert read(tmp_path, "process_reward_model", record)[0][0].labels == (0, 1)


LINES = [
  '{"messages": [{"role": "system", "content": "Be\u2028brief."}, '
  '{"role": "user", "content": "007"}, {"role": "assistant", "content": "1.10"}]}',
  '{"prompt": "é", "completion": "NA"}',
]
CLEAN = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
  "text",
  [
    "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "\n \n" + "\n\n".join(LINES),
    "[\n" + ",\n".join(LINES) + "\n]",
    CLEAN.replace("prompt", "Prompt").replace("user", "USER").replace("role", "Role"),
    CLEAN.replace('"1.10"', "1.10"),
    CLEAN.replace('{"prompt', '{"messages": null, "prompt'),
  ],
  ids=range(6),
)
def test_files_as_people_save_them(tmp_path, text):
  assert read(tmp_path, "sft", text) == [
    (Conversation("Be\u2028brief.", ("007",), (("1.10",),)),),
    (Conversation("", ("é",), (("NA",),)),),
  ]


@pytest.mark.parametrize(
  ("loss", "content", "message"),
  [
    ("sft", "My chats\n" + CLEAN, "line 1 is not JSON"),
    ("sft", CLEAN + '\n{"prompt": "a"', "line 4 is not JSON"),
    ("sft", CLEAN + "3", "line 3: Expected an object"),
    ("sft", CLEAN.encode("utf-16"), "not UTF-8"),
    ("sft", "\n", "is empty"),
    ("sft", '{"a": ' + "[" * 200_000, "nested too deeply"),
    ("sft", '{"prompt": "a", "Prompt": "b"}', "two keys 'prompt'"),
    ("sft", {"text": "a"}, "messages, or prompt and completion; it has text"),
    ("sft", {"messages": chat("a")}, "no reply of the assistant"),
    ("sft", {"messages": chat("a", first=1)}, "role 'assistant' where 'user'"),
    ("sft", {"messages": chat("a", ["b"])}, "Expected text"),
    ("dpo", CLEAN, "line 1: There is no 'chosen'"),
    ("dpo", {"chosen": "yes", "rejected": "no"}, "There is no 'prompt'"),
    ("kto", {"prompt": "a", "completion": "b", "label": "good"}, "A label is true"),
    ("process_reward_model", {"messages": chat("a", "b"), "labels": []}, "list of 1"),
  ],
  ids=lambda x: str(x)[:24],
)
def test_bad_files_are_refused_with_the_line_and_the_cause(
  tmp_path, loss, content, message
):
  with pytest.raises(UsageError, match=message):
    read(tmp_path, loss, content)


def test_a_file_past_the_limit_is_not_read(tmp_path, monkeypatch):
  monkeypatch.setattr(records, "MAX_BYTES", 10)
  with pytest.raises(UsageError, match="over 10 bytes"):
    read(tmp_path, "sft", CLEAN)


def test_random_records_are_read_or_refused_and_never_crash(tmp_path):
  rng, read_some = random.Random(0), 0
  names = "messages prompt completion completions chosen rejected label labels"
  system = [{"role": "system", "content": "s"}]
  values = ["a b", "a c", "", 1, True, None, [], ["a"], [True], {}, [{}], system]
  values += [
    chat("a"),
    chat("a", "b"),
    chat("b", first=1),
    system + chat("a", "b", "c"),
  ]
  for _ in range(3000):
    record = {name: rng.choice(values) for name in names.split() if rng.random() < 0.7}
    loss = rng.choice(["sft", "dpo", "kto", "process_reward_model"])
    try:
      found = read(tmp_path, loss, record)
    except UsageError:
      continue
    read_some += 1
    for x in found[0]:
      assert x.first < len(x.replies) == len(x.asked)
  assert read_some > 100


def test_responses_to_one_prompt_stay_together_unless_there_is_no_other():
  def examples(prompts):
    return [
      layouts.Example("", (Conversation("", (str(i % prompts),), ((str(i),),)),))
      for i in range(200)
    ]

  train, test = (
    {x.conversations[0].asked for x in side}
    for side in layouts.split(examples(50), 0.2)
  )
  assert test and not train & test
  assert 20 < len(layouts.split(examples(1), 0.2)[1]) < 60


def test_copies_and_both_orders_of_a_pair_fall_on_one_side_of_the_split():
  def example(*texts):
    return layouts.Example("", tuple(BLUE._replace(asked=(x,)) for x in texts))

  examples = [example(str(i), "x") for i in range(1000)]
  train, test = layouts.split(examples, 0.2)
  assert 160 < len(test) == 1000 - len(train) < 240
  swapped = [example("x", x.conversations[0].asked[0]) for x in test]
  assert layouts.split(train + swapped, 0.2) == (train, swapped)
