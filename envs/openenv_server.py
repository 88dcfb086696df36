"""A small OpenEnv server: a shop in which the agent buys the item that was asked for.

Run it with `python envs/openenv_server.py --port=8000`. It needs openenv-core.
"""

import argparse
import random

import uvicorn
from openenv.core.env_server import (
  Action,
  Environment,
  Observation,
  State,
  create_fastapi_app,
)

COLORS = ("red", "blue", "green", "black", "white", "yellow")
THINGS = ("mug", "hat", "lamp", "bag", "pen", "sock")


class Command(Action):
  message: str


class Page(Observation):
  text: str
  commands: list[str]


class Shop(Environment):
  """Search for a kind of thing, then buy one of the results by its number."""

  SUPPORTS_CONCURRENT_SESSIONS = True

  def reset(self, seed=None, episode_id=None, color=None, thing=None):
    if color not in (None, *COLORS) or thing not in (None, *THINGS):
      raise ValueError(f"The shop has no {color} {thing}.")
    rng = random.Random(seed)
    self.stock = {x: rng.sample(COLORS, len(COLORS)) for x in THINGS}
    self.wanted = f"{color or rng.choice(COLORS)} {thing or rng.choice(THINGS)}"
    self.results = {}
    return self.page(f"Buy a {self.wanted}. Reply with: search THING, or buy NUMBER.")

  def step(self, action, timeout_s=None):
    verb, _, rest = action.message.partition(" ")
    if verb == "search" and rest in THINGS:
      self.results = {str(i): f"{x} {rest}" for i, x in enumerate(self.stock[rest], 1)}
      return self.page("\n".join(f"{i}: {x}" for i, x in self.results.items()))
    if verb == "buy" and rest in self.results:
      right = self.results[rest] == self.wanted
      return self.page(f"You bought a {self.results[rest]}.", float(right), done=True)
    return self.page("Reply with: search THING, or buy NUMBER after a search.")

  def page(self, text, reward=0.0, done=False):
    commands = [f"search {x}" for x in THINGS] + [f"buy {x}" for x in self.results]
    return Page(text=text, commands=commands, reward=reward, done=done)

  @property
  def state(self):
    return State()


if __name__ == "__main__":
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--port", type=int, default=8000)
  parser.add_argument("--sessions", type=int, default=1024, help="the most at once")
  flags = parser.parse_args()
  app = create_fastapi_app(Shop, Command, Page, max_concurrent_envs=flags.sessions)
  uvicorn.run(app, host="127.0.0.1", port=flags.port, log_level="warning")
