"""The offline stages against the textbook computation, one conversation at a time."""

import json
import random

import agents
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax import UsageError
from arl_jax.config.algorithm import Algorithm
from arl_jax.learn import offline_losses
from arl_jax.learn.forward import Scores
from arl_jax.models import attention

_RNG = random.Random(0)
PAIRS = [
  {
    name: " ".join(_RNG.choices(["red", "blue", "cat"], k=_RNG.randint(1, 7)))
    for name in ("prompt", "chosen", "rejected")
  }
  for _ in range(6)
]


def fitter(tmp_path, name, records, **more):
  (tmp_path / "x.jsonl").write_text("\n".join(map(json.dumps, records)))
  settings = {
    "model__name": "agents:Gpt",
    "algo__name": name,
    "data__path": tmp_path / "x.jsonl",
    "data__test_share": 0,
    "data__batch": len(records),
    "train__microbatch_tokens": 60,
    # With these, the change in the weights is minus the gradient.
    "optim__name": "sgd",
    "optim__learning_rate": 1,
    "optim__clip_norm": 0,
  }
  return agents.learner(**settings | more)


def plain(built, prompts, replies):
  """`weights -> (each reply's log-probability, the value before its last token)`."""
  model, tokenizer = built.policy.model, built.policy.actions.chat.vocabulary.tokenizer
  texts = [f"<|user|>{x}<|end|><|assistant|>" for x in prompts]
  whole = [
    tokenizer.encode(a + b + "<|end|>") for a, b in zip(texts, replies, strict=True)
  ]
  start, end = (
    np.array([len(tokenizer.encode(x)) for x in texts]),
    np.array([*map(len, whole)]),
  )
  ids = np.array([x + [0] * (end.max() - len(x)) for x in whole])
  place = np.indices(ids.shape)[1]
  counts = (place >= start[:, None]) & (place < end[:, None])

  def score(weights):
    causal = attention.causal(ids.shape[1])
    hidden = model.hidden(weights["model"], ids, place, causal, None)[0][:, :-1]
    log_probs = jax.nn.log_softmax(hidden @ weights["model"]["tokens"].T)
    chosen = jnp.take_along_axis(log_probs, ids[:, 1:, None], -1)[..., 0]
    critic = weights.get("critic", {"kernel": np.zeros(32)})
    value = hidden[np.arange(len(ids)), end - 2] @ critic["kernel"]
    return chosen.sum(-1, where=counts[:, 1:]), value

  return score, end - start


def assert_step_follows(built, loss):
  """`loss(weights, reference)` is the textbook's."""
  state = agents.random_state(built)
  if state.reference:
    state = state.replace(reference=agents.random_state(built, seed=1).reference)
  new, metrics = jax.jit(built.step)(state, *built.inputs(0, 0))
  want_loss, want = jax.jit(jax.value_and_grad(loss))(state.params, state.reference)
  np.testing.assert_allclose(metrics["loss"], want_loss, rtol=1e-4)
  got = jax.tree.map(np.subtract, state.params, new.params)
  agents.assert_trees_close(got, want, 1e-4)


def column(name):
  return [pair[name] for pair in PAIRS]


def test_d1_sft_is_the_mean_over_the_assistants_tokens_on_two_devices(tmp_path):
  records = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in PAIRS]
  built = fitter(tmp_path, "sft", records, mesh__data=2)
  score, lengths = plain(built, column("prompt"), column("chosen"))
  assert_step_follows(
    built, lambda weights, _: -score(weights)[0].sum() / lengths.sum()
  )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "reward_model"])
def test_a_pairs_loss_has_the_textbooks_gradient_across_micro_batches(tmp_path, name):
  built = fitter(tmp_path, name, PAIRS)
  score, _ = plain(built, column("prompt") * 2, column("chosen") + column("rejected"))

  def loss(weights, reference):
    log_prob, reward = score(weights)
    if name == "dpo":
      reward = 0.1 * (log_prob - score(reference)[0])
    return -jax.nn.log_sigmoid(reward[:6] - reward[6:]).mean()

  assert_step_follows(built, loss)


@pytest.mark.slow
def test_a_seed_among_many_learns_as_it_does_alone(tmp_path):
  built = fitter(tmp_path, "simpo", PAIRS, data__batch=2, optim__learning_rate=0.01)
  both, alone = (
    agents.three_steps(built, **seeds)["loss"] for seeds in ({"seeds": 2}, {"seed": 1})
  )
  np.testing.assert_allclose(both[:, 1], alone, rtol=1e-4)
  assert (both[:, 0] != alone).any()


def sums(name, log_prob, value=0.0, labels=0.0, drift=0.0):
  """Two rows of two and one marked tokens, whose reference log-probability is -1."""
  mask = np.array([[1, 1], [1, 0]], bool)
  log_prob, value, labels = (np.float32(x) * mask for x in (log_prob, value, labels))
  targets = offline_losses.Targets(labels, -1.0 * mask, np.full(2, drift))
  scores = Scores(log_prob, log_prob, value)
  return jax.tree.map(
    float, offline_losses.sums(Algorithm(name=name), scores, targets, mask)
  )


def test_the_other_losses_by_hand():
  def sigmoid(x):
    return 1 / (1 + np.exp(-x))

  own = [[-0.25, -0.75], [-2, 0]]  # Sums -1 and -2; means -0.5 and -2; gains 1 and -1.
  assert sums("ipo", own) == pytest.approx({"loss": 9, "accuracy": 1, "margin": 2})
  assert sums("simpo", own)["loss"] == pytest.approx(-np.log(sigmoid(2 * 1.5 - 1)))
  odds = np.exp([-0.5, -2]) / (1 - np.exp([-0.5, -2]))
  orpo = 0.5 - 0.1 * np.log(odds[0] / odds.sum())
  assert sums("orpo", own)["loss"] == pytest.approx(orpo)
  kto = sums("kto", own, labels=[[1], [0]], drift=0.5)
  assert kto == pytest.approx({"loss": sigmoid(-0.05) + sigmoid(-0.15), "accuracy": 2})
  steps = sums("process_reward_model", own, [[2, 2], [0, 0]], [[1, 0], [1, 0]])
  want = -np.log(sigmoid(2) * sigmoid(-2) * 0.5)
  assert steps == pytest.approx({"loss": want, "accuracy": 1.5})


def texts(built, prefixes, tokens):
  """Each row as text, with its marked tokens in brackets."""
  decode = built.policy.actions.chat.vocabulary.decode
  start = decode(prefixes.ids[0, : prefixes.length[0]])
  forms = ["", "{}", "[{}]"]
  return [
    start + "".join(forms[s].format(decode([i])) for i, s in zip(*row, strict=True))
    for row in zip(tokens.ids, tokens.source, strict=True)
  ]


def test_kto_swaps_responses_and_a_special_token_in_a_file_stays_text(tmp_path):
  records = [
    {"prompt": "a <|end|>", "completion": "x", "label": True},
    {"prompt": "b", "completion": "y z", "label": False},
  ]
  built = fitter(tmp_path, "kto", records)
  (batch,) = built.inputs(0, 0)
  assert sorted(texts(built, batch.prefixes, batch.mismatched)) == [
    "<|user|>a <|end|><|end|><|assistant|>[y][ z][<|end|>]",
    "<|user|>b<|end|><|assistant|>[x][<|end|>]",
  ]
  (stop,) = built.policy.actions.chat.stop_ids
  assert (batch.tokens.ids == stop).sum(-1).tolist() == [2, 2]
  assert sorted(batch.labels.sum(-1)) == [0, 2]


def test_a_process_reward_model_reads_each_step_at_its_end(tmp_path):
  record = {"prompt": "q", "completions": ["a b", "c"], "labels": [False, True]}
  built = fitter(tmp_path, "process_reward_model", [record])
  (batch,) = built.inputs(0, 0)
  assert texts(built, batch.prefixes, batch.tokens) == [
    "<|user|>q<|end|><|assistant|>a b[\n]c[<|end|>]"
  ]
  assert batch.labels[batch.tokens.sampled].tolist() == [0, 1]


def test_g1_each_pass_takes_every_example_once_in_an_order_of_its_own(tmp_path):
  records = [{"prompt": "q", "completion": x} for x in "abcde"]
  built = fitter(tmp_path, "sft", records, data__batch=2)

  def order(seed):
    batches = [built.inputs(step, seed)[0].tokens for step in range(5)]
    return [int(i) for x in batches for i in x.ids[:, 1]]

  ids = order(0)
  assert len(set(ids[:5])) == len(set(ids[5:])) == 5
  assert ids[:5] != ids[5:]
  assert ids == order(0) != order(1)


def test_a_long_example_is_refused_by_its_line_or_left_out(tmp_path):
  records = [{"prompt": "q", "completion": "a " * n} for n in (1, 30)]
  with pytest.raises(UsageError, match=r"line 2 has 35 tokens.*data\.skip_long"):
    fitter(tmp_path, "sft", records, data__max_tokens=20)
  built = fitter(tmp_path, "sft", records, data__max_tokens=20, data__skip_long=True)
  assert len(built.dataset.train) == 1
