"""The grid worlds against plain Python and Gymnasium, reading only their text."""

import collections
import functools
import random

import jax
import numpy as np
import pytest
from gymnasium.envs.toy_text import frozen_lake

from arl_jax import envs
from arl_jax.errors import UsageError
from arl_jax.trajectory import Ending

STEPS = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
CASES = {
  "sokoban": ("sokoban", {}),
  "crowded": ("sokoban", {"size": 5, "boxes": 2, "max_turns": 2, "moves_per_turn": 3}),
  "lake": ("frozenlake", {}),
  "slippery": ("frozenlake", {"slippery": True}),
  "rough": (
    "frozenlake",
    {"size": 6, "hole_share": 0.5, "max_turns": 2, "moves_per_turn": 3},
  ),
}
Game = collections.namedtuple("Game", "level test turns")
Turn = collections.namedtuple("Turn", "moves text reward ending")


@functools.cache
def random_games(case, count=1000):
  """An environment, and games in which each move and their number are drawn evenly."""
  name, options = CASES[case]
  env, rng = envs.make(name, **options), random.Random(0)
  most = env.moves_per_turn
  moves = [
    [rng.choices(list(STEPS), k=rng.randint(1, most)) for _ in range(env.max_turns)]
    for _ in range(count)
  ]
  actions = np.array([[envs.as_bytes(" ".join(x), 20) for x in row] for row in moves])

  def play(seed, actions):
    params = env.default_params.replace(test=seed % 2 == 1)
    keys = jax.random.split(jax.random.key(seed), len(actions) + 1)
    level, state = env.reset_env(keys[0], params)

    def turn(state, drawn):
      reply, state, reward, _, _ = env.step_env(drawn[0], state, drawn[1], params)
      return state, (reply, reward, state.ending)

    return level, *jax.lax.scan(turn, state, (keys[1:], actions))[1]

  run = jax.jit(jax.vmap(play), compiler_options={"xla_backend_optimization_level": 0})
  records = jax.device_get(run(np.arange(count), actions))
  games = []
  for i, (level, replies, rewards, endings) in enumerate(zip(*records, strict=True)):
    played = np.flatnonzero(endings)[0] + 1
    turns = map(Turn, moves[i][:played], map(env.text, replies), rewards, endings)
    games.append(Game(env.text(level), i % 2 == 1, list(turns)))
  return env, games


def find(text, symbols):
  return frozenset(
    (r, c)
    for r, line in enumerate(text.split("\n"))
    for c, symbol in enumerate(line.split(" "))
    if symbol in symbols
  )


class PlainSokoban:
  def __init__(self, text):
    self.floor, self.targets = find(text, "_OX*PS"), find(text, "O*S")
    (player,) = find(text, "PS")
    self.start = player, find(text, "X*")

  def move(self, state, way):
    ((r, c), boxes), (dr, dc) = state, STEPS[way]
    near, far = (r + dr, c + dc), (r + 2 * dr, c + 2 * dc)
    if near not in boxes:
      return (near, boxes) if near in self.floor else state
    if far in self.floor and far not in boxes:
      return near, boxes - {near} | {far}
    return state

  def ending(self, state):
    return Ending.SUCCESS if state[1] == self.targets else Ending.RUNNING

  def check(self, state, text):
    shown = PlainSokoban(text)
    assert (shown.floor, shown.targets, shown.start) == (
      self.floor,
      self.targets,
      state,
    )


class PlainLake:
  def __init__(self, text):
    self.cells, self.holes = find(text, "_HGP"), find(text, "H")
    (self.start,), (self.goal,) = find(text, "P"), find(text, "G")

  def move(self, state, way):
    near = (state[0] + STEPS[way][0], state[1] + STEPS[way][1])
    return near if near in self.cells else state

  def ending(self, state):
    if state in self.holes:
      return Ending.FAILURE
    return Ending.SUCCESS if state == self.goal else Ending.RUNNING

  def check(self, state, text):
    assert find(text, "P") == {state}
    assert find(text, "H") == self.holes - {state}
    assert find(text, "G") == {self.goal} - {state}


def plain(case, text):
  return {"sokoban": PlainSokoban, "frozenlake": PlainLake}[CASES[case][0]](text)


def fewest_moves(rules):
  moves, queue = {rules.start: 0}, [rules.start]
  for state in queue:
    if rules.ending(state) == Ending.SUCCESS:
      return moves[state]
    if rules.ending(state) == Ending.RUNNING:
      for after in {rules.move(state, way) for way in STEPS} - moves.keys():
        moves[after] = moves[state] + 1
        queue.append(after)
  return float("inf")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sokoban", "crowded", "lake", "rough"])
def test_rules_match_plain_python(case):
  env, games = random_games(case)
  for game in games:
    rules = plain(case, game.level)
    state = rules.start
    for number, turn in enumerate(game.turns, 1):
      for way in turn.moves:
        if rules.ending(state) == Ending.RUNNING:
          state = rules.move(state, way)
      rules.check(state, turn.text)
      otherwise = Ending.TURN_LIMIT if number == env.max_turns else Ending.RUNNING
      assert turn.ending == (rules.ending(state) or otherwise)
      assert turn.reward == (turn.ending == Ending.SUCCESS)
  assert any(game.turns[-1].ending == Ending.SUCCESS for game in games)


@pytest.mark.parametrize("case", ["lake", "slippery"])
def test_lake_matches_gymnasium(case):
  env, games = random_games(case)
  drawn = collections.Counter()
  for game in games[:500]:
    rows = game.level.translate(str.maketrans("P_", "SF", " ")).split("\n")
    theirs = frozen_lake.FrozenLakeEnv(desc=rows, is_slippery=env.slippery)
    state = "".join(rows).index("S")
    for turn in game.turns:
      outcomes = theirs.P[state][getattr(frozen_lake, turn.moves[0].upper())]
      state = turn.text.split().index("P")
      ours = (state, turn.reward, turn.ending in (Ending.SUCCESS, Ending.FAILURE))
      possible = [outcome[1:] for outcome in outcomes]
      assert ours in possible
      if len(set(possible)) == 3:
        drawn[possible.index(ours)] += 1
  if env.slippery:
    shares = [drawn[i] / drawn.total() for i in range(3)]
    np.testing.assert_allclose(shares, 1 / 3, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sokoban", "crowded", "lake", "rough"])
def test_levels_are_unsolved_and_solvable_in_time(case):
  env, games = random_games(case)
  lengths = {fewest_moves(plain(case, game.level)) for game in games}
  assert 1 <= min(lengths) <= max(lengths) <= env.max_turns * env.moves_per_turn
  assert len(lengths) >= 5


@pytest.mark.slow
def test_sokoban_has_the_boxes_asked_for():
  for case, boxes in [("sokoban", 1), ("crowded", 2)]:
    for game in random_games(case)[1]:
      assert len(find(game.level, "X*")) == len(find(game.level, "O*S")) == boxes


@pytest.mark.parametrize("case", CASES)
def test_no_test_level_is_a_training_level(case):
  games = random_games(case)[1]
  train, test = ({x.level for x in games if x.test == side} for side in (False, True))
  assert train.isdisjoint(test)


@pytest.mark.parametrize("case", ["sokoban", "lake", "slippery"])
def test_default_levels_are_varied_and_beat_random_play(case):
  games = random_games(case)[1]
  assert len({game.level for game in games}) > 0.85 * len(games)
  assert np.mean([game.turns[-1].ending == Ending.SUCCESS for game in games]) < 0.25


@pytest.mark.parametrize(
  ("name", "option", "value"),
  [
    ("sokoban", "size", 4),
    ("sokoban", "size", "big"),
    ("sokoban", "boxes", 0),
    ("sokoban", "boxes", 5),
    ("sokoban", "wall_share", -0.1),
    ("sokoban", "max_turns", -1),
    ("sokoban", "test_share", 1e-6),
    ("frozenlake", "size", 1000),
    ("frozenlake", "slippery", "no"),
    ("frozenlake", "hole_share", float("nan")),
    ("frozenlake", "moves_per_turn", 0),
  ],
)
def test_bad_options_are_named(name, option, value):
  with pytest.raises(UsageError, match=option):
    envs.make(name, **{option: value})


def test_a_share_can_be_a_whole_number():
  def world(name, **options):
    env = envs.make(name, **options)
    return jax.jit(env.start)(jax.random.key(0), env.default_params)[0]

  assert not world("frozenlake", hole_share=0).holes.any()
  whole, real = (world("sokoban", wall_share=x) for x in (1, 1.0))
  np.testing.assert_array_equal(whole.walls, real.walls)
  assert whole.walls.any()
