"""The client, against real openenv-core servers on loopback."""

import concurrent.futures
import contextlib
import importlib.util
import re
import socket
import subprocess
import sys
import time

import pytest
import resources

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.adapters.openenv import OpenEnv

pytestmark = [
  pytest.mark.skipif(
    not importlib.util.find_spec("openenv"), reason="openenv-core is not installed"
  ),
  pytest.mark.xdist_group("openenv"),
]
SESSIONS = 16


def free_port():
  with socket.create_server(("127.0.0.1", 0)) as listener:
    return listener.getsockname()[1]


@contextlib.contextmanager
def serving(port):
  script = resources.ROOT / "envs/openenv_server.py"
  flags = [f"--port={port}", f"--sessions={SESSIONS}"]
  with subprocess.Popen([sys.executable, script, *flags]) as server:
    try:
      deadline = time.monotonic() + 300
      while True:
        assert server.poll() is None and time.monotonic() < deadline
        with (
          contextlib.suppress(OSError),
          socket.create_connection(("127.0.0.1", port)),
        ):
          break
        time.sleep(0.1)
      yield f"http://127.0.0.1:{port}"
    finally:
      server.kill()


@pytest.fixture(scope="module")
def url():
  with serving(free_port()) as url:
    yield url


@pytest.fixture
def client(monkeypatch):
  monkeypatch.setenv("no_proxy", "127.0.0.1")
  with contextlib.ExitStack() as stack:
    yield lambda *x, **y: stack.enter_context(contextlib.closing(OpenEnv(*x, **y)))


def shop(env, task, right=True):
  color, thing = re.search(r"Buy a (\w+) (\w+)", env.reset(task, 1)).groups()
  lines = env.step(f"search {thing}").text.split("\n")
  number = next(x[0] for x in lines if (color in x) == right)
  return play(env, task, [f"search {thing}", f"buy {number}"])


@pytest.mark.slow
def test_gold_and_wrong_plays_of_50_seeds(client, url):
  env = client(url, legal_field="commands", test_tasks=50)
  tasks = env.generate(True)
  assert sum(shop(env, x).success for x in tasks) == 50
  assert sum(shop(env, x, right=False).reward for x in tasks) == 0


def test_fields_and_legal_commands(client, url):
  env = client(url + "/ws", observation_fields=["text"], legal_field="commands")
  assert "commands" not in env.reset({"seed": 0}, 0) and "buy 1" not in env.legal()
  env.step("search hat")
  assert "buy 1" in env.legal()
  env = client(url)
  assert '\ncommands: ["search mug"' in env.reset({}, 0) and env.legal() is None


def test_rows_are_passed_to_reset(client, url, tmp_path):
  env = client(url)
  (path := tmp_path / "tasks.csv").write_text("color,thing,seed\nred,pen,3\n")
  (task,) = env.load(str(path), {})
  assert task["seed"] == 3 and env.reset(task, 0).startswith("Buy a red pen")
  path.write_text("color,thing\nred,car\n")
  with pytest.raises(UsageError, match="has no red car"):
    env.load(str(path), {})


def test_whole_actions_as_json(client, url):
  env = client(url, action_field="")
  said = ["search pen", "[]", "{}", '{"message": 1}', '{"message": "search pen"}']
  steps = play(env, {"seed": 0}, said).steps
  assert [x.info.get("valid", True) for x in steps] == [False] * 4 + [True]
  assert "message: Field required" in steps[2].text and "red pen" in steps[4].text


def test_wrong_field_names(client, url):
  with pytest.raises(UsageError, match="Did you mean 'text'"):
    client(url, observation_fields=["txt"]).generate(False)
  with pytest.raises(InfrastructureError, match=r"action_field.*message"):
    play(client(url, action_field="code"), {"seed": 0}, ["search pen"])


def test_sessions_are_separate_and_a_full_server_is_a_fault(client, url):
  envs = [client(url, legal_field="commands") for _ in range(SESSIONS)]
  with concurrent.futures.ThreadPoolExecutor(SESSIONS) as pool:
    plays = list(pool.map(shop, envs, [{"seed": x} for x in range(SESSIONS)]))
  assert all(x.success for x in plays)
  with pytest.raises(InfrastructureError, match="capacity"):
    client(url).reset({"seed": 0}, 0)


def test_a_lost_connection_is_a_fault_until_the_next_reset(client, url):
  env = client(url, legal_field="commands")
  env.reset({"seed": 0}, 0)
  env._socket.socket.shutdown(socket.SHUT_RDWR)
  for _ in range(2):
    with pytest.raises(InfrastructureError):
      env.step("search pen")
  assert shop(env, {"seed": 0}).success
  env._socket.socket.shutdown(socket.SHUT_RDWR)
  assert shop(env, {"seed": 1}).success


def test_a_silent_server_stops_a_run_before_it_trains(client):
  with socket.create_server(("127.0.0.1", 0)) as silent:
    env = client(
      f"http://me:secret@127.0.0.1:{silent.getsockname()[1]}", reset_timeout=1
    )
    with pytest.raises(UsageError, match=r"server at .* failed.*Check that") as caught:
      env.generate(False)
  assert "secret" not in str(caught.value)


@pytest.mark.parametrize("bad", ["", "127.0.0.1:80", "ftp://127.0.0.1", "http://:x"])
def test_bad_addresses(bad):
  with pytest.raises(UsageError, match="option url"):
    OpenEnv(bad)


@pytest.mark.slow
def test_a_server_that_dies_and_comes_back(client):
  with serving(port := free_port()) as url:
    env = client(url, legal_field="commands")
    env.reset({"seed": 0}, 0)
  with pytest.raises(InfrastructureError):
    env.step("search pen")
  with serving(port):
    assert shop(env, {"seed": 0}).success
