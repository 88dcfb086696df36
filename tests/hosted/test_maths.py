"""The environment `maths`."""

import shutil

import pytest
import resources

from arl_jax.errors import UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.answers.maths import Maths
from arl_jax.tools import Call, write_calls

pytest.importorskip("math_verify")
sandboxed = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
ROW = {
  "question": "What do 40 boxes of 25 pens hold?",
  "answer": "They hold 40*25=<<40*25=1000>>1,000 pens.\n#### 1,000",
}


def load(env, name):
  return env.load(str(resources.shared(f"data/{name}.jsonl")), {})


def run(code):
  return write_calls([Call("python", {"code": code})])


@pytest.mark.parametrize(
  ("reply", "reward"),
  [
    (r"\boxed{1000}", 1),
    ("So they hold 1,000 pens.", 1),
    (r"\boxed{-1000}", 0),
    (r"\boxed{1000} \boxed{100}", 0),
    (ROW["question"], 0),
    ("", 0),
  ],
)
def test_the_final_answer_is_graded(reply, reward):
  env = Maths()
  played = play(env, env.parse(ROW), [reply])
  assert played.reward == reward and played.steps[0].terminated
  assert "1,000" not in played.first and not played.tools


@pytest.mark.parametrize("answer", ["Some working.\n#### ", ["1", "2"]])
def test_a_row_without_one_answer_is_refused(answer):
  with pytest.raises(UsageError, match="answer"):
    Maths().parse({"question": "Why?", "answer": answer})


@sandboxed
def test_the_expert_uses_python_and_then_answers():
  env = Maths(python=True)
  played = play(env, env.parse(ROW))
  assert played.said[0] == run("print(40*25)") and played.success
  assert played.steps[0].text == "1000" and played.steps[0].info["from_tool"]


@sandboxed
def test_programs_are_confined_and_their_failures_are_explained(tmp_path):
  (file := tmp_path / "answers.txt").write_text("1000")
  env = Maths(python=True)
  codes = ["40 * 25", f"print(open({str(file)!r}).read())", "print('x' * 10**6)"]
  silent, reading, long = play(env, env.parse(ROW), [*map(run, codes)]).steps
  assert "Use print()" in silent.text and "FileNotFoundError" in reading.text
  assert len(long.text) <= 600 and not long.terminated
  env = Maths(python=True, seconds=0.3)
  played = play(env, env.parse(ROW), [run("while True: pass"), "1000"])
  assert played.steps[0].text == "Stopped after 0.3 seconds." and played.success


def test_gsm8k_and_math_are_read():
  env = Maths()
  gsm8k, math = load(env, "gsm8k/test"), load(env, "math500/test")
  assert (len(gsm8k), gsm8k[0]["answer"]) == (1219, "18")
  assert (len(math), math[0]["answer"]) == (500, r"\left( 3, \frac{\pi}{2} \right)")
  assert all(play(env, task).success for task in gsm8k[:50] + math[:50])


@pytest.mark.slow
def test_gsm8k_is_the_same_through_tfds(tmp_path, monkeypatch):
  import tensorflow_datasets as tfds
  from tensorflow_datasets.text.gsm8k import gsm8k

  monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
  file = resources.shared("data/gsm8k/test.jsonl")

  class LocalGsm8k(gsm8k.Gsm8k):
    """The real builder, with the file in the place of its download."""

    def _split_generators(self, dl_manager):
      return {"test": self._generate_examples(file)}

  builder = LocalGsm8k(data_dir=tmp_path, file_format="array_record")
  builder.download_and_prepare(
    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
  )
  env = Maths()
  tasks = env.load(f"tfds:{builder.data_dir}:test", {})
  assert sorted(map(str, tasks)) == sorted(map(str, load(env, "gsm8k/test")))


@pytest.mark.slow
@pytest.mark.parametrize(("split", "count"), [("train", 7473), ("test", 1219)])
def test_all_gsm8k_solutions_are_rewarded_and_wrong_answers_are_not(split, count):
  env = Maths()
  tasks = load(env, f"gsm8k/{split}")
  expert = upstream = wrong = 0
  for task in tasks:
    expert += play(env, task).reward
    upstream += play(env, task, [f"{task['solution']}\n#### {task['answer']}"]).reward
    more = int(task["answer"].replace(",", "")) + 1
    wrong += play(env, task, [f"{task['solution']}\n\\boxed{{{more}}}"]).reward
  assert (len(tasks), expert, upstream, wrong) == (count, count, count, 0)


@pytest.mark.slow
def test_all_math_solutions_are_rewarded_and_other_answers_are_not():
  env = Maths()
  tasks = load(env, "math500/test")
  assert sum(play(env, x, [x["solution"]]).reward for x in tasks) == 500
  rewarded = [
    (x["answer"], y["answer"])
    for x, y in zip(tasks, tasks[1:] + tasks[:1], strict=True)
    if play(env, x, [y["solution"]]).reward
  ]
  assert rewarded == [("5", "x=5"), ("7", "7"), ("3", "3")]


@sandboxed
@pytest.mark.slow
def test_the_expert_solves_gsm8k_with_python():
  env = Maths(python=True)
  played = [play(env, task) for task in load(env, "gsm8k/test")[:100]]
  assert sum(x.success for x in played) == 100
  results = [x.steps[0].text for x in played if len(x.steps) == 2]
  assert (len(results), sum("Error" in x for x in results)) == (98, 0)
