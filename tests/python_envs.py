"""Hosted environments that misbehave on request. Workers import this: keep it light."""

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
