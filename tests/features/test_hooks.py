"""A user's own feature, through `--train.hooks`."""

import inspect
import re

import agents
import batches
import commands
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import resources

import arl_jax
from arl_jax import StepHook, UsageError
from arl_jax.run import cli
from arl_jax.run.storage import episodes
from arl_jax.run.storage.folder import RunFolder
from experiments import length_bonus

pytestmark = pytest.mark.xdist_group("hooks")

EXAMPLE = "--train.hooks=experiments.length_bonus:LengthBonus"
SMALL = [
  "--config=quickstart",
  "--model.width=8",
  "--model.layers=1",
  "--model.heads=2",
]
SMALL += ["--rollout.groups=2", "--rollout.group_size=2", "--train.episodes_every=1"]


def run(*arguments):
  return cli.run(["arl-jax", *map(str, arguments)])


@pytest.fixture(scope="module", params=["guess", "hosted_guess"])
def resumed(request, tmp_path_factory):
  """Three steps with the example, of which the last is after a resume."""
  workdir = tmp_path_factory.mktemp("hooks") / "run"
  flags = *SMALL, EXAMPLE, f"--env.name={request.param}", f"--workdir={workdir}"
  assert run("train", *flags, "--train.steps=2") == 0
  assert run("train", f"--workdir={workdir}", "--train.steps=3") == 0
  return workdir


@pytest.mark.slow(first=True)
def test_the_examples_weight_follows_the_lengths_across_a_resume(resumed):
  weight = 0
  for line in commands.metrics(resumed):
    length = line["sampled_tokens"] / 4
    assert line["length_weight"] == pytest.approx(weight, abs=1e-7)
    assert line["reward/length"] == pytest.approx(weight * length, abs=1e-6)
    assert line["return"] == pytest.approx(line["success"] + weight * length, abs=1e-6)
    weight += 0.01 * (3 - length)
  assert line["length_weight"] != 0
  stored = commands.checkpoint(resumed, 3)["carried.LengthBonus"]
  assert stored == pytest.approx(weight, abs=1e-7)


@pytest.mark.slow(first=True)
def test_its_reward_is_stored_and_a_replay_says_that_it_is_unchecked(resumed, capsys):
  folder = RunFolder(resumed)
  record = next(episodes.read_file(folder, episodes.files(folder)[-1]))
  weight = commands.metrics(resumed)[-1]["length_weight"]
  assert record["turns"][0]["rewards"]["length"] == pytest.approx(weight)
  assert run("replay", f"--workdir={resumed}") == 0
  assert (
    "Not checked: the reward 'length', as a hook added it." in capsys.readouterr().out
  )


@pytest.mark.slow(first=True)
def test_a_resumed_run_keeps_its_hooks(resumed, capsys):
  assert run("train", f"--workdir={resumed}", "--train.hooks=", "--train.steps=4") == 2
  assert "train.hooks is" in capsys.readouterr().err


def test_the_manual_shows_the_example_which_uses_only_public_names():
  page = (resources.ROOT / "docs/how_to/hooks.md").read_text()
  assert inspect.getsource(length_bonus.LengthBonus) in page
  imported = re.findall(
    r"^(?:from|import) (\S+)", inspect.getsource(length_bonus), re.M
  )
  assert imported == ["arl_jax", "arl_jax.trajectory"]
  assert all(
    f"| `{x}(" in page for x, y in vars(StepHook).items() if callable(y) and x[0] != "_"
  )


class Doubled(StepHook):
  def before_update(self, context, batch):
    return batch._replace(advantages=2 * batch.advantages)


class Bonus(StepHook):
  def loss(self, context, scores, batch):
    return -0.25 * scores.entropy


class SameTask(StepHook):
  def choose_tasks(self, context, tasks):
    return tasks._replace(seed=jnp.broadcast_to(tasks.seed[0], tasks.seed.shape))


@pytest.mark.slow
def test_hooks_choose_tasks_edit_the_batch_and_add_a_loss():
  def trainer(hooks, entropy_coef):
    return agents.learner(
      model__layers=1,
      train__hooks=hooks,
      algo__entropy_coef=entropy_coef,
      optim__name="sgd",
      optim__clip_norm=0,
    )

  hooked, plain = trainer([SameTask, Doubled, Bonus], 0), trainer([], 0.125)
  state = agents.random_state(plain)
  got, _, played = jax.jit(hooked.advance)(state)
  assert len(np.unique(played.episodes.task_seed, axis=0)) == 1
  # Twice the advantages and twice the entropy bonus make twice the step.
  want, _ = jax.jit(plain.update)(state, played)
  steps = (jax.tree.map(np.subtract, x.params, state.params) for x in (got, want))
  agents.assert_trees_close(
    next(steps), jax.tree.map(lambda x: 2 * x, next(steps)), 1e-3
  )


class Forgetful(StepHook):
  def before_advantages(self, context, trajectory):
    trajectory.with_rewards(more=trajectory.turns.reward)


class ByEpisode(StepHook):
  def add_rewards(self, context, trajectory):
    return trajectory.with_rewards(more=trajectory.returns)


class Early(StepHook):
  def add_rewards(self, context, trajectory):
    context.metrics["seen"] = 1.0
    return trajectory


class EarlyState(StepHook):
  def init(self, blank):
    return {"count": 0}

  def choose_tasks(self, context, tasks):
    context.state["count"] += 1
    return tasks


class Growing(StepHook):
  def init(self, blank):
    return 0.0

  def after_rollout(self, context, trajectory):
    context.state = trajectory.returns


class Averaged(StepHook):
  def loss(self, context, scores, batch):
    return scores.entropy.mean()


class ByRow(StepHook):
  def before_update(self, context, batch):
    return batch._replace(advantages=batch.advantages.sum(1))


class Counting(StepHook):
  def init(self, blank):
    return 0

  def after_update(self, context):
    context.state += 0.4


class Returning(StepHook):
  def after_update(self, context):
    return 1.0


class Misspelt(StepHook):
  def add_reward(self, context, trajectory):
    return trajectory


class Scheduling(StepHook):
  def kl_coef(self, context, coef):
    return coef / 2


class Unconfigured(Doubled):
  def __init__(self, rate=0.1):
    self.rate = rate


class OneLevel(StepHook):
  def choose_tasks(self, context, tasks):
    return tasks._replace(difficulty=1)


class Wordy(StepHook):
  def before_advantages(self, context, trajectory):
    context.metrics["returns"] = trajectory.returns
    return trajectory


@pytest.mark.parametrize(
  ("hooks", "message"),
  [
    (Forgetful, "Forgetful.before_advantages must return its input"),
    (ByEpisode, r"'more' the shape \(16,\). Give .* \(16, 4\)"),
    (Early, "Early.add_rewards cannot keep state or log"),
    (EarlyState, "EarlyState.choose_tasks cannot keep state"),
    (Growing, r"state of Growing changed from float\[\] to float\[16\]"),
    (Averaged, r"Averaged.loss gave 'loss' the shape \(\). Give one .* each token"),
    (ByRow, r"ByRow.before_update gave 'advantages' the shape \(16,\)"),
    (Counting, r"state of Counting changed from int\[\] to float\[\]"),
    (Returning, "Assign to context.state"),
    (Misspelt, "Did you mean add_rewards"),
    (StepHook, "must define some of"),
    (Scheduling, "needs a KL term"),
    (Unconfigured, r"made as Unconfigured\(config\)"),
    (OneLevel, "tasks of OneLevel.choose_tasks changed"),
    (Wordy, "'returns', which is no scalar"),
    ([Doubled, Doubled], "same `name`"),
    ("agents:Gpt", "subclass of arl_jax.StepHook"),
    ("nowhere:Hook", "Cannot import 'nowhere'"),
    ("LengthBonus", "not of the form module:Class"),
  ],
)
def test_a_mistake_is_named_before_anything_is_compiled(hooks, message):
  with pytest.raises(UsageError, match=message):
    agents.learner(train__hooks=hooks)


class PerTurn(StepHook):
  """Pays 1 for every turn, and reads that back from the metrics."""

  def init(self, blank):
    return {"model": 0.0}

  def add_rewards(self, context, trajectory):
    return trajectory.with_rewards(bonus=jnp.ones(trajectory.turns.valid.shape))

  def after_update(self, context):
    context.metrics = context.metrics | {"seen": context.metrics["reward/bonus"]}


def test_a_turn_that_was_not_played_earns_nothing():
  built = agents.learner(train__hooks=PerTurn)
  played = batches.batch([[1], [1]], 0, np.zeros((2, 3)), (0, 0), played=[1, 3])
  state = agents.random_state(built)
  rewarded = built.hooks.bind(state, jax.random.key(0)).edit("add_rewards", played)
  assert rewarded.turns.rewards["bonus"].tolist() == [[1, 0, 0], [1, 1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(
  "more",
  [
    {"env__name": "hosted_guess", "algo__env_coef": 0},
    {"memory__slots": 1, "memory__keys": ["a"], "memory__lasting": True},
  ],
  ids=["hosted", "lasting"],
)
def test_a_hook_is_traced_on_the_batch_of_a_real_step(more):
  built = agents.learner(model__layers=1, train__hooks=PerTurn, **more)
  _, metrics, _ = jax.eval_shape(
    built.advance, built.layout.abstract, *built.inputs(0, 0)
  )
  assert metrics["seen"].shape == ()


@pytest.mark.parametrize("given", ["a:B,c:D", "a:B, c:D", "[a:B, c:D]", ["a:B", "c:D"]])
def test_several_hooks_are_given_with_commas_or_as_a_list(given):
  assert arl_jax.load_config(None, {"train.hooks": given}).train.hooks == ("a:B", "c:D")


def test_an_offline_stage_refuses_hooks():
  with pytest.raises(UsageError, match=r"calls no train\.hooks"):
    arl_jax.load_config("smollm2_dpo", {"train.hooks": "a:B"})
