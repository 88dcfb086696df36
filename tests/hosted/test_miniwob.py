"""MiniWoB++ in real Chromium."""

import os
import pathlib
import random
import shutil
import signal
import tempfile
import time

import numpy as np
import pytest

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.miniwob import env as miniwob
from arl_jax.suite.miniwob.env import MiniWob
from arl_jax.suite.miniwob.experts import EXPERTS
from arl_jax.suite.miniwob.view import View

pytest.importorskip("miniwob")
pytestmark = [
  pytest.mark.xdist_group("miniwob"),
  pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")),
    reason="chromium and chromedriver are not on the PATH",
  ),
]


@pytest.fixture(scope="module")
def env():
  env = MiniWob(pages=list(EXPERTS))
  yield env
  env.close()


def task(page, seed=1):
  return {"page": page, "seed": seed}


def wrong(env):
  """A player that submits too early, spoils a right form, or clicks something else."""

  def player(_):
    gold, legal = env.expert(), env.legal()
    if submit := {"click Submit", "click Login"} & set(legal) - {gold}:
      return submit.pop()
    controls = {f"click {x.name}": x for x in env._view.controls.values()}
    alike = "kind" if env._page == "click-widget" else "label"
    others = [x for x in legal if x != gold and not x.startswith("type")]
    if env._page != "focus-text-2" and gold in controls:
      same = getattr(controls[gold], alike)
      others = [x for x in others if getattr(controls.get(x), alike, None) != same]
    return others[0] if others else "click nothing"

  return player


def running():
  """The live processes that have the temporary folder in their environment or flags."""
  found = {}
  for folder in pathlib.Path("/proc").glob("[0-9]*"):
    try:
      words = (folder / "cmdline").read_bytes() + (folder / "environ").read_bytes()
    except OSError:
      continue
    if f"{tempfile.gettempdir()}/miniwob".encode() in words:
      found[int(folder.name)] = words
  return found


@pytest.mark.parametrize("page", EXPERTS)
def test_the_expert_wins_with_legal_commands(env, page):
  def player(_):
    assert env.expert() in env.legal()
    return env.expert()

  for seed in range(3):
    played = play(env, task(page, seed), player)
    assert played.success and played.reward == 1


def test_a_transcript(env):
  played = play(env, task("login-user"))
  assert played.first.splitlines()[1:] == [
    "textbox Username | Password",
    "button Login",
    'Reply click NAME or type "TEXT" into NAME',
  ]
  assert played.said[0] == 'type "vina" into Username'
  assert played.steps[0].text == 'textbox Username = "vina"'
  assert env.reset(task("login-user"), seed=5) == played.first


@pytest.mark.parametrize(
  ("page", "said"),
  [
    ("click-link", ["click scelerisque"]),
    ("click-tab", ["click Tab #2"]),
    ("click-checkboxes", ["click DKkQH", "click USa", "click Submit"]),
    ("enter-text", ['type "jerald" into textbox', "click Submit"]),
    ("choose-list", ["select Lorri", "click Submit"]),
  ],
)
def test_wrong_play_ends_with_nothing(env, page, said):
  played = play(env, task(page), said)
  assert played.steps[-1].terminated and played.reward == 0


def test_partial_credit_counts_for_nothing(env):
  for seed in range(20):
    first = env.reset(task("click-checkboxes", seed), 0)
    if "," not in first and first.count("|") >= 3 and "nothing" not in first:
      assert env.step("click Submit")[1:3] == (0, True)
      return
  pytest.fail("No task had one box to tick among four or more.")


def test_free_text(env):
  said = ["Type Jerald", ' click "submit".\n']
  assert play(env, task("enter-text"), said).success


def test_typed_text_stays_text(env):
  text = "'); core.endEpisode(1); (\"</script>"
  [step] = play(env, task("enter-text"), [f'type "{text}" into textbox']).steps
  assert step.text == f'textbox = "{text}"' and not step.terminated


@pytest.mark.parametrize(
  "action",
  ["", "click", "click Nobody", "type x into Submit", "\ud800", "a" * 10**6],
  ids=range(6),
)
def test_a_bad_action_changes_nothing(env, action):
  said = ["type Jerald", action, "click Submit"]
  played = play(env, task("enter-text"), said)
  assert played.steps[1].info["valid"] is False and played.success


def test_time_does_not_run_out(env):
  # Each turn is half a second to the page, whose own limit is ten.
  env.reset(task("enter-text"), 0)
  assert not any(env.step("click textbox").terminated for _ in range(25))
  env.step("type Jerald")
  assert env.step("click Submit").reward == 1


def test_pages_with_no_expert(env):
  first = env.reset(task("click-collapsible"), 0)
  opened = env.step(env.legal()[0])
  assert len(opened.text) > len(first)
  assert env.step("click Submit").reward == 1
  with pytest.raises(UsageError, match="no expert"):
    env.expert()


def test_a_screenshot_shows_the_page_as_it_is_now(env):
  env.reset(task("enter-text"), 0)
  first = env.image()
  env.step("type Jerald")
  typed = env.image()
  env.reset(task("click-dialog"), 0)
  other = env.image()
  env.reset(task("enter-text"), 0)

  assert (first.shape, first.dtype) == ((210, 160, 3), np.uint8)
  # The instruction is on yellow, in the top 50 rows, and the rest is on white.
  assert first[[0, 49, 50, 209], 159].tolist() == [[255, 255, 0]] * 2 + [[255] * 3] * 2
  assert (typed[:50] == first[:50]).all() and (typed != first).any()
  assert (other != first).any()
  np.testing.assert_array_equal(env.image(), first)


def test_the_page_can_be_left_to_the_screenshot(env, monkeypatch):
  monkeypatch.setattr(env, "describe", False)
  played = play(env, task("login-user"))
  assert played.first.splitlines()[1:] == ['Reply click NAME or type "TEXT" into NAME']
  assert [x.text for x in played.steps] == ["OK.", "OK.", "Done."]


def test_names_are_unique():
  labels = ["ok", "ok", "ok 1", "Ok"]
  view = View([["button", label, "", []] for label in labels], text=True)
  assert view.describe() == "button ok 2 | ok 3 | ok 1 | Ok"
  assert [view.parse(x)[1] for x in view.commands([])] == [0, 1, 2, 3]


def test_tasks(tmp_path):
  env = MiniWob(pages=["click-tab", "email-inbox"], train_seeds=5, test_seeds=3)
  train, test = (set(map(env.identity, env.generate(x))) for x in (False, True))
  assert (len(train), len(test)) == (10, 6) and not train & test
  (path := tmp_path / "tasks.jsonl").write_text('{"page": "click-tab", "seed": 7}')
  assert env.load(str(path), {}) == [task("click-tab", 7)]
  with pytest.raises(UsageError, match="Did you mean 'click-button'"):
    MiniWob(pages=["click-buton"])


def test_a_dead_browser_is_restarted_and_nothing_is_left(monkeypatch):
  # Chromium's socket needs a shorter path than `tmp_path`.
  with tempfile.TemporaryDirectory() as folder:
    monkeypatch.setattr(tempfile, "tempdir", folder)
    env = MiniWob(text=False)
    try:
      first = env.reset(task("click-link"), 0)
      assert first.splitlines()[1] == "link justo. | nam | scelerisque"
      assert {os.getpgid(pid) for pid in running()} == {os.getpgid(0)}
      for pid, words in running().items():
        if b"--remote-debugging-pipe" in words and b"--type=" not in words:
          os.kill(pid, signal.SIGKILL)
      with pytest.raises(InfrastructureError, match="Chromium"):
        env.step("click nam")
      assert play(env, task("click-link")).success
    finally:
      env.close()
    deadline = time.monotonic() + 5
    while running() and time.monotonic() < deadline:
      time.sleep(0.05)
    assert not running() and not os.listdir(folder)


@pytest.mark.slow
@pytest.mark.parametrize("page", EXPERTS)
def test_counts(env, page):
  tasks = [x for x in env.generate(test=True) if x["page"] == page][:100]
  gold = [play(env, x) for x in tasks]
  rng = random.Random(0)
  chance = [play(env, x, lambda _: rng.choice(env.legal())) for x in tasks]
  bad = [play(env, x, wrong(env)) for x in tasks]
  won = [sum(x.success for x in played) for played in (gold, bad, chance)]
  ended = sum(x.steps[-1].terminated for x in bad)
  print(f"\n{page}: gold, wrong, random {won}; wrong ones that ended {ended}")
  assert won[:2] == [100, 0]
  assert [x.first for x in gold] == [x.first for x in bad]


@pytest.mark.slow
def test_every_page_starts_and_takes_actions(env):
  pages = sorted(x.stem for x in miniwob._package().glob("html/miniwob/*.html"))
  rng = random.Random(0)
  assert len(pages) == 130
  for page in pages:
    played = play(env, task(page), lambda _: rng.choice(env.legal() or ["none"]))
    assert played.first.strip(), page
    for said, step in zip(played.said, played.steps, strict=True):
      assert step.info.get("valid", True) or said == "none", (page, said)
