import contextlib
import importlib.util
import json
import pickle
import subprocess
import sys

import pytest
import resources

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.search.env import WikiSearch

MILL = ["Oak Mill", ["Oak Mill is a mill.", " Ann Lée built it."]]
ANN = ["Ann Lée", ["Ann Lée was born in Port Vale."]]
RIVER = ["Long River", ["It is long." + " It is very long." * 99]]
ROWS = [
  {
    "question": "Where was the builder of Oak Mill born?",
    "answer": "Port Vale",
    "supporting_facts": [["Oak Mill", 0], ["Oak Mill", 1], ["Ann Lée", 0]],
    "context": [MILL, ANN],
  },
  {
    "question": "Is Long River long?",
    "answer": "yes",
    "supporting_facts": [["Long River", 0]],
    "context": [RIVER, MILL],
  },
]


@pytest.fixture
def make(tmp_path):
  if not importlib.util.find_spec("bm25s"):
    pytest.skip("needs the extra 'search'")
  with contextlib.ExitStack() as stack:
    yield lambda **options: stack.enter_context(
      contextlib.closing(WikiSearch(index_dir=str(tmp_path / "index"), **options))
    )


@pytest.fixture
def load(make, tmp_path):
  def load(rows=ROWS):
    (tmp_path / "tasks.json").write_text(json.dumps(rows))
    return make().load(str(tmp_path / "tasks.json"), {})

  return load


def test_the_expert_reads_both_pages_and_answers(make, load):
  played = play(make(top_k=1), load()[0])
  assert played.said == ("search Oak Mill", "search Ann Lée", "answer Port Vale")
  assert played.steps[0].text == "Oak Mill: Oak Mill is a mill. Ann Lée built it."
  assert played.success and "Port Vale" not in played.first
  assert play(make(max_turns=1), load()[0]).success


def test_a_search_covers_the_whole_file_and_shows_a_paragraph_once(make, load):
  actions = ["search mill", "Let me see.\nSearch[river]", "search zebra", "search ?"]
  mill, river, *nothing = (x.text for x in play(make(), load()[0], actions).steps)
  assert mill.startswith("Oak Mill:") and "\n" not in mill
  assert river.startswith("Long River:") and river.endswith("...") and len(river) == 600
  assert nothing == ["Nothing found. Try other words."] * 2


@pytest.mark.parametrize(
  ("action", "metric", "reward", "success"),
  [
    ("Answer: the port vale.", "exact_match", 1, True),
    ("answer Oak Mill", "exact_match", 0, False),
    ("answer Oak Mill or Port Vale", "exact_match", 0, False),
    ("answer Oak Mill\nanswer Port Vale", "exact_match", 0, False),
    ("answer Vale", "f1", 2 / 3, False),
    ("answer Vale Port", "f1", 1, False),
  ],
)
def test_rewards(make, load, action, metric, reward, success):
  played = play(make(metric=metric), load()[0], [action])
  assert played.steps[0].terminated and played.success == success
  assert played.reward == pytest.approx(reward)


@pytest.mark.parametrize("action", ["", "Port Vale", "answer", "answer: ", "searching"])
def test_a_bad_command_gets_a_reply_and_the_episode_goes_on(make, load, action):
  played = play(make(), load()[0], [action, "answer Port Vale"])
  assert played.steps[0].info == {"valid": False} and played.success


def test_the_columnar_layouts_give_the_same_tasks(load):
  nested, flat = [], []
  for row in ROWS:
    nested.append(dict(row))
    flat.append({"question": row["question"], "answer": row["answer"]})
    for name, second in [("context", "sentences"), ("supporting_facts", "sent_id")]:
      lists = {
        key: [x[i] for x in row[name]] for i, key in enumerate(["title", second])
      }
      nested[-1][name] = lists
      flat[-1].update({f"{name}.{key}": x for key, x in lists.items()})
  assert load(nested) == load(flat) == load()


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"answer": None}, "'answer' is empty"),
    ({"context": []}, "'context' is empty"),
    ({"context": "Some text"}, "not in HotpotQA's form"),
    ({"context": {"title": ["A"], "sentences": []}}, "of one length"),
  ],
)
def test_a_bad_row_is_named(load, change, message):
  with pytest.raises(UsageError, match=f"item 2: .*{message}"):
    load([ROWS[0], {**ROWS[1], **change}])


def test_bad_options_and_a_lost_index(make, load, tmp_path):
  with pytest.raises(UsageError, match="Did you mean 'exact_match'"):
    make(metric="exact")
  with pytest.raises(UsageError, match="top_k must be from 1"):
    make(top_k=0)
  with pytest.raises(InfrastructureError, match="Cannot read the index"):
    make().reset({**load()[0], "index": str(tmp_path / "absent")}, 0)


def test_a_worker_plays_without_jax(load):
  code = (
    "import pickle, sys\n"
    "from arl_jax.hosted import scripted\n"
    "from arl_jax.suite.search.env import WikiSearch\n"
    "played = scripted.play(WikiSearch(), pickle.load(sys.stdin.buffer))\n"
    "print(played.success, [x for x in sys.modules if x.startswith('jax')])"
  )
  task = pickle.dumps(load()[0])
  assert (
    subprocess.check_output([sys.executable, "-c", code], input=task) == b"True []\n"
  )


@pytest.mark.slow
@pytest.mark.parametrize(
  ("name", "counts"),
  [
    ("hotpot_dev_distractor_sample.json", (246, 243, 240, 246, 246)),
    ("hotpot_train_sample.json", (300, 293, 297, 300, 300)),
  ],
)
def test_all_of_hotpotqa(make, name, counts):
  env = make()
  tasks = env.load(str(resources.shared(f"data/hotpotqa/{name}")), {})
  assert not any(play(env, x, ["answer I do not know"]).reward for x in tasks)

  def found(env):
    """Of the tasks: how many show every supporting page, and how many the answer."""
    pages = answers = 0
    for task in tasks:
      played = play(env, task)
      assert played.reward == 1
      read = "".join(f"\n{x.text}" for x in played.steps[:-1])
      pages += all(f"\n{x}: " in read for x in task["titles"])
      answer = task["answers"][0]
      answers += answer in ("yes", "no") or answer in read
    return pages, answers

  assert (len(tasks), *found(env), *found(make(top_k=10, max_chars=9000))) == counts
