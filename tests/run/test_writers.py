"""Each writer holds each step once, also after a resume."""

import importlib.util
import json
import struct

import pytest
from tensorboardX.proto import event_pb2

import arl_jax
from arl_jax.run.storage import metrics
from arl_jax.run.storage.folder import RunFolder
from arl_jax.run.training import curve, writers

LINES = [
  {"step": 1, "success": 0.25, "loss": None},
  {"step": 2, "success": 0.5, "eval/success": 0.75},
  {"step": 3, "success": 0.625, "by_seed": {"success": [0.5, 0.75]}},
  {"step": 4, "success": 1.0, "eval/success": None},
]
WANT = [
  (1, "success", 0.25),
  (2, "eval/success", 0.75),
  (2, "success", 0.5),
  (3, "success", 0.625),
  (4, "success", 1.0),
]


def write_with_a_resume(workdir, first="", second=""):
  """Three steps; then the last three, from a checkpoint at the first."""
  for project, done, end in ((first, 0, 3), (second, 1, 4)):
    config = arl_jax.load_config(None, {"train.wandb_project": project})
    for writer in writers.opened(RunFolder(workdir), config, LINES[:done]):
      for line in LINES[done:end]:
        writer.write(line)
      writer.flush()
      writer.close()


def test_json_lines_and_tensorboard(tmp_path):
  write_with_a_resume(tmp_path)
  assert metrics.read(RunFolder(tmp_path)) == LINES
  (path,) = tmp_path.glob("events.out.tfevents.*")
  data, got = path.read_bytes(), []
  while data:  # A record is a length, a checksum, an event and another checksum.
    (size,) = struct.unpack("<Q", data[:8])
    event, data = event_pb2.Event.FromString(data[12 : 12 + size]), data[16 + size :]
    got += [(event.step, x.tag, x.simple_value) for x in event.summary.value]
  assert sorted(got) == WANT


@pytest.fixture
def offline(monkeypatch, tmp_path):
  """Reads what each start has left for `wandb sync`: its run, and its figures."""
  monkeypatch.setenv("WANDB_MODE", "offline")
  monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
  for name in ("CACHE", "CONFIG", "DATA"):
    monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
  wandb = pytest.importorskip("wandb")
  from wandb.proto.wandb_internal_pb2 import Record

  def read():
    runs, got = [], []
    for path in tmp_path.glob("wandb/offline-run-*/*.wandb"):
      data = path.read_bytes()[7:]
      assert len(data) < 2**15 - 7  # One block of LevelDB's log format.
      while data:
        (size,) = struct.unpack("<H", data[4:6])
        record, data = Record.FromString(data[7 : 7 + size]), data[7 + size :]
        if record.HasField("run"):
          runs.append((record.run.project, record.run.run_id))
        row = {x.key or x.nested_key[0]: x.value_json for x in record.history.item}
        step = record.history.step.num
        got += [(step, x, json.loads(y)) for x, y in row.items() if x[0] != "_"]
    return runs, sorted(got)

  yield read
  wandb.teardown()


def test_wandb_goes_on_in_one_run_and_gets_no_step_twice(tmp_path, offline):
  write_with_a_resume(tmp_path, "mine", "mine")
  runs, got = offline()
  assert [project for project, _ in set(runs)] == ["mine"]
  assert got == WANT


def test_wandb_gets_the_past_of_a_run_that_it_joins_late(tmp_path, offline):
  write_with_a_resume(tmp_path, "", "mine")
  assert offline()[1] == WANT


def test_without_wandb_the_install_command_comes_first(tmp_path, monkeypatch):
  find = importlib.util.find_spec
  monkeypatch.setattr(
    importlib.util, "find_spec", lambda x: None if x == "wandb" else find(x)
  )
  monkeypatch.setenv("WANDB_MODE", "offline")
  flags = {"workdir": tmp_path / "run", "train.wandb_project": "mine"}
  with pytest.raises(arl_jax.UsageError, match=r'pip install "\.\[wandb\]"'):
    arl_jax.train(arl_jax.load_config("quickstart", flags))
  assert not any(tmp_path.iterdir())


def test_the_curve_shows_evaluations():
  plain = [{"step": i, "episodes": 4, "success": 0.5} for i in (1, 2)]
  evaluated = [plain[0], plain[1] | {"eval/success": 0.75}]
  assert curve.draw(plain, "") != curve.draw(evaluated, "")


@pytest.mark.parametrize(
  ("preset", "name"),
  [
    ("quickstart", "success"),
    ("voting", "return"),
    ("search", "sampled/success"),
    ("self_training", "solver/success"),
  ],
)
def test_the_headline_is_what_the_policy_itself_achieves(preset, name):
  assert metrics.headline(arl_jax.load_config(preset)) == name
