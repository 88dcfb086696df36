"""Hosted environments that misbehave on request. Workers import this: keep it light."""

import asyncio
import os
import pathlib
import random
import signal
import subprocess
import sys
import time

from arl_jax import consult
from arl_jax.hosted import HostedEnv, InfrastructureError, Step

KINDS = ["fine", "long", "hang", "raise", "die", "outage", "bad_reset", "wordy"]


class Acting(HostedEnv):
  """Does at its second step what the task's `do` says. Saying `left` earns 0.25."""

  max_turns = 7

  def generate(self, test):
    return [{"do": kind, "test": test} for kind in KINDS]

  def reset(self, task, seed):
    self.task, self.turn = task, 0
    if task["do"] == "bad_reset":
      raise OSError("no such level")
    if task["do"] == "wordy":
      return "word " * 999
    return f"Go {task['do']}. Your luck is {seed}."

  def legal(self):
    """Other commands each turn, and none at the third."""
    return [["left", "left twice", "up"], ["left", "right"], None][self.turn % 3]

  def step(self, action):
    self.turn += 1
    do, reward = self.task["do"], 0.25 * (action == "left")
    if do == "long":
      return Step(f"Turn {self.turn} heard {len(action)}." + " on" * 20, reward)
    if self.turn < 2:
      return "Again.", reward, False, False, {"tool_calls": 2}
    if do == "hang":
      self.child = subprocess.Popen(["sleep", "600"])
      pathlib.Path(self.task.get("note", os.devnull)).write_text(str(self.child.pid))
      while True:
        pass
    if do == "raise":
      raise ZeroDivisionError("as asked")
    if do == "die":
      os.kill(os.getpid(), signal.SIGKILL)
    if do == "outage":
      raise InfrastructureError("the server is down")
    return Step("Done.", 1.0, True)

  def expert(self):
    return "left"


class Returning(HostedEnv):
  """Returns the Python expression that it is given, as a careless author might."""

  def reset(self, task, seed):
    return "Go."

  def step(self, action):
    return eval(action, {"os": os, "sys": sys, "Step": Step, "consult": consult})


class Meeting(HostedEnv):
  """A step returns only once all of the task's `count` episodes are in theirs."""

  def reset(self, task, seed):
    self.folder, self.count = pathlib.Path(task["folder"]), task["count"]
    return "Go."

  def step(self, action):
    (self.folder / str(os.getpid())).touch()
    while len(list(self.folder.iterdir())) < self.count:
      time.sleep(0.02)
    return Step("Met.", 1.0, True)


class Coin(HostedEnv):
  """Call the task's side. A share of the steps raise, end the process or hang."""

  max_turns = 2

  def __init__(self, faults: float = 0.0, hangs: float = 0.0, log: str = ""):
    self.faults, self.hangs, self.log = faults, hangs, log

  def generate(self, test):
    return [{"side": "ab"[i % 2], "number": 2 * i + test} for i in range(8)]

  def reset(self, task, seed):
    self.side, self.rng = task["side"], random.Random(seed)
    if self.log:
      with open(f"{self.log}.{os.getppid()}", "a") as file:
        print(seed, file=file)
    return f"Task {task['number']}: say {self.side}."

  def legal(self):
    return ["a", "b", "c"]

  def step(self, action):
    if self.rng.random() < self.faults:
      self.rng.choice([lambda: 1 / 0, lambda: os._exit(1)])()
    time.sleep(600 * (self.rng.random() < self.hangs))
    return Step("No.", float(action == self.side), action == self.side)

  def expert(self):
    return self.side


class Lamp(Coin):
  """`Coin`, where only an image tells the side: red for a, and blue for b."""

  def reset(self, task, seed):
    super().reset(task, seed)
    return "Which?"

  def image(self):
    import numpy as np

    return np.full((3, 5, 3), [255, 0, 0] if self.side == "a" else [0, 0, 255], "u1")


class AsyncActing(Acting):
  """`Acting` with coroutines. `block` holds up its worker's whole event loop."""

  def generate(self, test):
    return [{"do": kind, "test": test} for kind in ("fine", "die", "hang", "block")]

  async def reset(self, task, seed):
    await asyncio.sleep(0)
    return super().reset(task, seed)

  async def step(self, action):
    if self.turn and self.task["do"] in ("hang", "block"):
      await asyncio.sleep(0.05)
      time.sleep(600 * (self.task["do"] == "block"))
      await asyncio.sleep(600)
    await asyncio.sleep(0.2 * self.turn * (self.task["do"] == "fine"))
    return super().step(action)

  async def close(self):
    pathlib.Path(self.task.get("closed", os.devnull)).write_text("closed")


class AsyncMeeting(HostedEnv):
  """A step returns its pid, once `count` episodes of its process are in theirs."""

  arrived = 0

  async def reset(self, task, seed):
    self.count = task["count"]
    return "Go."

  async def step(self, action):
    AsyncMeeting.arrived += 1
    while AsyncMeeting.arrived < self.count:
      await asyncio.sleep(0.01)
    said = consult.complete("judge", [{"role": "user", "content": action}])
    return Step(f"{os.getpid()} {said}", 1.0, True)


class Gated(Coin):
  """Writes a file for each step. A task's first step waits for the files in `gates`."""

  def __init__(self, folder: str, gates: dict, tasks: int = 8):
    super().__init__()
    self.folder, self.gates, self.tasks = pathlib.Path(folder), gates, tasks

  def generate(self, test):
    return [{"side": "z", "number": i} for i in range(self.tasks)]

  def reset(self, task, seed):
    self.number, self.turn = task["number"], 0
    return super().reset(task, seed)

  def step(self, action):
    while not (self.folder / self.gates.get(str(self.number), "")).exists():
      time.sleep(0.01)
    self.turn += 1
    (self.folder / f"{self.number}.{self.turn}").touch()
    return Step("No.", self.rng.random())


class Winning(Coin):
  """Wins in turn 2. While the file `hold` is there, that turn waits, and says so."""

  def __init__(self, hold: str):
    super().__init__()
    self.hold = pathlib.Path(hold)

  def reset(self, task, seed):
    self.turn = 0
    return super().reset(task, seed)

  def step(self, action):
    self.turn += 1
    while self.turn == 2 and self.hold.exists():
      self.hold.with_suffix(".reached").touch()
      time.sleep(0.01)
    return Step("Go on.", float(self.turn == 2), self.turn == 2)


class Raising(Coin):
  """Task n raises an exception of its own. With `even`, odd tasks are always solved."""

  def __init__(self, even: bool = False):
    super().__init__()
    self.even = even

  def generate(self, test):
    return [{"side": "a", "number": i} for i in range(11)]

  def reset(self, task, seed):
    self.number = task["number"]
    return super().reset(task, seed)

  def step(self, action):
    if not self.even:
      raise ValueError(f"bug {self.number} on {action!r}")
    return Step("Done.", self.number % 2, True)


async def lookup(word: str) -> str:
  """Looks a word up."""
  await asyncio.sleep(0)
  return f"{word} in {os.getpid()}"


def strict_grader(response, answer):
  """Raises on about every other reply."""
  return int("1" + "x" * (sum(response.encode()) % 2))


def spell(word: str) -> str:
  """Writes a word in capitals."""
  return word.upper()
