"""Runs that are killed, stopped or moved end like one left alone (pitfalls G)."""

import itertools
import json
import shutil
import signal

import commands
import jax
import numpy as np
import pytest

import arl_jax
from arl_jax.run import build
from arl_jax.run.storage.checkpoints import Checkpoints
from arl_jax.run.storage.folder import RunFolder

STEPS = 40
RUN = [
  *commands.SMALL_RUN,
  "--algo.kl_target=0.001",
  "--algo.cost=turns",
  "--algo.cost_budget=2",
  "--algo.replay_groups=4",
  f"--train.steps={STEPS}",
  "--train.checkpoint_every=5",
  "--train.keep_checkpoints=1",
  "--train.episodes_every=4",
]
pytestmark = pytest.mark.xdist_group("resume")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
  workdir = tmp_path_factory.mktemp("alone")
  log = "import jax; jax.config.update('jax_log_compiles', True)"
  output = commands.finish(
    commands.start("train", *RUN, "--workdir", workdir, before=log)
  )
  return workdir, output


def assert_same_run(workdir, want):
  assert commands.metrics(workdir) == commands.metrics(want)
  np.testing.assert_equal(
    commands.checkpoint(workdir, STEPS), commands.checkpoint(want, STEPS)
  )
  episodes = [
    {path.name: path.read_text() for path in (folder / "episodes").glob("*.jsonl")}
    for folder in (workdir, want)
  ]
  assert episodes[0] == episodes[1]


@pytest.mark.slow
def test_the_step_compiles_once(alone):
  assert alone[1].count("Compiling jit(train_step)") == 1


@pytest.mark.slow(first=True)
def test_g1_to_g4_kills_and_signals_change_nothing(alone, tmp_path):
  def train(*more):
    return commands.start("train", *RUN, "--workdir", tmp_path, *more)

  saves = tmp_path / "checkpoints"

  process = train()  # Killed inside a save, with one checkpoint behind it.
  commands.wait_until(process, lambda: any(saves.glob("10.*tmp*/weights*")))
  process.kill()
  commands.finish(process, -signal.SIGKILL)
  assert not (saves / "10").exists()
  with (tmp_path / "metrics.jsonl").open("a") as log:
    log.write('{"step": 11, "succ')

  process = train()  # Asked to stop.
  commands.wait_until(process, lambda: commands.steps_logged(tmp_path) > 12)
  process.terminate()
  output = commands.finish(process, 128 + signal.SIGTERM)
  stopped = commands.steps_logged(tmp_path)
  assert "Resuming from step 5." in output
  assert f"Stopped and saved at step {stopped}." in output
  assert stopped < STEPS

  # Ended early, and extended by a command that names only the folder.
  output = commands.finish(train("--train.steps=33"))
  assert f"Resuming from step {stopped}." in output
  commands.finish(
    commands.start("train", "--workdir", tmp_path, "--train.steps", STEPS)
  )

  assert_same_run(tmp_path, alone[0])
  lines = commands.metrics(tmp_path)
  assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
  assert lines[5]["learning_rate"] == pytest.approx(5e-4)
  assert lines[0]["kl"] < 1e-9 < lines[-1]["kl"]
  assert not any(saves.glob("*tmp*"))


@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(alone, tmp_path):
  rng = np.random.default_rng(0)
  for after in (0, 3, 9, 15, 20, 25, 30, 35):
    process = commands.start("train", *RUN, "--workdir", tmp_path)
    commands.wait_until(
      process,
      lambda n=after: (
        (tmp_path / "model").exists() and commands.steps_logged(tmp_path) >= n
      ),
    )
    with pytest.raises(commands.subprocess.TimeoutExpired):
      process.wait(rng.uniform(0, 0.5))
    process.kill()
    commands.finish(process, -signal.SIGKILL)
  commands.finish(commands.start("train", *RUN, "--workdir", tmp_path))
  assert_same_run(tmp_path, alone[0])


@pytest.mark.slow
def test_the_kl_weight_and_the_multiplier_follow_what_was_measured(alone):
  lines = commands.metrics(alone[0])
  assert (lines[0]["kl_coef"], lines[0]["multiplier"]) == (pytest.approx(0.1), 0)
  for line, after in itertools.pairwise(lines):
    error = np.clip(line["kl"] / 0.001 - 1, -0.2, 0.2)
    assert after["kl_coef"] == pytest.approx(line["kl_coef"] * (1 + 0.1 * error), 1e-5)
    assert line["cost"] == line["turns"]
    price = line["multiplier"] + 0.02 * (line["turns"] - 2)
    assert after["multiplier"] == pytest.approx(price, 1e-5)


@pytest.mark.slow
def test_replay_holds_only_the_last_steps_and_is_corrected(alone):
  saved = commands.checkpoint(alone[0], STEPS)
  source, version = (
    saved[f"carried.replay.1.tokens.{x}"] for x in ("source", "version")
  )
  assert set(version[source == 2]) == set(range(STEPS - 4, STEPS))
  weights = [line["importance_weight"] for line in commands.metrics(alone[0])]
  assert weights[0] == pytest.approx(1, abs=1e-5)  # Nothing is stale yet.
  assert 1e-4 < np.abs(np.array(weights) - 1).max() < 0.2


@pytest.mark.slow(first=True)
def test_g3_after_a_resume_the_reference_is_still_the_starting_weights(alone, tmp_path):
  workdir = shutil.copytree(alone[0], tmp_path / "run")
  commands.finish(
    commands.start("train", "--workdir", workdir, "--train.steps", STEPS + 1)
  )
  before, after = commands.metrics(workdir)[-2:]
  assert after["kl"] > before["kl"] / 2 > 0
  saved = commands.checkpoint(workdir, STEPS + 1)
  config = RunFolder(alone[0]).config({})
  first = (
    arl_jax.build(config).init(jax.random.key(config.seed)).params["model"]["head"]
  )
  np.testing.assert_array_equal(saved["reference.model.head"], first)
  assert (saved["params.model.head"] != first).any()
  assert saved["opt_state.moments.count"] == 2 * (STEPS + 1)


@pytest.mark.slow(first=True)
def test_g5_a_checkpoint_moves_between_meshes(alone, tmp_path):
  workdir = shutil.copytree(alone[0], tmp_path / "run")
  folder = RunFolder(workdir)
  wide = {"mesh.fsdp": 2, "mesh.tensor": 2, "train.steps": STEPS + 1}
  saved = jax.device_get(arl_jax.train(folder.config(wide)))
  assert saved.step == STEPS + 1
  for fsdp in (1, 2):
    config = folder.config({"mesh.fsdp": fsdp, "mesh.tensor": 1})
    abstract = build.assemble(config, workdir / "model")[0].layout.abstract
    with Checkpoints(folder.path / "checkpoints") as checkpoints:
      state = checkpoints.restore(STEPS + 1, abstract)
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(state), saved)
    assert (
      state.params["model"]["head"].addressable_shards[0].data.shape[1] == 16 // fsdp
    )


@pytest.mark.slow
def test_the_run_folder_has_what_is_promised(alone):
  workdir, output = alone
  assert "one episode" in output
  assert (workdir / "curve.png").read_bytes().startswith(b"\x89PNG")
  (events,) = workdir.glob("events.out.tfevents.*")
  assert events.read_bytes().count(b"logprob_gap") == STEPS
  lines = [json.loads(x) for x in (workdir / "metrics.jsonl").read_text().splitlines()]
  promised = "step success return loss entropy logprob_gap step_seconds episodes"
  assert {*promised.split(), "sampled_tokens", "context_tokens"} <= set(lines[0])
  assert max(line["logprob_gap"] for line in lines) < 1e-5

  def rank(step):
    return np.mean([line["success"] for line in lines[max(0, step - 10) : step]]), step

  best = max(range(5, STEPS + 1, 5), key=rank)
  assert {int(path.name) for path in (workdir / "checkpoints").iterdir()} == {
    best,
    STEPS,
  }

  stored = (workdir / "episodes" / "000004.jsonl").read_text().splitlines()
  episode = json.loads(stored[0])
  (context,) = episode["contexts"]
  assert (len(stored), episode["format_version"], episode["step"]) == (2, 1, 4)
  assert context["source"].count(2) == len(episode["turns"])
  assert {
    v for v, s in zip(context["version"], context["source"], strict=True) if s == 2
  } == {3}


@pytest.mark.slow
def test_a_conflicting_config_is_refused_and_nothing_is_touched(alone):
  workdir, _ = alone
  before = {path: path.read_bytes() for path in workdir.glob("*.*")}
  with pytest.raises(arl_jax.UsageError, match="seed is 0 there, not 1"):
    arl_jax.train(RunFolder(workdir).config({"seed": 1}))
  assert arl_jax.train(RunFolder(workdir).config({"train.steps": 3})).step == STEPS
  assert {path: path.read_bytes() for path in workdir.glob("*.*")} == before
