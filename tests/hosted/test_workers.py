"""Real worker processes: concurrency, faults, and what is left behind."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest
import python_envs
import resources

from arl_jax import UsageError, consult
from arl_jax.hosted import worker
from arl_jax.hosted.worker import Fault, Reset, Seen
from arl_jax.hosted.workers import Recipe, Workers


@contextlib.contextmanager
def started(kind, tasks, step_timeout=120):
  workers = Workers(
    Recipe(kind, {}), constrained=True, step_timeout=step_timeout, reset_timeout=120
  )

  def ask(requests):
    workers.send(requests)
    return workers.gather(requests)

  with contextlib.closing(workers):
    yield ask, ask({i: Reset(task, 0) for i, task in enumerate(tasks)})


def gone(pid):
  """Whether a process ends soon. A zombie that waits for init has ended."""
  for _ in range(3000):
    try:
      status = pathlib.Path(f"/proc/{pid}/status").read_text()
      if "(zombie)" in status and "Threads:\t1\n" in status:  # Others hold its files.
        return True
    except OSError:
      return True
    time.sleep(0.01)
  return False


def test_all_steps_of_a_turn_run_at_the_same_time(tmp_path):
  task = {"folder": str(tmp_path), "count": 8}
  with started(python_envs.Meeting, [task] * 8) as (ask, _):
    assert {x.text for x in ask(dict.fromkeys(range(8), "go")).values()} == {"Met."}
  assert all(gone(path.name) for path in tmp_path.iterdir())


def test_a_fault_ends_one_episode_and_its_place_plays_again(tmp_path):
  kinds = ["fine", "hang", "raise", "die", "outage", "bad_reset"]
  tasks = [{"do": x, "note": str(tmp_path / "child")} for x in kinds]
  with started(python_envs.Acting, tasks, step_timeout=3) as (ask, first):
    assert first[0] == first[0]._replace(legal=("left", "left twice", "up"))
    assert first[5].kind == "infrastructure"
    assert "no such level" in first[5].detail
    ask(dict.fromkeys(range(5), "left"))
    fine, *faults = (x for _, x in sorted(ask(dict.fromkeys(range(5), "up")).items()))
    assert fine.success
    assert [x.kind for x in faults] == [
      "timeout",
      "exception",
      "crash",
      "infrastructure",
    ]
    assert "ZeroDivisionError: as asked" in faults[1].detail
    assert gone((tmp_path / "child").read_text())
    again = ask({i: Reset(tasks[0], 0) for i in range(6)})
    assert all(isinstance(x, Seen) for x in again.values())


def test_what_a_step_returns_is_checked_and_completed(monkeypatch):
  monkeypatch.setattr(consult, "answer", lambda request: f"{request.model} here")
  with started(python_envs.Returning, [{}]) as (ask, _):

    def step(expression):
      ask({0: Reset({}, 0)})
      return ask({0: expression})[0]

    for wrong, cause in [
      ("'text', 1.0, True, {}", "must return (text, reward, terminated"),
      ("Step(b'text')", "not bytes"),
    ]:
      assert isinstance(error := step(wrong), UsageError)
      assert cause in str(error)
    assert step("Step('', float('nan'))").kind == "exception"
    assert step("Step('', 1, True)").success
    assert not step("Step('', 0.5, True)").success
    assert not step("Step('', 1, False, True)").success
    assert step("Step('', 0.5, True, info={'success': True})").success
    assert not step("Step('', 1, True, info={'unsafe': True})").success
    assert step("Step('a\\ud800')").text == "a?"
    assert len(step("Step('a' * 10**7)").text) == worker.MAX_CHARACTERS
    heavy = "{'jax', 'gymnax', 'flax', 'transformers', 'numpy'} & set(sys.modules)"
    assert step(f"Step(str({heavy}))").text == "set()"
    asks = "consult.complete('judge', [{'role': 'user', 'content': 'hi'}])"
    assert step(f"Step({asks})").text == "judge here"

    # No action can have caused a death between two steps.
    scratch = step("Step(os.environ['TMPDIR'])").text
    assert os.path.isdir(scratch)
    os.kill(pid := int(step("Step(str(os.getpid()))").text), signal.SIGKILL)
    assert gone(pid)
    assert isinstance(fault := ask({0: "Step('')"})[0], Fault)
    assert fault.kind == "infrastructure"
    assert not os.path.exists(scratch)


_SCRIPT = """
import os, sys
from arl_jax.hosted import HostedEnv, Step
from arl_jax.hosted.worker import Reset
from arl_jax.hosted.workers import Recipe, Workers
from arl_jax._utils import imports

def name():
  return str(os.getpid())

class Mine(HostedEnv):
  def __init__(self, function):
    self.function = imports.load(function)
  def reset(self, task, seed):
    return self.function()
  def step(self, action):
    while True:
      pass

recipe = Recipe(Mine, {"function": "__main__:name"})
workers = Workers(recipe, constrained=False, step_timeout=600, reset_timeout=600)
workers.send({0: Reset({}, 0)})
print(workers.gather([0])[0].text, flush=True)
workers.send({0: "go"})
os.kill(os.getpid(), 9)
"""


def test_a_scripts_own_class_runs_and_a_hung_worker_ends_with_a_killed_trainer():
  with subprocess.Popen(
    [sys.executable, "-c", _SCRIPT], stdout=subprocess.PIPE, cwd=resources.ROOT
  ) as trainer:
    pid = int(trainer.stdout.readline())
  assert trainer.returncode == -signal.SIGKILL
  assert gone(pid)


@pytest.fixture(autouse=True)
def _needs_proc():
  if not os.path.isdir("/proc/self"):
    pytest.skip("these look for processes in /proc")
