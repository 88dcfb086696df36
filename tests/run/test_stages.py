"""One stage after another, each from the run before it."""

import json
import shutil

import agents
import commands
import jax
import numpy as np
import pytest

import arl_jax
from arl_jax import envs, models, testing
from arl_jax.models import adoption, attention
from arl_jax.run import build
from arl_jax.run.setup import resolving
from arl_jax.run.storage import trained

pytestmark = pytest.mark.xdist_group("stages")

PROMPTS = [f"Say {i}." for i in range(40)]
TINY = {"model.width": 16, "model.layers": 1, "model.heads": 2, "model.kv_heads": 1}
FAST = {"optim.learning_rate": 0.02, "model.dtype": "float32"}


def write(path, records):
  path.write_text("".join(json.dumps(record) + "\n" for record in records))
  return path


def train(workdir, overrides):
  config = arl_jax.load_config(None, FAST | {"workdir": workdir} | overrides)
  return arl_jax.train(config), commands.metrics(workdir)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  """`sft` says yes and no equally often, and `reward` prefers yes."""
  path = tmp_path_factory.mktemp("stages")
  chats = [{"prompt": x, "completion": y} for x in PROMPTS for y in ("yes", "no")]
  pairs = [{"prompt": x, "chosen": "yes", "rejected": "no"} for x in PROMPTS]
  for name, records, settings in [
    ("sft", chats, TINY | {"algo.name": "sft", "train.steps": 60}),
    ("reward", pairs, {"algo.name": "reward_model", "model.name": path / "sft"}),
  ]:
    data = {"data.path": write(path / f"{name}.jsonl", records), "train.steps": 10}
    train(path / name, data | {"data.test_share": 0.2} | settings)
  return path


@pytest.mark.slow
def test_an_offline_run_is_scored_on_its_held_out_examples(folder):
  result = arl_jax.evaluate(folder / "reward")
  assert (result["accuracy"], result["step"]) == (1, 10)
  assert result["examples"] == len(
    arl_jax.build(trained.find(folder / "reward").config).dataset.test
  )
  assert result["loss"] < 0.1
  first = commands.metrics(folder / "reward")[0]
  assert (first["loss"], first["accuracy"]) == (pytest.approx(np.log(2)), 0.5)
  assert (folder / "reward" / "curve.png").exists()


@pytest.mark.slow
def test_an_offline_run_resumes_exactly_but_not_with_other_examples(folder, tmp_path):
  file = shutil.copy(folder / "sft.jsonl", tmp_path)
  settings = TINY | {"algo.name": "sft", "data.path": file, "data.test_share": 0.2}
  train(tmp_path / "run", settings | {"train.steps": 7})
  _, lines = train(tmp_path / "run", settings | {"train.steps": 60})
  assert lines == commands.metrics(folder / "sft")
  # Two equally likely first tokens, and then a certain end.
  assert lines[-1]["loss"] == pytest.approx(np.log(2) / 2, abs=0.06)
  write(tmp_path / "sft.jsonl", [{"prompt": x, "completion": "no"} for x in PROMPTS])
  with pytest.raises(arl_jax.UsageError, match="not those that this run began with"):
    train(tmp_path / "run", settings | {"train.steps": 61})


def on_prompts(folder):
  return {
    "model.name": folder / "sft",
    "env.name": "arl_jax.envs.prompts:Prompts",
    "env.options": {"path": str(folder / "reward.jsonl")},
    "agent.commands": "free",
    "agent.command_tokens": 2,
  }


@pytest.mark.slow
def test_rlhf_learns_what_the_reward_model_prefers_and_outlives_it(folder, tmp_path):
  judge = shutil.copytree(folder / "reward", tmp_path / "reward")
  settings = on_prompts(folder) | {"algo.reward_model": judge, "train.steps": 12}
  settings |= {"train.episodes_every": 12, "optim.learning_rate": 0.005}
  _, lines = train(tmp_path / "run", settings)
  shutil.rmtree(judge)

  def replies(step):
    stored = (tmp_path / "run" / "episodes" / f"{step:06}.jsonl").read_text()
    episodes = list(map(json.loads, stored.splitlines()))
    return [x["contexts"][0]["text"].split("<|assistant|>")[1] for x in episodes], [
      x["return"] for x in episodes
    ]

  said, rewards = replies(1)
  reward_of = dict(zip(said, rewards, strict=True))
  # The margin that the reward model was trained to, so it is read as it was trained.
  margin = commands.metrics(folder / "reward")[-1]["margin"]
  assert reward_of["yes<|end|>"] - reward_of["no<|end|>"] > 0.8 * margin
  assert replies(12)[0].count("yes<|end|>") >= 7
  result = arl_jax.evaluate(tmp_path / "run", {"eval.episodes": 64})
  assert result["tasks"] == "held out"
  assert result["return"] == result["reward/reward_model"]
  assert result["return"] > lines[0]["return"] + 0.3 * margin


@pytest.mark.slow
def test_distillation_brings_a_student_to_its_teacher(folder, tmp_path):
  settings = on_prompts(folder) | TINY | {"algo.name": "distill", "train.steps": 80}
  settings |= {"model.name": "tiny", "algo.teacher": folder / "sft"}
  with pytest.raises(arl_jax.UsageError, match=r"another tokenizer.*model\.tokenizer="):
    train(tmp_path, settings)
  _, lines = train(tmp_path, settings | {"model.tokenizer": folder / "sft"})
  gaps = [line["teacher_kl"] for line in lines]
  assert np.mean(gaps[-10:]) < 0.2 * gaps[0]


@pytest.mark.slow
def test_a_reward_model_keeps_its_head_in_a_new_run_and_has_no_export(folder, tmp_path):
  config = trained.find(folder / "reward").folder.config(
    {"model.name": folder / "reward"}
  )
  head = arl_jax.build(config).init(jax.random.key(0)).params["critic"]["kernel"]
  saved = commands.checkpoint(folder / "reward", 10)
  np.testing.assert_array_equal(head, saved["params.critic.kernel"])
  with pytest.raises(arl_jax.UsageError, match="would lack its score"):
    arl_jax.export(folder / "reward", tmp_path)


@pytest.mark.slow
def test_prompts_keep_the_contract_and_need_a_judge(folder, tmp_path):
  settings = on_prompts(folder)
  testing.check_env(envs.make(settings["env.name"], **settings["env.options"]))
  with pytest.raises(arl_jax.UsageError, match="gives no reward"):
    train(tmp_path, settings)


@pytest.mark.slow
def test_a_reward_model_is_not_taken_for_a_process_one(folder, tmp_path):
  settings = on_prompts(folder) | {"algo.process_reward_model": folder / "reward"}
  with pytest.raises(arl_jax.UsageError, match=r"algo\.name=process_reward_model"):
    train(tmp_path, settings)


def test_an_experts_episodes_are_the_contexts_that_the_agent_will_see():
  settings = {"algo.name": "sft", "data.expert_episodes": 60, "data.batch": 60}
  config = resolving.resolve(arl_jax.load_config(None, settings))
  built, parts = build.assemble(config, None)
  decode = built.policy.actions.chat.vocabulary.decode
  longest = {decode(row.ids) for (row,) in built.dataset.train if len(row.ids) > 55}
  turns = ["5", "Higher.", "7", "Higher.", "8", "Higher.", "9"]
  want = (
    f"<|user|>{parts.setup.env.script.preface()}You have 4 tries.<|end|>"
    + "".join(
      f"<|{'user' if i % 2 else 'assistant'}|>{x}<|end|>" for i, x in enumerate(turns)
    )
  )
  assert want in longest


def test_adopted_weights_compute_the_same_with_other_options():
  sizes = {"width": 8, "layers": 3, "heads": 2, "kv_heads": 1, "max_positions": 9}
  source, target = (
    models.tiny(11, **sizes, options=models.Options(lora_rank=r, frozen_layers=n))
    for r, n in [(2, 2), (3, 1)]
  )
  key, rng = jax.random.key(0), np.random.default_rng(0)
  shapes = jax.eval_shape(source.init, key)
  params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f") / 2, shapes)

  @jax.jit
  def both(params):
    ids, causal = np.arange(5)[None], attention.causal(5)
    adopted = adoption.adopt(source, params, target, key)
    return [
      model.hidden(weights, ids, ids, causal, None)[0]
      for model, weights in [(target, adopted), (source, params)]
    ]

  agents.assert_trees_close(*both(params))
