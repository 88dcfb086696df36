"""Whole episodes with tools: what the environment is told, stored, and exported."""

import copy
import json

import fake_tokenizers
import pytest
import stored_runs

import arl_jax
from arl_jax.rollout.playing import Steering
from arl_jax.run import build
from arl_jax.run.commands import episode_export
from arl_jax.run.replay import command, forcing
from arl_jax.run.storage import episodes
from arl_jax.run.storage.folder import RunFolder

# It lists tools, has a role for them, and opens the reasoning itself.
TEMPLATE = (
  "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
  "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
  "{% endfor %}{% if add_generation_prompt %}"
  "<|im_start|>assistant\n<think>\n{% endif %}"
)
CALL = '<tool_call>{"name": "spell", "arguments": {"word": "%s"}}</tool_call>'
REPLIES = [
  f"{CALL % 'draft'}\n</think>\n\n{CALL % 'a'}{CALL % 'b'}",
  "So it is 23.\n</think>\n\n23",
]


class Scripted(Steering):
  """Spells the replies byte by byte, which is not how they would be encoded."""

  def __init__(self, policy):
    chat = policy.actions.chat
    self.choose = lambda *x: forcing.forced(policy, *x)
    spelt = ([y for x in text for y in chat.vocabulary.encode(x)] for text in REPLIES)
    self.replies = [x + chat.end_of_turn for x in spelt]

  def given(self, place, turn):
    return self.replies[turn]


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
  folder = tmp_path_factory.mktemp("tools")
  tokenizer = copy.deepcopy(fake_tokenizers.qwen3())
  tokenizer.chat_template = TEMPLATE
  tokenizer.save_pretrained(folder / "tokenizer")
  (folder / "tasks.jsonl").write_text('{"prompt": "How many?", "answer": "23"}')
  settings = {
    "model.tokenizer": str(folder / "tokenizer"),
    "env.name": "tasks",
    "env.options.tools": "python_envs:spell",
    "tasks.path": str(folder / "tasks.jsonl"),
    "tasks.test_share": 0,
    "agent.commands": "free",
    "agent.command_tokens": 300,
    "rollout.group_size": 2,
  }
  plain = build.HostedRollout
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(
      build, "HostedRollout", lambda *x, **y: plain(*x, **y, steering=Scripted(x[0]))
    )
    return str(stored_runs.write(folder / "run", settings, steps=1))


def test_k5_only_what_follows_the_reasoning_reaches_the_environment(workdir):
  record = next(episodes.read(RunFolder(workdir)))
  first, second = record["turns"]
  assert (first["action"], first["costs"]["tool_calls"]) == (REPLIES[0], 2)
  assert [x["content"] for x in second["results"]] == ["A", "B"]
  assert (second["command"], record["return"]) == ("23", 1)
  assert "tool\nA<|im_end|>\n<|im_start|>tool\nB<" in record["contexts"][0]["text"]


def test_k7_an_exported_episode_is_fine_tuned_in_its_own_tokens(workdir, tmp_path):
  episode_export.export(workdir, out := str(tmp_path / "chats.jsonl"), "chat")
  with open(out) as file:
    roles = [x["role"] for x in json.loads(file.readline())["messages"]]
  assert roles == ["user", "assistant", "tool", "tool", "assistant"]
  settings = {"algo.name": "sft", "data.path": out, "data.test_share": 0.0}
  settings |= {"model.tokenizer": workdir, "data.max_tokens": 2000}
  (row,), _ = arl_jax.build(arl_jax.load_config("quickstart", settings)).dataset.train
  (stored,) = next(episodes.read(RunFolder(workdir)))["contexts"]
  assert row.ids.tolist() == stored["prefix"] + stored["ids"]
  assert (row.labels > 0).sum() == sum(x != 1 for x in stored["source"])


@pytest.mark.slow
def test_it_replays_with_nothing_left_unchecked(workdir):
  assert command.replay(workdir, {}) == (2, 4, "", ())
