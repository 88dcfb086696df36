"""Each monitor goes off on its own trouble, and on nothing that is healthy."""

import dataclasses

import agents
import jax
import numpy as np
import pytest

import arl_jax
from arl_jax.learn import summary
from arl_jax.run.storage.folder import RunFolder
from arl_jax.run.training import monitors, reporter
from arl_jax.trajectory import Ending, Source, Support

STEADY = {
  "success": 0.4,
  "return": 0.4,
  "reward/success": 0.4,
  "reward/invalid": 0.0,
  "entropy": 2.0,
  "return_spread": 0.4,
  "repeated": 0.1,
  "invalid": 0.05,
  "exhausted": 0.0,
  "ending/token_limit": 0.0,
  "sampled_tokens": 400,
  "difficulty": 1.0,
  "logprob_gap": 1e-7,
}
HACKED = {"return": 2.0, "reward/bonus": (0, 1.6)}


def run(changes, steps=100, seed=0):
  """Noisy lines. A metric moves to its new value, or between two, in steps 20 to 40."""
  rng, lines = np.random.default_rng(seed), []
  for step in range(1, steps + 1):
    line = {"step": step, "episodes": 128}
    for name, end in (STEADY | changes).items():
      ends = end if isinstance(end, tuple) else (STEADY.get(name), end)
      line[name] = float(np.interp(step, (20, 40), ends) * rng.normal(1, 0.1))
    lines.append(line | {"difficulty": round(line["difficulty"])})
  return lines


def scan(lines, **flags):
  flags = {name.replace("__", "."): value for name, value in flags.items()}
  return monitors.scan(lines, arl_jax.load_config("quickstart", flags))


@pytest.mark.parametrize(
  ("changes", "name", "advice"),
  [
    (HACKED, "reward_hacking", "largest gain is in reward/bonus"),
    (HACKED | {"success": 0.1}, "reward_hacking", "lower that reward"),
    ({"entropy": 0.05}, "entropy_collapse", "--algo.entropy_coef"),
    ({"return_spread": 0.01}, "reward_collapse", "--rollout.group_size"),
    ({"return_spread": (0, 0)}, "reward_collapse", "easier tasks"),
    ({"repeated": 0.7}, "repeated_actions", "--reward.step_cost"),
    ({"sampled_tokens": 1000}, "growing_length", "--reward.token_cost"),
    ({"ending/token_limit": 0.5}, "truncations", "--rollout.context"),
    ({"exhausted": 0.5}, "truncations", "--agent.command_tokens"),
    ({"invalid": 0.6}, "invalid_actions", "--demos.steps"),
    ({"invalid": (0.9, 0.9)}, "invalid_actions", "--demos.steps"),
    ({"logprob_gap": 3e-4}, "logprob_gap", "went from"),
    ({"logprob_gap": (0.01, 0.01)}, "logprob_gap", "cache"),
  ],
)
def test_a_monitor_goes_off_once_and_alone(changes, name, advice):
  (alarm,) = scan(run(changes))
  assert alarm.name == name
  assert advice in alarm.message
  assert alarm.step <= 70


SOLVED = {"success": 0.95, "return": 0.95, "entropy": 0.01, "return_spread": 0.0}


@pytest.mark.parametrize(
  "changes",
  [
    SOLVED,
    {"success": 0.7, "return": 2.0, "sampled_tokens": 2000},  # Both pay off.
    {"return": 0.48, "reward/bonus": (0, 0.08)},  # Too little to steer by.
    {"return": (-1.0, 0.4), "reward/invalid": (-1.4, 0), "invalid": (0.9, 0.1)},
    HACKED | {"difficulty": 3, "sampled_tokens": 2000},  # A curriculum holds success.
    HACKED | {"solver/success": (0.4, 0.4), "solver/return": (0.4, 0.4)},
  ],
)
def test_progress_is_no_trouble(changes):
  assert scan(run(changes)) == []


def test_noise_is_no_trouble():
  assert not any(scan(run({}, 500, seed)) for seed in range(4))


def test_a_reward_model_is_caught_after_it_has_helped():
  lines = run({"success": 0.7, "return": 2.0, "reward/reward_model": (0, 1.3)}, 150)
  for line in lines[80:]:
    line |= {"success": 0.5, "return": 3.0, "reward/reward_model": 2.5}
  (alarm,) = scan(lines)
  assert (alarm.step, alarm.name) == (110, "reward_hacking")
  assert "gain is in reward/reward_model" in alarm.message


def test_where_nothing_judges_success_a_rising_return_is_no_exploit():
  lines = run({"success": (0, 0), "return": 2.0, "reward/reward_model": (0.4, 2)})
  assert [x.name for x in scan(lines)] == ["reward_hacking"]
  assert not scan([{k: x[k] for k in x if k != "reward/success"} for x in lines])


def test_bfloat16_may_round_more():
  assert not scan(run({"logprob_gap": (0.002, 0.02)}), model__dtype="bfloat16")
  (alarm,) = scan(run({"logprob_gap": (0.002, 0.1)}), model__dtype="bfloat16")
  assert "--model.dtype=float32" in alarm.message


def test_absent_and_null_values_set_off_nothing():
  assert not scan([{"step": i} for i in range(1, 51)])
  assert not scan([dict.fromkeys(x) | {"step": x["step"]} for x in run({})])
  holed = [
    x | {"entropy": None} if x["step"] % 2 else x for x in run({"entropy": 0.05})
  ]
  assert [x.name for x in scan(holed)] == ["entropy_collapse"]


def test_an_offline_stage_has_no_monitors():
  assert not scan(run({"entropy": 0.05}), algo__name="sft", data__path="x.jsonl")


def test_one_bad_seed_among_good_ones_is_named():
  lines = [
    good | {"by_seed": {name: [good[name], bad[name], good[name]] for name in STEADY}}
    for good, bad in zip(run(SOLVED), run({"entropy": 0.05}), strict=True)
  ]
  (alarm,) = scan(lines, seed=5, seeds=3)
  assert alarm.message.startswith("Seed 6: Entropy fell")


def test_the_log_prints_what_scan_finds_also_across_a_resume(tmp_path, capsys):
  lines = [x | {"grad_norm": 1} for x in run({"exhausted": 0.9, "entropy": 0.05})]
  config = arl_jax.load_config("quickstart")
  for start, end in ((0, 45), (45, 100)):
    report = reporter.Reporter(RunFolder(tmp_path), config, None, start)
    for line in lines[start:end]:
      report.step(line, None)
    report.close()
  early, late = alarms = monitors.scan(lines, config)
  assert early.step < 45 < late.step
  assert capsys.readouterr().out.splitlines() == [
    f"Warning at step {x.step}, {x.name}: {x.message}" for x in alarms
  ]


def test_repeats_and_spread_of_a_batch_worked_by_hand():
  play = agents.learner(rollout__groups=2, rollout__group_size=3).play
  t = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(play.blank))
  tokens = t.rows.tokens
  # By turn: the state, the thought, and the command.
  episodes = [
    [(1, [], [5]), (1, [], [6]), (1, [], [5]), (1, [], [5])],  # Two repeats.
    [(1, [], [5]), (2, [], [5])],  # Another state.
    [(1, [], [5, 6]), (1, [], [6, 5])],  # Another order.
    [(1, [7], [5]), (1, [8, 9], [5])],  # One, whatever it thought.
    [(1, [], []), (1, [], [])],  # It had no choice.
    [(1, [], [5])],
  ]
  for i, turns in enumerate(episodes):
    t.episodes.turns[i], t.rows.episode[i], at = len(turns), i, 0
    for turn, (state, thought, command) in enumerate(turns):
      t.turns.state[i, turn] = state
      for ids, source, support in (
        (thought, Source.SAMPLED, Support.ANY_BUT_STOP),
        ([3], Source.FORCED, Support.LISTED),
        (command, Source.SAMPLED, Support.LISTED),
      ):
        here, at = (i, slice(at, at + len(ids))), at + len(ids)
        tokens.ids[here], tokens.source[here] = ids, source
        tokens.turn[here], tokens.allowed.support[here] = turn, support
  t.episodes.ending[2] = Ending.ENVIRONMENT_ERROR
  rewards = np.zeros(t.turns.valid.shape, np.float32)
  rewards[:, 0] = [0, 1, 99, 2, 2, 2]
  t = dataclasses.replace(t, turns=dataclasses.replace(t.turns, rewards={"r": rewards}))
  got = jax.jit(lambda t: summary.means(summary.sums(t, ())))(t)
  assert got["repeated"] == pytest.approx(3 / 13)
  assert got["return_spread"] == pytest.approx((0.5 + 0) / 2)


@pytest.mark.parametrize(
  ("flags", "idle", "fix"),
  [
    ({}, 1.2, None),
    ({}, 1.4, "35% of the time is spent waiting for environments. With --rollout.sch"),
    ({"rollout__schedule": "eager"}, 2, "--rollout.ahead=2"),
    (
      {"rollout__schedule": "eager", "rollout__workers": 8},
      2,
      "Raise --rollout.workers",
    ),
  ],
)
def test_waiting_for_a_third_of_the_time_names_the_flag_that_helps(flags, idle, fix):
  lines = [x | {"step_seconds": 4.0, "idle_seconds": idle} for x in run({}, 20)]
  assert [fix in x.message for x in scan(lines, **flags)] == [True] * bool(fix)
