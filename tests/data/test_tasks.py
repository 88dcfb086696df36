import functools
import gzip
import http.server
import json
import pickle
import subprocess
import sys
import threading

import pytest
import resources

from arl_jax.data import load_tasks, records, tasks
from arl_jax.errors import UsageError

ANSWERS = ["007", "NA", "null", "1.10", "1e3"]
ROWS = [
  {"prompt": "One, two; three?", "answer": "007"},
  {"prompt": 'Say "é"\u2028twice\nplease', "answer": "NA"},
  {"prompt": "c", "answer": "1.10"},
]
LINES = "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in ROWS)


def table(sep=","):
  lines = [("prompt", "answer"), *(x.values() for x in ROWS)]
  quote = lambda x: '"' + x.replace('"', '""') + '"' if " " in x else x  # noqa: E731
  return "".join(sep.join(map(quote, line)) + "\n" for line in lines)


def load(tmp_path, name, content, columns=None):
  data = content.encode() if isinstance(content, str) else content
  (tmp_path / name).write_bytes(data)
  return load_tasks(tmp_path / name, columns)


def windows(text):
  return "\ufeff" + text.replace("\n", "\r\n")


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("a.jsonl", LINES),
    ("a.json", LINES),
    ("a.txt", LINES),
    ("a.jsonl", windows(LINES.replace("\n", "\n\n"))),
    ("a.jsonl", LINES.replace('"prompt"', '" Prompt"')),
    ("a.json", windows(json.dumps(ROWS, indent=2))),
    ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ("a.json.gz", gzip.compress(json.dumps(ROWS).encode(), mtime=0)),
    ("a.CSV.gz", gzip.compress(table().encode(), mtime=0)),
    ("a.csv", table()),
    ("a.tsv", table("\t")),
    ("a.csv", table(";")),
    ("a.csv", table(", ")),
    ("a.csv", windows(table())),
    ("a.csv", windows("sep=;\n" + table(";"))),
    ("a.csv", "My tasks\n" + table()),
    ("a.csv", "Tasks\n" + table(";")),
    ("a.csv", "Tasks,\n,\n" + table() + ",\n\n"),
    ("a.csv", "# Made in May, by us\n" + table()),
    ("a.csv", table().replace("prompt,answer\n", "PROMPT ,Answer,\n\n")),
  ],
  ids=lambda x: repr(x)[:20],
)
def test_every_way_to_save_the_tasks_gives_the_same_ones(tmp_path, name, content):
  assert load(tmp_path, name, content) == ROWS


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("a.csv", "\n".join(["answer", *ANSWERS])),
    ("a.tsv", "\n".join(["id\tanswer", *(f"1\t{x}" for x in ANSWERS)])),
    ("a.jsonl", "\n".join(json.dumps({"answer": x}) for x in ANSWERS)),
  ],
  ids=["csv", "tsv", "jsonl"],
)
def test_text_stays_as_written(tmp_path, name, content):
  assert [x["answer"] for x in load(tmp_path, name, content)] == ANSWERS


def test_json_keeps_its_types_and_the_spelling_of_its_numbers(tmp_path):
  line = '{"a": 1.10, "b": 1e3, "c": 7, "d": null, "E": [true, {"x": 0.5, "X": 1}]}'
  (row,) = pickle.loads(pickle.dumps(load(tmp_path, "a.jsonl", line)))
  assert row == {
    "a": 1.1,
    "b": 1000,
    "c": 7,
    "d": None,
    "e": [True, {"x": 0.5, "X": 1}],
  }
  assert (str(row["a"]), f"{row['b']}", type(row["c"])) == ("1.10", "1e3", int)
  assert json.loads(json.dumps(row)) == row
  assert row.where.endswith("a.jsonl, line 1")


def test_a_column_is_found_in_any_case(tmp_path):
  (row,) = load(tmp_path, "a.jsonl", '{"FAIL_TO_PASS": 1}')
  assert list(row) == ["fail_to_pass"]
  assert row["FAIL_TO_PASS"] == row.get("Fail_To_Pass") == row["fail_to_pass"] == 1
  assert "FAIL_TO_PASS" in row and "other" not in row


def test_columns_get_their_meanings(tmp_path):
  swapped = load(tmp_path, "a.csv", table(), {"prompt": "Answer", "answer": "prompt"})
  assert swapped[2] == {"prompt": "1.10", "answer": "c"}
  with pytest.raises(UsageError, match=r"'anwser'\. Did you mean 'answer'"):
    load(tmp_path, "a.csv", table(), {"gold": "anwser"})
  with pytest.raises(UsageError, match="The meaning comes first"):
    load(tmp_path, "a.csv", table(), {"answer": "gold"})
  with pytest.raises(UsageError, match="line 4 has no 'answer'"):
    load(tmp_path, "a.jsonl", LINES + '{"prompt": "d"}', {"gold": "answer"})


def test_a_row_knows_its_first_line(tmp_path):
  rows = load(tmp_path, "a.csv", "Our tasks\n\n" + table())
  assert [x.where.rpartition(", ")[2] for x in rows] == ["line 4", "line 5", "line 7"]
  rows = load(tmp_path, "a.json", json.dumps(ROWS, indent=2))
  assert rows[1].where.endswith("line 6, item 2")


@pytest.mark.parametrize(
  ("name", "content", "message"),
  [
    ("a.jsonl", LINES + '{"prompt": "a"\n{}', "line 4 is not JSON"),
    ("a.jsonl", LINES + "\n3", "line 5: Expected an object"),
    ("a.json", '[{"a": 1},\n{"a": 2}\n{"a": 3}]', "line 3 is not JSON"),
    ("a.json", '[{"a": 1}]\n[{"a": 2}]', "line 2 is not JSON"),
    ("a.jsonl", '{"a": 1, "A ": 2}', "line 1 has two columns 'a'"),
    ("a.jsonl", '{"a": 1, "a": 2}', "two keys 'a'"),
    ("a.jsonl", '{"a": ' + "[" * 100 + "]" * 100 + "}", "Keep to 100 levels"),
    ("a.json", "[" * 200_000, "nested too deeply"),
    ("a.json", "[]", "has no tasks"),
    ("a.csv", "", "has no tasks"),
    ("a.csv", "prompt,answer\n", "has no tasks"),
    ("a.csv", table() + "d,1,000\n", "line 6 has 3 values"),
    ("a.csv", table() + "d\n", "line 6 has 1 values"),
    ("a.csv", table() + '"d,1\ne,2\n', "line 6 has a stray quote"),
    ("a.csv", "prompt\nHello, world\nBye, now\n", "line 2 has 2 values"),
    ("a.csv", "Our tasks, May\n\n" + table(), "line 1 or line 3 could be the header"),
    ("a.csv", "Two and two?,4\nOne and one?,2\n", "line 1 should name the columns"),
    ("a.csv", "a,A\n1,2\n", "two columns 'a'"),
    ("a.csv", table().encode("utf-16"), "not UTF-8"),
    ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "not a whole gzip"),
    ("a.csv", table().encode("utf-16-le")[:40], "line 1 has a NUL"),
    ("a.xlsx", b"PK", "Save it as CSV"),
    ("a.txt", table(), "End its name in"),
  ],
  ids=lambda x: repr(x)[:20],
)
def test_bad_files_are_refused_with_the_line_and_the_cause(
  tmp_path, name, content, message
):
  with pytest.raises(UsageError, match=message):
    load(tmp_path, name, content)


def test_the_limits_hold_after_unpacking(tmp_path, monkeypatch):
  deepest = records.MAX_DEPTH - 1
  assert load(tmp_path, "a.jsonl", '{"a": ' + "[" * deepest + "]" * deepest + "}")
  monkeypatch.setattr(tasks, "MAX_BYTES", 5000)
  with pytest.raises(UsageError, match="over 5,000 bytes"):
    load(tmp_path, "a.jsonl.gz", gzip.compress(LINES.encode() * 100))


def test_parquet(tmp_path, monkeypatch):
  pyarrow = pytest.importorskip("pyarrow")
  parquet = pytest.importorskip("pyarrow.parquet")
  rows = [{**x, "tests": ["a", "b"]} for x in ROWS] * 100
  parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "a.parquet")
  assert load_tasks(file) == rows
  assert load_tasks(file)[1].where.endswith("row 2")
  with pytest.raises(UsageError, match="not a whole Parquet file"):
    load(tmp_path, "b.parquet", file.read_bytes()[:-9])
  with pytest.raises(UsageError, match="Check the path"):
    load_tasks(tmp_path / "absent.parquet")
  monkeypatch.setattr(tasks, "MAX_BYTES", 5000)
  with pytest.raises(UsageError, match="over 5,000 bytes"):
    load_tasks(file)


@pytest.fixture
def address(tmp_path, monkeypatch):
  """Serves `tmp_path`, since TFDS needs TensorFlow to copy a local file."""
  monkeypatch.setenv("no_proxy", "127.0.0.1")
  handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
  with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


def test_tfds_prepares_and_reads_gsm8k(tmp_path, monkeypatch, address):
  import tensorflow_datasets as tfds
  from tensorflow_datasets.text.gsm8k import gsm8k

  test = resources.shared("data/gsm8k/test.jsonl")
  train = tmp_path / "train.jsonl"
  with resources.shared("data/gsm8k/train.jsonl").open("rb") as lines:
    train.write_bytes(b"".join(next(lines) for _ in range(20)))
  (tmp_path / "test.jsonl").symlink_to(test)
  urls = {x: f"{address}/{x}.jsonl" for x in ("train", "test")}
  monkeypatch.setattr(gsm8k, "_URLS", urls)
  monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))

  rows = load_tasks("tfds:gsm8k:test", {"prompt": "question"})
  assert {x["prompt"]: x["answer"] for x in rows} == {
    x["question"]: x["answer"] for x in load_tasks(test)
  }
  folder = tmp_path / "tfds/gsm8k" / str(tfds.builder_cls("gsm8k").VERSION)
  assert len(load_tasks("tfds:gsm8k")) == len(load_tasks(folder)) == 20
  assert len(load_tasks("tfds:gsm8k:1.0.0:train[:50%]+test[:3]")) == 13
  assert load_tasks(f"tfds:{folder}:test[:1]")[0]["question"] == rows[0]["prompt"]
  for spec, message in [
    ("tfds:gsm8k:tests", "Did you mean 'test'"),
    ("tfds:gms8k", "Did you mean 'gsm8k'"),
    ("tfds:gsm8k:test[x]", "Cannot read tfds:gsm8k"),
    (f"tfds:{tmp_path}", "the folder with dataset_info.json"),
    ("tfds:", "names no data set"),
  ]:
    with pytest.raises(UsageError, match=message):
      load_tasks(spec)


def test_importing_is_light():
  code = "import sys, arl_jax.data, arl_jax.graders; print(*sys.modules)"
  loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
  heavy = {"jax", "pyarrow", "tensorflow_datasets", "sympy", "transformers"}
  assert "arl_jax.data.tasks" in loaded and not heavy & set(loaded)
