"""Real worker processes: concurrency, faults, and what is left behind."""

import asyncio
import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import threading
import time

import pytest
import python_envs
import resources

from arl_jax import UsageError, consult
from arl_jax._utils import event_loop
from arl_jax.hosted import answers
from arl_jax.hosted.messages import Reset, Seen
from arl_jax.hosted.recipe import Recipe
from arl_jax.hosted.workers import Slot, Workers
from arl_jax.suite.answers.tasks import Tasks


@contextlib.contextmanager
def started(kind, tasks, step_timeout=120, options=None, imports=()):
  options = options or {}
  workers = Workers(
    [Recipe(kind, options, (), kind(**options).shares_process, imports)],
    constrained=True,
    step_timeout=step_timeout,
    reset_timeout=120,
    shared_processes=2,
  )

  def ask(requests, losses=0):
    for number, request in requests.items():
      workers.send(Slot(0, number), request, losses)
    found = workers.gather(Slot(0, x) for x in requests)
    return {slot.number: x for slot, x in sorted(found.items())}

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
    for wrong in "nan", "'1.0'", "[1.0]", "1e+39", "None":
      error = step(
        f"Step('', {wrong.replace('nan', 'float(`nan`)')})".replace("`", "'")
      )
      assert f"Returning.step gave the reward {wrong}." in str(error)
    assert step("sys.exit(2)").kind == "exception"
    assert step("Step('', 1, True)").success
    assert not step("Step('', 0.5, True)").success
    assert not step("Step('', 1, False, True)").success
    assert step("Step('', 0.5, True, info={'success': True})").success
    assert not step("Step('', 1, True, info={'unsafe': True})").success
    assert step("Step('a\\ud800')").text == "a?"
    assert len(step("Step('a' * 10**7)").text) == answers.MAX_CHARACTERS
    heavy = "{'jax', 'gymnax', 'flax', 'transformers', 'numpy'} & set(sys.modules)"
    assert step(f"Step(str({heavy}))").text == "set()"
    asks = "consult.complete('judge', [{'role': 'user', 'content': 'hi'}])"
    assert step(f"Step({asks})").text == "judge here"

    scratch = step("Step(os.environ['TMPDIR'])").text
    assert os.path.isdir(scratch)
    os.kill(pid := int(step("Step(str(os.getpid()))").text), signal.SIGKILL)
    assert gone(pid)
    assert ask({0: "Step('')"})[0].kind == "lost"  # It never got the action.
    assert step("os._exit(7)") == ("crash", "Its process ended, with exit code 7.")
    assert not os.path.exists(scratch)

    # Workers outlive their server, and a new one forks the next.
    os.kill(pid := int(step("Step(str(os.getppid()))").text), signal.SIGKILL)
    assert gone(pid)
    assert ask({0: "os._exit(1)"})[0].kind == "crash"
    assert step("Step('again')").text == "again"


def test_worker_imports_are_done_once_and_a_wrong_one_is_named():
  with started(python_envs.Returning, [{}], imports=["colorsys"]) as (ask, _):
    assert ask({0: "Step(str('colorsys' in sys.modules))"})[0].text == "True"
  with pytest.raises(UsageError, match=r"'no_such'.*worker_imports"):
    started(python_envs.Returning, [{}], imports=["no_such"]).__enter__()


def test_async_episodes_share_processes_and_each_gets_its_own_judgement(monkeypatch):
  monkeypatch.setattr(consult, "answer", lambda x: x.conversation.asked[0])
  with started(python_envs.AsyncMeeting, [{"count": 50}] * 100) as (ask, _):
    texts = [x.text.split() for x in ask({i: str(i) for i in range(100)}).values()]
  assert [said for _, said in texts] == [str(i) for i in range(100)]
  assert len({pid for pid, _ in texts}) == 2
  assert all(gone(pid) for pid, _ in texts)


def test_forked_workers_draw_different_random_numbers():
  with started(python_envs.Returning, [{}] * 2, imports=["numpy.random"]) as (ask, _):
    draw = "Step(str(sys.modules['numpy.random'].rand()))"
    assert len({x.text for x in ask(dict.fromkeys(range(2), draw)).values()}) == 2


def test_blocking_calls_in_threads_do_not_queue():
  everyone = threading.Barrier(100)

  async def meet():
    return await asyncio.gather(
      *(asyncio.to_thread(everyone.wait, 60) for _ in range(100))
    )

  assert sorted(event_loop.wait(meet())) == [*range(100)]


def test_episodes_in_the_middle_of_a_step_are_closed(tmp_path):
  recipe, slot = Recipe(python_envs.AsyncActing, {}, (), True), Slot(0, 0)
  timeouts = {"step_timeout": 600, "reset_timeout": 600}
  workers = Workers([recipe], constrained=False, shared_processes=1, **timeouts)
  for request in Reset({"do": "hang", "closed": str(tmp_path / "closed")}, 0), "left":
    workers.send(slot, request)
    workers.gather([slot])
  workers.send(slot, "up")
  assert workers.arrived(0.5) == {}
  workers.close()
  assert (tmp_path / "closed").exists()


def test_tasks_with_async_tools_share_processes():
  options, call = {"tools": "python_envs:lookup"}, '{"name": "lookup", "arguments": %s}'
  with started(Tasks, [{"prompt": "?"}] * 6, options=options) as (ask, _):
    found = ask({i: call % f'{{"word": "w{i}"}}' for i in range(6)})
  words, _, pids = zip(*(x.text.split() for x in found.values()), strict=True)
  assert (words, len({*pids})) == (tuple(f"w{i}" for i in range(6)), 2)
  assert not Tasks(tools="python_envs:lookup,envs.my_tools:add_days").shares_process


def test_large_messages_in_both_directions_do_not_block_a_shared_worker():
  options = {"instructions": "x" * 500_000, "tools": "python_envs:lookup"}
  with started(Tasks, [{"prompt": "y" * 400_000}] * 12, options=options) as (_, first):
    assert {len(x.text) for x in first.values()} == {900_002}


def test_a_shared_worker_cancels_a_hang_and_is_lost_when_it_is_blocked(tmp_path):
  kinds = "hang", "block", "fine", "fine"  # Even slots share one process, odd another.
  tasks = [{"do": x, "closed": str(tmp_path / str(i))} for i, x in enumerate(kinds)]
  with started(python_envs.AsyncActing, tasks, step_timeout=2) as (ask, _):
    ask(dict.fromkeys(range(4), "left"))
    hang, block, fine, beside = ask(dict.fromkeys(range(4), "up")).values()
    assert (hang.kind, fine.success) == ("timeout", True)
    assert block.kind == beside.kind == "lost"
    ask({i: Reset(tasks[i], 0) for i in (1, 3)}, losses=2)
    ask(dict.fromkeys((1, 3), "left"))
    block, beside = ask(dict.fromkeys((1, 3), "up")).values()
    assert (block.kind, beside.success) == ("timeout", True)
  assert sorted(x.name for x in tmp_path.iterdir()) == ["0", "2", "3"]


_SCRIPT = """
import os, sys
from arl_jax.hosted import HostedEnv, Step
from arl_jax.hosted.messages import Reset
from arl_jax.hosted.recipe import Recipe
from arl_jax.hosted.workers import Slot, Workers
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
workers = Workers([recipe], constrained=False, step_timeout=600, reset_timeout=600)
workers.send(slot := Slot(0, 0), Reset({}, 0))
print(workers.gather([slot])[slot].text, flush=True)
workers.send(slot, "go")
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
