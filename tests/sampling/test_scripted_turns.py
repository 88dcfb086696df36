"""What a turn writes, with a model that says what it is told (pitfalls A, B and E)."""

import functools

import agents
import batches
import fake_tokenizers
import jax
import numpy as np
import pytest

from arl_jax import envs, sharding
from arl_jax.config.agent import AgentConfig
from arl_jax.config.algorithm import Algorithm
from arl_jax.config.rollout import RolloutConfig
from arl_jax.errors import UsageError
from arl_jax.rollout.actor import Actor
from arl_jax.rollout.base import Windowing
from arl_jax.rollout.compiled import CompiledRollout
from arl_jax.rollout.layout import Layout
from arl_jax.sampling.actions import ActionSpace
from arl_jax.sampling.policy import Policy
from arl_jax.text import tokenizers
from arl_jax.text.chat import Chat
from arl_jax.text.vocabulary import Vocabulary
from arl_jax.trajectory import Ending, Source

OBSERVED, SAMPLED, FORCED = Source.OBSERVATION, Source.SAMPLED, Source.FORCED


class Echo(envs.TextEnv):
  """Pays 0.25 for each `ab`, and 1 for `hi`, which wins."""

  def __init__(self):
    super().__init__(
      instructions="",
      task="Go.",
      replies={"ok": "ok", "invalid": "no"},
      commands={"ab": "ab", "hi": "hi"},
      max_turns=3,
    )

  def start(self, key, params):
    return 0, {}

  def act(self, key, world, command, params):
    won = command.chosen["hi"]
    return envs.Outcome(world, self.say("ok"), success=won, reward=0.25 + 0.75 * won)


class Scripted:
  """One scripted episode of `Echo`."""

  def __init__(self, tokenizer, stop_ids=(), room=0, env=Echo, **agent):
    self.vocabulary = Vocabulary(tokenizer)
    config = AgentConfig(**{"commands": "free", "command_tokens": 5} | agent)
    self.chat = Chat(
      self.vocabulary, stop_ids=stop_ids, thinking=config.thought_tokens > 0
    )
    self.model, env = agents.Bigram(self.vocabulary.size), env()
    actions = ActionSpace(config, self.chat, env.script.grammar)
    policy = Policy(self.model, actions, sharding.make_mesh())

    def rollout(context):
      batch = RolloutConfig(groups=1, group_size=1, context=context)
      return CompiledRollout(
        Actor(policy, Layout(policy, env, batch, Windowing())), batch
      )

    context = rollout(0).binding.prefix_size + room if room else 0
    self._play = jax.jit(functools.partial(agents.play, rollout(context)))

  def ids(self, *names):
    return self.vocabulary.tokenizer.convert_tokens_to_ids(list(names))

  def play(self, *names):
    """The model says these tokens in every turn. Its critic says 2 everywhere."""
    cue = self.vocabulary.encode(self.chat.close, markup=True)[-1]
    weights = {
      "model": self.model.script([cue, *self.ids(*names)]),
      "critic": {"kernel": np.zeros(self.vocabulary.size), "bias": 2.0},
    }
    self.trajectory = t = jax.device_get(self._play(weights))
    self.context, self.length = agents.contexts(t)[0], t.rows.length[0]
    self.row = t.rows.tokens.ids[0, : self.length].tolist()
    self.source = t.rows.tokens.source[0].tolist()
    return t

  def sampled(self, turn):
    tokens = self.trajectory.rows.tokens
    return tokens.ids[tokens.sampled & (tokens.turn == turn)].tolist()


@functools.cache
def chatml():
  return Scripted(fake_tokenizers.chatml())


def test_a1_sampled_tokens_are_never_encoded_again():
  episode = chatml()
  assert episode.vocabulary.encode("ab") == episode.ids("ab")
  t = episode.play("a", "b", "<|im_end|>")
  assert episode.sampled(0) == episode.sampled(2) == episode.ids("a", "b", "<|im_end|>")
  assert episode.ids("ab")[0] not in episode.row
  assert t.turns.valid.all()  # The environment reads bytes, so it saw `ab`.


def test_a2_a_template_that_drops_old_reasoning_cannot_change_the_context():
  episode = Scripted(fake_tokenizers.qwen3(), thought_tokens=4)
  said = ["<think>", "x", "</think>", "ab", "<|im_end|>"]
  t = episode.play(*said)
  assert "<think>" not in episode.chat.render(["Go.", "<think>x</think>ab", "ok"])
  assert [episode.sampled(turn) for turn in range(3)] == [episode.ids(*said)] * 3
  assert episode.vocabulary.decode(episode.row).count("<think>x</think>ab") == 3
  assert t.turns.valid.all()


def test_a3_chatml_has_one_untrained_line_break_after_the_end_of_turn():
  episode = chatml()
  episode.play("ab", "<|im_end|>")
  first = "Reply with one of these commands:\nab\nhi\nGo."
  chat = [first, "ab", "ok", "ab", "ok", "ab"]
  messages = [
    {"role": ["user", "assistant"][i % 2], "content": text}
    for i, text in enumerate(chat)
  ]
  want = episode.vocabulary.tokenizer.apply_chat_template(messages, return_dict=False)
  assert episode.context == want[:-1]  # All but the line break after the last reply.
  assert episode.row[1:4] == episode.ids("ab", "<|im_end|>", "Ċ")
  assert episode.source[1:4] == [SAMPLED, SAMPLED, OBSERVED]


def test_a4_there_is_one_start_token():
  episode = Scripted(fake_tokenizers.llama3())
  t = episode.play("ab", "<|eot_id|>")
  (bos,) = episode.ids("<|begin_of_text|>")
  assert t.episodes.turns[0] == 3
  assert episode.context[0] == bos
  assert episode.context.count(bos) == 1


def test_b1_the_stop_token_is_trained_though_it_is_also_padding():
  episode = Scripted(tokenizers.builtin([]))
  assert episode.vocabulary.tokenizer.pad_token == "<|end|>"
  t = episode.play("h", "i", "<|end|>")
  assert t.rows.tokens.sampled[0, 1:6].tolist() == [True, True, True, False, False]
  assert t.episodes.ending[0] == Ending.SUCCESS


def test_b2_any_stop_id_ends_the_reply():
  tokenizer = fake_tokenizers.chatml()
  episode = Scripted(tokenizer, stop_ids=tokenizer.convert_tokens_to_ids(["Z"]))
  t = episode.play("ab", "Z", "y")
  assert episode.sampled(0) == episode.ids("ab", "Z")
  assert t.turns.valid.all()
  assert not t.turns.exhausted.any()


def test_b3_a_stop_string_may_end_inside_a_token():
  episode = Scripted(tokenizers.builtin(["ab xy zw"]), command_end="y z")
  t = episode.play("Ġxy", "Ġzw", "q")
  assert episode.sampled(0) == episode.ids("Ġxy", "Ġzw")
  assert episode.row[3] == episode.ids("<|end|>")[0]
  assert episode.source[3] == FORCED
  assert not t.turns.exhausted.any()
  t = episode.play("ab", "y", "Ġzw")  # The command is what came before the stop string.
  assert t.turns.valid.all()


def test_a_command_that_runs_out_is_closed_but_the_closing_is_not_trained():
  episode = chatml()
  t = episode.play(*"cdefgj")
  assert episode.row[1:7] == episode.ids(*"cdefg", "<|im_end|>")
  assert episode.source[1:7] == [SAMPLED] * 5 + [FORCED]
  assert t.turns.exhausted.all()
  assert not t.turns.valid.any()
  np.testing.assert_allclose(t.returns, [-0.3], atol=1e-6)
  assert "user\nno<|im_end|>" in episode.vocabulary.decode(episode.row)


def test_a_thought_that_runs_out_gets_its_delimiter_forced():
  episode = Scripted(
    tokenizers.builtin([]), commands="constrained", thought_tokens=2, thought_end="=>"
  )
  t = episode.play("x", "y", "z", ">", "h")
  assert episode.row[1:] == episode.ids(*"xy=>hi", "<|end|>")
  want = [SAMPLED, SAMPLED, FORCED, FORCED, SAMPLED, FORCED, FORCED]
  assert episode.source[1 : episode.length] == want
  assert t.episodes.success[0]
  episode.play("=", ">", "h")  # The model's own delimiter is trained.
  assert episode.sampled(0) == episode.ids(*"=>h")


def test_e4_an_observation_that_does_not_fit_cuts_the_episode():
  whole = chatml()
  whole.play("ab", "<|im_end|>")
  second_end = np.flatnonzero(np.array(whole.source) == SAMPLED)[3] + 1
  episode = Scripted(fake_tokenizers.chatml(), room=second_end + 4)
  t = episode.play("ab", "<|im_end|>")
  assert episode.row == whole.row[:second_end]
  assert episode.source[second_end:] == [Source.PADDING] * 4
  assert (t.episodes.ending[0], t.episodes.turns[0]) == (Ending.TOKEN_LIMIT, 2)
  np.testing.assert_allclose(t.turns.reward, [[0.25, 0.25, 0]])

  # E3: only the cut episode is continued by the critic's estimate.
  algorithm = Algorithm(name="ppo", gamma=0.9)
  last_target = batches.estimate(algorithm, t)[1][0, second_end - 1]
  np.testing.assert_allclose(last_target, 0.25 + 0.9 * 2, atol=1e-5)
  last_target = batches.estimate(algorithm, whole.trajectory)[1][0, whole.length - 1]
  np.testing.assert_allclose(last_target, 0.25, atol=1e-5)


class Late(Echo):
  def act(self, key, world, command, params):
    return envs.Outcome(world + 1, self.say("ok"), success=world == 1)


@pytest.mark.parametrize(
  ("spare", "ending", "reward"), [(0, Ending.SUCCESS, 1), (-1, Ending.TOKEN_LIMIT, 0)]
)
def test_e5_an_answer_may_end_in_the_last_slot(spare, ending, reward):
  whole = chatml()
  whole.play("ab", "<|im_end|>")
  room = np.flatnonzero(np.array(whole.source) == SAMPLED)[3] + 1 + spare
  episode = Scripted(fake_tokenizers.chatml(), room=room, env=Late)
  t = episode.play("ab", "<|im_end|>")
  assert episode.row == whole.row[:room]
  assert (t.episodes.ending[0], t.returns[0]) == (ending, reward)


def test_a_context_without_room_for_one_turn_is_refused():
  with pytest.raises(UsageError, match=r"Raise --rollout.context \(\d+ fits every"):
    Scripted(fake_tokenizers.chatml(), room=3)
