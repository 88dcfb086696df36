"""Experts, chance and rules. Each referee knows only an episode's text."""

import collections
import functools
import itertools
import operator
import random
import re

import jax
import numpy as np
import pytest

from arl_jax import envs
from arl_jax.envs import scripted
from arl_jax.envs.calculator import Sum
from arl_jax.errors import UsageError
from arl_jax.trajectory import Ending

KEY = jax.random.key(0)
SUITE = [name for name in envs.names() if name not in ("guess", "relay", "tictactoe")]


@functools.cache
def games(name):
  """Test episodes: by the expert, by chance, and by an expert that often blunders."""
  env, rng = envs.make(name), random.Random(0)
  templates = list(env.script.grammar.commands.values())

  def clumsy(seen, said):
    if rng.random() < 0.7:
      return env.expert(seen, said)
    template = rng.choice(templates)
    return template.show(template.sample(rng))

  game = scripted.Game(env, 300, test=True)
  return env, *(game.play(player, KEY) for player in (env.expert, None, clumsy))


def turns(game):
  """Each turn's command, reply and reward."""
  return zip(game.said, [*game.seen[1:], game.last], game.rewards, strict=True)


def calculator(game):
  a, op, b = re.fullmatch(r"What is (\d+) (.+) (\d+)\?", game.seen[0]).groups()
  truth = int(a) * int(b) if op == "times" else int(a) / int(b)
  for command, reply, reward in turns(game):
    verb, *numbers = command.split()
    if verb == "answer":
      return int(numbers[0]) == truth
    tool = operator.mul if verb == "multiply" else operator.floordiv
    assert reply in (f"It is {tool(*map(int, numbers))}.", "Error. Try again.")
    assert reward == pytest.approx(-0.05)
  return False


def countdown(game):
  target, *given = map(int, re.findall(r"\d+", game.seen[0]))
  left = list(given)
  for command, reply, _ in turns(game):
    a, sign, b = (int(x) if x.isdigit() else x for x in command.split())
    result = {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[sign]
    there = collections.Counter([a, b]) <= collections.Counter(left)
    if not there or result not in range(1, 1000):
      assert reply == "Invalid."
      continue
    left.remove(a)
    left.remove(b)
    if not left and result == target:
      return True
    left = [*left, result] if left else list(given)
    shown = reply.partition("from ")[2].rstrip(".").split()
    assert sorted(map(int, shown)) == sorted(left)
  return False


def crafting(game):
  recipes = {x: y.split() for x, y in re.findall(r"(\w+) needs (.+?)\.", game.seen[0])}
  have = collections.Counter()
  for command, reply, _ in turns(game):
    verb, item = command.split()
    parts = collections.Counter(recipes.get(item, ["none"]) if verb == "craft" else [])
    if parts <= have:
      have = have - parts + collections.Counter([item])
      assert collections.Counter(reply[len("You have ") : -1].split()) == have
    else:
      assert reply == "Invalid."
  return game.seen[0].split()[-1].rstrip(".") in have


def household(game):
  """The last treatment counts, and the thing must be put down where it is wanted."""
  state, thing, goal = re.search(r"a (\w+ )?(\w+) to the (\w+)", game.seen[0]).groups()
  rooms = {"heat": "kitchen", "cool": "kitchen", "clean": "bathroom"}
  places = {"kitchen": "counter cupboard", "bathroom": "shelf cabinet"}
  places["bedroom"] = "bed drawer"
  held, states, put = None, {}, {}
  for before, (command, reply, _) in zip(game.seen, turns(game), strict=True):
    if view := re.search(r"In the (\w+): (.*)\. The \w+ is (\w+)", before):
      room, reach, is_open = view[1], set(view[2].split()), view[3] == "open"
    verb, _, what = command.partition(" ")
    possible = {
      "go": what != room,
      "open": not is_open,
      "take": not held and what in reach,
      "put": held and what in places[room].split()[: 1 + is_open],
    }.get(verb, held and rooms.get(verb) == room)
    assert bool(possible) == (reply != "Invalid.")
    if possible and verb == "take":
      held, put[what] = what, None
      reach.remove(what)
    elif possible and verb == "put":
      reach.add(held)
      put[held], held = what, None
    elif possible and verb in rooms:
      states[held] = {"heat": "hot ", "cool": "cold ", "clean": "clean "}[verb]
  return put.get(thing) == goal and state in (None, states.get(thing))


def lookup(game):
  """`None` where the entries that were read do not settle it."""
  *chain, person = (
    game.seen[0][len("Who is the ") : -1].replace(" the", "").split(" of ")
  )
  known = {}
  for command, reply, _ in turns(game):
    if command.startswith("search"):
      name, facts = reply.rstrip(".").split(": ")
      assert name == command.split()[1]
      entry = dict(map(str.split, facts.split(", ")))
      assert known.setdefault(name, entry) == entry
  for relation in reversed(chain):
    person = known.get(person, {}).get(relation)
  return person and game.said[-1] == f"answer {person}"


def mastermind(game):
  """Some code must fit all the feedback."""

  def feedback(code, guess):
    exact = sum(map(operator.eq, code, guess))
    common = (collections.Counter(code) & collections.Counter(guess)).total()
    return f"{exact} exact, {common - exact} near."

  colours, *clue = re.fullmatch(
    r"Colours: (.+)\. Tried (.+): (.+)", game.seen[0]
  ).groups()
  told = [clue, *((command, reply) for command, reply, _ in turns(game))]
  assert any(
    all(feedback(code, guess.split()) == reply for guess, reply in told)
    for code in itertools.product(colours.split(), repeat=3)
  )
  return game.last == "3 exact, 0 near."


def recall(game):
  cities, right = {}, 0
  for shown, command in zip(game.seen, game.said, strict=True):
    if " moves to " in shown:
      cities[shown.split()[0]] = shown.split()[-1].rstrip(".")
    elif shown.startswith("Where") and command != "ok":
      right += command == f"in {cities[shown[len('Where is ') : -1]]}"
  return right == 2


def shop(game):
  _, _, size, colour, material, kind, *_, budget = game.seen[0].rstrip(".").split()
  searched, lines, item, picked = None, [], None, {}
  for command, reply, reward in turns(game):
    verb, _, what = command.partition(" ")
    if reply == "Invalid.":
      continue
    if verb == "search":
      searched, lines, item = what, re.findall(r"(\w+) for (\d)", reply), None
      assert sum(x == material and y <= budget for x, y in lines) == 1
    elif verb == "open":
      item, picked = lines[int(what) - 1], {}
    elif verb == "choose":
      picked[what in ("small", "medium", "large")] = what
    else:
      met = [item[0] == material, item[1] <= budget]
      met += [x in picked.values() for x in (size, colour)]
      assert reward == np.mean(met) * (searched == kind)
      return reward == 1
  return False


def tally(game):
  return sum(map(int, re.findall(r"\d", game.seen[0]))) % 7 == int(game.said[0])


REFEREES = {
  referee.__name__: referee
  for referee in (
    *(calculator, countdown, crafting, household),
    *(lookup, mastermind, recall, shop, tally),
  )
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITE)
def test_the_expert_wins_chance_loses_and_a_referee_agrees(name):
  _, expert, chance, clumsy = games(name)
  assert np.mean([x.success for x in expert]) >= 0.95
  assert np.mean([x.success for x in chance]) < 0.25
  assert {x.success for x in clumsy} == {False, True}
  if referee := REFEREES.get(name):  # The grid worlds have theirs elsewhere.
    for game in [*expert, *chance, *clumsy]:
      assert referee(game) in (game.success, None), game


def test_the_calculator_fails_at_its_rate_and_easy_items_need_no_call():
  expert = games("calculator")[1]
  replies = [reply for game in expert for reply in game.seen[1:]]
  assert replies.count("Error. Try again.") / len(replies) == pytest.approx(
    0.1, abs=0.05
  )
  easy = [len(game.said) == 1 for game in expert]
  assert easy == [game.seen[0].endswith((" 1?", " 10?")) for game in expert]


def test_questions_about_the_same_factors_are_on_one_side_of_the_split():
  env = envs.make("calculator")
  same = [(12, False, 34), (34, False, 12), (408, True, 12), (408, True, 34)]
  hashes = [int(env.task_hash(Sum(*x))) for x in [*same, (13, False, 34)]]
  assert len(set(hashes[:-1])) == 1 != len(set(hashes))


@pytest.mark.parametrize("name", ["countdown", "household", "lookup", "recall", "shop"])
def test_a_tasks_split_does_not_depend_on_the_room_kept_for_harder_ones(name):
  easy, env = envs.make(name, difficulty=1), envs.make(name)

  def both(key):
    world, _ = env.start(key, easy.default_params)
    like, _ = jax.eval_shape(easy.start, key, easy.default_params)
    cut = jax.tree.map(lambda x, y: x[tuple(map(slice, y.shape))], world, like)
    return env.task_hash(world), easy.task_hash(cut)

  padded, bare = jax.jit(jax.vmap(both))(jax.random.split(KEY, 20))
  assert padded.tolist() == bare.tolist()
  assert len(set(bare.tolist())) > 10


def test_recall_overwrites_facts_among_distractors():
  stories = [" ".join(game.seen) for game in games("recall")[1]]
  asked_after_moving = r"(\w+) moves.* \1 moves.*Where is \1"
  assert np.mean([bool(re.search(asked_after_moving, x)) for x in stories]) > 0.4
  assert np.mean([" likes " in x for x in stories]) > 0.7


@pytest.mark.slow
def test_on_slippery_ice_the_expert_wins_as_often_as_any_policy_can():
  from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

  env = envs.make("frozenlake", slippery=True, size=3, max_turns=5)
  best = []
  for game in (played := scripted.play(env, env.expert, KEY, 500)):
    rows = game.seen[0].translate(str.maketrans("P_", "SF", " ")).split("\n")
    moves, value = FrozenLakeEnv(desc=rows).P, [0] * 9
    for _ in range(env.max_turns):
      value = [
        max(sum(p * (r + value[to]) for p, to, r, _ in x) for x in moves[at].values())
        for at in range(9)
      ]
    best.append(value["".join(rows).index("S")])
  assert np.mean([x.success for x in played]) == pytest.approx(np.mean(best), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITE)
def test_a_curriculums_lowest_level_is_the_environment_at_difficulty_1(
  name, monkeypatch
):
  easy, env = envs.make(name, difficulty=1), envs.make(name)
  own = scripted.play(easy, easy.expert, KEY, 300)
  monkeypatch.setattr(type(env), "default_params", easy.default_params)
  lowered = scripted.play(env, env.expert, KEY, 300)
  assert np.mean([x.ending == Ending.SUCCESS for x in lowered]) >= 0.95
  lengths = [np.mean([len(x.said) for x in played]) for played in (own, lowered)]
  assert lengths[0] == pytest.approx(lengths[1], rel=0.1)


@pytest.mark.parametrize("name", SUITE)
@pytest.mark.parametrize("difficulty", [-1, 10**6])
def test_a_difficulty_out_of_range_is_refused(name, difficulty):
  with pytest.raises(UsageError, match="difficulty must be from"):
    envs.make(name, difficulty=difficulty)
