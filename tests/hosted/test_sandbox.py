"""The sandbox's confinement and limits, under the real bubblewrap."""

import concurrent.futures
import contextlib
import ctypes
import os
import pathlib
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import tracemalloc

import psutil
import pytest

from arl_jax import UsageError, sandbox
from arl_jax.errors import InfrastructureError
from arl_jax.sandbox import Limits

MB = 2**20
FORKS = """
import os, time
for made in range(30):
  try:
    if not os.fork():
      time.sleep(20)
      os._exit(0)
  except OSError:
    break
print(made)
"""


def running(mark):
  """The live processes with `mark` in their command line. A zombie has none."""
  found = []
  for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
    with contextlib.suppress(OSError):
      found += [path] * (mark.encode() in path.read_bytes())
  return found


@pytest.fixture
def mark():
  """A time to sleep for, by which the sleepers can be found."""
  return f"60.{secrets.randbelow(10**12)}"


@pytest.fixture
def left_behind():
  """Lists the processes that the test has started and that still exist, zombies too.

  Orphans become children of this process, so that init cannot reap them unseen.
  """
  prctl, set_child_subreaper = ctypes.CDLL(None).prctl, 36
  before = set(psutil.Process().children(recursive=True))
  assert prctl(set_child_subreaper, 1, 0, 0, 0) == 0
  yield lambda: set(psutil.Process().children(recursive=True)) - before
  prctl(set_child_subreaper, 0, 0, 0, 0)


def test_the_fixture_finds_an_orphaned_zombie(left_behind):
  code = "import os; print(os.fork() or os._exit(0))"
  pid = int(subprocess.check_output([sys.executable, "-S", "-c", code]))
  os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
  assert [(x.pid, x.status()) for x in left_behind()] == [(pid, "zombie")]
  os.waitpid(pid, 0)


def test_output_status_and_input():
  done = sandbox.python("import sys; print('a'); sys.exit('b')")
  assert done == sandbox.Result("a\nb\n", 1)
  assert sandbox.run(["wc", "-c"], stdin="x" * MB).output == f"{MB}\n"
  assert sandbox.run(["true"], stdin="x" * MB).status == 0
  assert sandbox.run(["no-such-program"]).status == 127


def test_a_server_on_loopback_cannot_be_reached():
  with socket.create_server(("127.0.0.1", 0)) as server:
    address = server.getsockname()
    done = sandbox.python(f"import socket; socket.create_connection({address}, 2)")
    socket.create_connection(address).close()
  assert "ConnectionRefusedError" in done.output


def test_no_variable_or_file_of_the_caller_is_seen(monkeypatch, tmp_path):
  monkeypatch.setenv("TOKEN", "hunter2")
  (tmp_path / "key").write_text("hunter2")
  done = sandbox.shell(f"env; cat /proc/*/environ {tmp_path}/key {__file__}")
  assert "PATH=" in done.output and "hunter2" not in done.output
  assert done.output.count("No such file") == 2


def test_only_the_scratch_folder_keeps_writes(tmp_path):
  scratch, data = tmp_path / "scratch", tmp_path / "data"
  scratch.mkdir()
  data.mkdir()
  data.chmod(0o777)
  command = f"echo a > kept; touch {data}/x /x /dev/x"
  done = sandbox.shell(command, scratch, readable=[str(data)])
  assert done.output.count("Read-only file system") == 3
  assert (scratch / "kept").read_text() == "a\n"
  assert (scratch / "kept").stat().st_uid == os.geteuid()


def test_the_disk_is_bounded(tmp_path):
  fill = "for x in a b c; do head -c 900000 /dev/zero > $x; done"
  assert "No space left" in sandbox.shell(fill, limits=Limits(disk=MB)).output
  done = sandbox.shell(f"{fill}; sleep 9", tmp_path, limits=Limits(disk=MB))
  assert done.exceeded == "disk"


def test_memory_is_bounded_for_one_process_and_for_all():
  limits = Limits(memory=60 * MB)
  assert "MemoryError" in sandbox.python("b'x' * 10**8", limits=limits).output
  code = "import os, time; os.fork(); x = b'x' * 4 * 10**7; time.sleep(9)"
  assert sandbox.python(code, limits=limits).exceeded == "memory"


def test_processes_are_bounded_for_each_sandbox():
  limits = Limits(processes=8)
  with sandbox.start(["sleep", "20"], limits=limits):
    assert sandbox.python(FORKS, limits=limits).output == "7\n"


def test_a_child_that_holds_the_output_ends_at_the_time_limit(left_behind):
  sandbox.check()
  began = time.monotonic()
  sandbox.shell("true")
  overhead = time.monotonic() - began  # Of this machine, as busy as it is now.
  began = time.monotonic()
  command = "setsid sleep 60 & while :; do :; done"
  assert sandbox.shell(command, limits=Limits(seconds=1)).timed_out
  assert 1 <= time.monotonic() - began < 3 + 5 * overhead
  assert left_behind() == set()


def test_a_child_does_not_outlast_its_program(left_behind):
  assert sandbox.shell("setsid sleep 60 &") == sandbox.Result("", 0)
  assert left_behind() == set()


def test_nothing_outlasts_a_killed_caller(mark):
  code = (
    "import sys; from arl_jax import sandbox\n"
    "sandbox.start(['sleep', input()]); print(flush=True); input()"
  )
  pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
  with subprocess.Popen([sys.executable, "-c", code], **pipes) as caller:
    print(mark, file=caller.stdin, flush=True)
    caller.stdout.readline()
    assert running(mark)
    caller.kill()
  deadline = time.monotonic() + 5
  while running(mark) and time.monotonic() < deadline:
    time.sleep(0.05)
  assert not running(mark)


@pytest.mark.parametrize("size", [3000, 200 * MB])
def test_output_is_valid_text_within_its_cap(size):
  tracemalloc.start()
  command = (
    f"head -c 2000 /dev/zero | tr '\\0' '\\377'; head -c {size} /dev/zero; echo z"
  )
  done = sandbox.shell(command, limits=Limits(seconds=60))
  peak = tracemalloc.get_traced_memory()[1]
  tracemalloc.stop()
  assert len(done.output.encode()) <= 4096 and peak < 5 * MB
  assert done.truncated and "[... cut ...]" in done.output
  assert done.output.startswith("\ufffd") and done.output.endswith("z\n")


def test_a_process_outlasts_the_thread_that_started_it():
  with concurrent.futures.ThreadPoolExecutor() as pool:
    process = pool.submit(sandbox.start, ["cat"]).result()
  with process:
    with pytest.raises(TimeoutError):
      process.read_until(b";", 0.2)
    process.write(b"a;b;", 5)
    assert [process.read_until(b";", 5) for _ in range(2)] == [b"a", b"b"]
  assert process.poll() is not None


def test_it_confines_an_ordinary_user_too():
  if os.geteuid() or not os.path.exists("/usr/bin/python3"):
    pytest.skip("only root, with the system's Python, can try another user")
  code = (
    "from arl_jax import sandbox as s\n"
    f"print(s.python({FORKS!r}, limits=s.Limits(processes=8)).output, end='')\n"
    "print(s.shell('touch a && touch /a').output, end='')"
  )
  with tempfile.TemporaryDirectory() as folder:
    os.chmod(folder, 0o755)
    shutil.copytree(pathlib.Path(sandbox.__file__).parents[1], f"{folder}/arl_jax")
    output = subprocess.check_output(
      ["/usr/bin/python3", "-c", code], cwd=folder, user=65534, group=65534, text=True
    )
  assert output == "7\ntouch: cannot touch '/a': Read-only file system\n"


def test_without_bubblewrap_it_refuses_unless_told(monkeypatch, tmp_path):
  monkeypatch.setenv("PATH", str(tmp_path))
  monkeypatch.delenv(sandbox.OPT_OUT, raising=False)
  with pytest.raises(UsageError, match=r"install bubblewrap.*--env\.unsandboxed"):
    sandbox.python("print(1)")
  (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces; exit 1")
  (tmp_path / "bwrap").chmod(0o755)
  with pytest.raises(UsageError, match=r"no namespaces.*--env\.unsandboxed"):
    sandbox.check()
  monkeypatch.setenv(sandbox.OPT_OUT, "1")
  assert sandbox.python("print(1)") == sandbox.Result("1\n", 0)
  assert sandbox.shell("sleep 9", limits=Limits(seconds=0.2)).timed_out


def test_bad_arguments_are_named(tmp_path):
  with pytest.raises(UsageError, match="seconds must be above 0"):
    Limits(seconds=0)
  with pytest.raises(UsageError, match="does not exist"):
    sandbox.shell("true", tmp_path / "none")
  with pytest.raises(InfrastructureError, match="none"):
    sandbox.shell("true", readable=[str(tmp_path / "none")])
