"""ALFWorld on the real engine: its own games, and one small game written here."""

import collections
import json
import os
import pathlib
import random
import sys
import tarfile
import tempfile
import types

import pytest
import resources

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.adapters.alfworld import AlfWorld
from arl_jax.suite.adapters.alfworld_expert import TYPES, Goal, next_command

pytest.importorskip("textworld")
pytest.importorskip("fast_downward")
pytestmark = pytest.mark.xdist_group("alfworld")

DOMAIN = """(define (domain flat) (:requirements :adl :typing)
(:types agent receptacle object rtype otype)
(:predicates (awake ?a - agent)
  (near ?r - receptacle) (inReceptacle ?o - object ?r - receptacle)
  (holds ?a - agent ?o - object) (objectType ?o - object ?t - otype)
  (receptacleType ?r - receptacle ?t - rtype))
(:action GotoLocation :parameters (?r - receptacle) :precondition () :effect (near ?r))
(:action PickupObject :parameters (?a - agent ?o - object ?r - receptacle)
  :precondition (and (near ?r) (inReceptacle ?o ?r))
  :effect (and (holds ?a ?o) (not (inReceptacle ?o ?r))))
(:action PutObject :parameters (?a - agent ?o - object ?r - receptacle)
  :precondition (and (near ?r) (holds ?a ?o))
  :effect (and (inReceptacle ?o ?r) (not (holds ?a ?o)))))"""
PROBLEM = """(define (problem one) (:domain flat)
(:objects me - agent Mug_bar_1 - object Desk_bar_1 Shelf_bar_1 - receptacle
  MugType - otype ShelfType - rtype)
(:init (inReceptacle Mug_bar_1 Desk_bar_1) (objectType Mug_bar_1 MugType)
  (receptacleType Shelf_bar_1 ShelfType) (awake me))
(:goal (exists (?r - receptacle ?o - object)
  (and (inReceptacle ?o ?r) (objectType ?o MugType) (receptacleType ?r ShelfType)))))"""
GRAMMAR = '''grammar :: """{
  "task": [{"rhs": "Your task is to: put a mug on the shelf."}],
  "look.feedback": [{"rhs": "You see a desk 1 and a shelf 1."}]
}""";
action GotoLocation { template :: "go to {r}"; feedback :: "You are there."; }
action PickupObject { template :: "take {o} from {r}"; feedback :: "Taken."; }
action PutObject { template :: "PUT"; feedback :: "Done."; }
'''


def write_game(folder, put="move {o} to {r}", **more):
  folder.mkdir(parents=True, exist_ok=True)
  grammar = GRAMMAR.replace("PUT", put)
  game = {"pddl_domain": DOMAIN, "pddl_problem": PROBLEM, "grammar": grammar} | more
  (folder / "game.tw-pddl").write_text(json.dumps(game))
  return str(folder)


def extract(folder, each, types):
  """Unpacks games of the types, `each` from different tasks of each type."""
  found = collections.defaultdict(set)
  with tarfile.open(resources.shared("data/alfworld/games.tar.xz"), "r|xz") as archive:
    for member in archive:
      if member.name.endswith("game.tw-pddl"):
        task = member.name.split("/")[-3]
        kind = task.partition("-")[0]
        if kind in types and len(found[kind]) < each and task not in found[kind]:
          found[kind].add(task)
          archive.extract(member, folder, filter="data")
      if sum(map(len, found.values())) == each * len(types):
        break
  return str(folder)


@pytest.fixture(scope="module")
def env():
  env = AlfWorld()
  yield env
  env.close()


@pytest.fixture(scope="module")
def lamp(env, tmp_path_factory):
  folder = extract(tmp_path_factory.mktemp("games"), 1, ["look_at_obj_in_light"])
  return env.load(folder, {})[0]


@pytest.mark.parametrize("put", ["put {o} in/on {r}", "move {o} to {r}"])
@pytest.mark.parametrize("said", ["put mug 1 on shelf 1", "Move mug 1 to shelf 1."])
def test_either_wording_works_in_either_grammar(env, tmp_path, put, said):
  (task,) = env.load(write_game(tmp_path, put), {})
  start = ["go to desk 1", "take mug 1 from desk 1", "go to shelf 1"]
  first = play(env, task, start).first
  assert put.format(o="X", r="R") in first
  assert first.endswith("Your task is to: put a mug on the shelf.")
  assert put.format(o="mug 1", r="shelf 1") in env.legal()
  assert play(env, task, [*start, said]).reward == 1
  assert play(env, task, [*start, "move mug 1 to desk 1"]).reward == 0


def test_the_expert_wins_a_real_game_with_legal_commands(env, lamp):
  def expert(_):
    assert env.expert() in env.legal()
    return env.expert()

  played = play(env, lamp, expert)
  assert played.success and played.reward == 1
  assert "_bar_" not in played.first + "".join(step.text for step in played.steps)
  assert play(env, lamp, played.said[:-1], seed=1).reward == 0
  assert env.reset(lamp, 2) == played.first


def test_the_searching_expert_begins_at_the_only_desk_and_uses_what_is_there(env, lamp):
  searcher = AlfWorld(expert_searches=True)
  played = play(searcher, lamp)
  searcher.close()
  assert played.success
  assert played.said[:2] == ("go to desk 1", "take alarmclock 2 from desk 1")
  assert play(env, lamp).said[0] == "go to sidetable 1"


def test_a_receptacle_is_searched_once_its_contents_are_shown(env, lamp):
  env.reset(lamp, 0)
  searched = env._game.searched
  assert not searched
  assert "is closed" in env.step("go to drawer 1").text and not searched
  env.step("open drawer 1")
  assert [x.partition("_")[0] for x in searched] == ["drawer"]
  env.reset(lamp, 0)
  assert not env._game.searched


def room(place, action="gotolocation"):
  """A mug in a place is to be put on a shelf, in a room whose bed cannot hold one."""
  places = {x: x.strip("12") for x in ("bed", "desk", "drawer", "shelf1", "shelf2")}
  facts = {("receptacletype", *x) for x in places.items()}
  facts |= {("cancontain", x, "mug") for x in ("desk", "drawer", "shelf")}
  facts |= {("openable", "drawer"), ("objecttype", "mug1", "mug")}
  facts.add(("inreceptacle", "mug1", place))
  named = collections.namedtuple("Named", "name")
  moves = {
    x: types.SimpleNamespace(name=action, mapping={named("r"): named(x)})
    for x in places
  }
  return Goal("inreceptacle", "mug", "shelf"), facts, moves


@pytest.mark.parametrize("action", ["gotolocation", "openobject", "examinereceptacle"])
@pytest.mark.parametrize("place", ["desk", "shelf2", "drawer", "bed"])
def test_the_order_of_the_search_does_not_depend_on_where_the_object_is(place, action):
  order = ["desk", "shelf1", "shelf2", "drawer", "bed"]
  for done in range(order.index(place) + 1):
    assert next_command(*room(place, action), set(order[:done])) == order[done]
  assert next_command(*room(place)) == place


def test_other_text_changes_nothing(env, lamp):
  env.reset(lamp, 0)
  before = env.legal()
  for action in ["", "win", "{o}#task#", "go to moon 1", "x" * 10**6]:
    step = env.step(action)
    assert (step.reward, step.terminated, step.info["valid"]) == (0, False, False)
  assert env.legal() == before


def test_loads_leave_nothing_behind(env, tmp_path, monkeypatch):
  (task,) = env.load(write_game(tmp_path / "game"), {})
  monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

  def traces():
    maps = pathlib.Path("/proc/self/maps").read_text().count("libdownward")
    return maps, len(os.listdir("/proc/self/fd")), os.listdir(tmp_path), list(sys.argv)

  env.reset(task, 0)
  before = traces()
  for _ in range(5):
    env.reset(task, 0)
  assert traces() == before


def test_folders_give_the_split_and_unsolvable_games_are_left_out(env, tmp_path):
  write_game(tmp_path / "train/a")
  write_game(tmp_path / "train/b", solvable=False)
  unseen = write_game(tmp_path / "valid_unseen/a")
  assert [env.held_out(x) for x in env.load(str(tmp_path), {})] == [False, True]
  assert [env.held_out(x) for x in env.load(unseen, {})] == [None]


def test_bad_input(env, tmp_path):
  with pytest.raises(UsageError, match="pick_and_place_simple"):
    AlfWorld(task_types=["pick_and_place"])
  (task,) = env.load(write_game(tmp_path), {})
  with pytest.raises(UsageError, match="no solvable game"):
    AlfWorld(task_types=["look_at_obj_in_light"]).load(str(tmp_path), {})
  (tmp_path / "games.tar.xz").touch()
  with pytest.raises(UsageError, match="tar -xf"):
    env.load(str(tmp_path / "games.tar.xz"), {})
  (tmp_path / "game.tw-pddl").write_text("{}")
  with pytest.raises(UsageError, match=r"game\.tw-pddl is not.*pddl_problem"):
    env.load(str(tmp_path), {})
  (tmp_path / "game.tw-pddl").write_text(" " * (2**24 + 1))
  with pytest.raises(UsageError, match="over 16,777,216 bytes"):
    env.load(str(tmp_path), {})
  (tmp_path / "game.tw-pddl").unlink()
  with pytest.raises(InfrastructureError):
    env.reset(task, 0)


@pytest.mark.slow
@pytest.mark.parametrize("searches", [False, True])
def test_gold_and_wrong_plays_of_24_games(searches, tmp_path, request):
  env = AlfWorld(expert_searches=searches)
  request.addfinalizer(env.close)
  tasks = env.load(extract(tmp_path, 4, list(TYPES.values())), {})
  assert len(tasks) == 24
  rng, wins = random.Random(0), collections.Counter()
  for task in tasks:
    assert f"/{task['type']}-" in task["path"]
    gold = play(env, task)
    wins["gold"] += gold.reward
    wins["cut short"] += play(env, task, gold.said[:-1]).reward
    wins["no taking"] += play(
      env, task, [x for x in gold.said if "take" not in x]
    ).reward
    detour = iter(range(10))
    wins["after a detour"] += play(
      env,
      task,
      lambda _, d=detour: (
        env.expert() if next(d, None) is None else rng.choice(env.legal())
      ),
    ).reward
  assert wins == {"gold": 24, "cut short": 0, "no taking": 0, "after a detour": 24}


@pytest.mark.slow
def test_it_says_what_textworld_and_alfworld_say(env, lamp):
  upstream = pytest.importorskip("alfworld.agents.environment.alfred_tw_env")
  from textworld.envs.pddl import PddlEnv

  theirs, rng = upstream.AlfredDemangler(PddlEnv()), random.Random(0)
  theirs.load(lamp["path"])
  state = theirs.reset()
  assert env.reset(lamp, 0).split("\n")[1:] == state.feedback.split("\n\n")[1:]
  for _ in range(40):
    assert env.legal() == state.admissible_commands
    command = rng.choice(env.legal())
    state, step = theirs.step(command)[0], env.step(command)
    assert (step.text, step.terminated) == (state.feedback, state.won)
