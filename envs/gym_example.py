"""A small Gymnasium text environment, with the id envs.gym_example:Corridor-v0."""

import string

import gymnasium

ROOMS = ("attic", "cellar", "garden", "kitchen", "library", "pantry", "study")


class Corridor(gymnasium.Env):
  """Walk along a row of rooms, and stop in the one that is named."""

  observation_space = action_space = gymnasium.spaces.Text(
    300, charset=string.printable
  )

  def __init__(self, rooms=4):
    self.size = rooms

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.rooms = self.np_random.choice(ROOMS, self.size, replace=False).tolist()
    self.here, self.goal = self.np_random.choice(self.size, 2, replace=False).tolist()
    return (
      f"From left to right: {', '.join(self.rooms)}. Stop in the "
      f"{self.rooms[self.goal]}. Reply left, right or stop.\n{self.where()}"
    ), self.info()

  def step(self, action):
    if action not in self.info()["commands"]:
      return f"You cannot. {self.where()}", 0, False, False, self.info(valid=False)
    self.here += {"left": -1, "right": 1, "stop": 0}[action]
    stopped = action == "stop"
    reward = float(stopped and self.here == self.goal)
    return self.where(), reward, stopped, False, self.info()

  def where(self):
    return f"You are in the {self.rooms[self.here]}."

  def info(self, valid=True):
    ways = {"left": self.here > 0, "right": self.here < self.size - 1, "stop": True}
    return {"commands": [x for x in ways if ways[x]], "valid": valid}


gymnasium.register("Corridor-v0", Corridor)
