"""An offline stage's examples, from files or from an environment's expert."""

import json
import math
from collections.abc import Iterator
from typing import Any

import jax

from arl_jax import envs
from arl_jax.data import layouts
from arl_jax.data.layouts import Conversation, Example
from arl_jax.envs import scripted
from arl_jax.hosted.scripted import Played
from arl_jax.learn.dataset import Encoded
from arl_jax.policy.policy import Policy
from arl_jax.rollout.hosted import Setting
from arl_jax.run import hosting
from arl_jax.run.config import Config

Sides = tuple[list[Any], list[Any]]
"""Two lists, each of `Example` or of a hosted expert's `Played`."""

_EXPERT = 0x65787074  # A key of its own, so that every seed learns from the same data.


def gather(config: Config, env: envs.TextEnv | Setting) -> Sides:
  """The training examples, and the held-out ones."""
  data, loss = config.data, config.algo.loss
  if data.expert_episodes:
    train, test = _demonstrations(config, env)
  elif data.test_path:
    train, test = layouts.read(data.path, loss), []
  else:
    train, test = layouts.split(layouts.read(data.path, loss), data.test_share)
  return train, layouts.read(data.test_path, loss) if data.test_path else test


def texts(examples: list[Any]) -> Iterator[str]:
  """All that is said in one side."""
  for example in examples:
    if isinstance(example, Played):
      yield from [example.first, json.dumps(example.tools), *example.said]
      yield from (step.text for step in example.steps)
    else:
      for conversation in example.conversations:
        yield from layouts.texts(conversation)


def for_dataset(
  config: Config, policy: Policy, examples: list[Any]
) -> list[Example] | list[Encoded]:
  """One side, as a `Dataset` takes it."""
  if examples and isinstance(examples[0], Played):
    return hosting.encoded(config, policy, examples)
  return examples


def _demonstrations(config: Config, env: envs.TextEnv | Setting) -> Sides:
  agent, count = config.agent, config.data.expert_episodes
  held_out = math.ceil(count * config.data.test_share)
  if isinstance(env, Setting):
    train = hosting.demonstrations(env, count, False)
    return train, hosting.demonstrations(env, held_out, True) if held_out else []
  preface = env.script.preface(agent.note)
  no_thought = agent.thought_end if agent.thought_tokens else ""
  end = agent.command_end if agent.commands == "free" else ""

  def episodes(count: int, test: bool) -> list[Example]:
    key = jax.random.fold_in(jax.random.key(_EXPERT), test)
    examples = []
    for played in scripted.play(env, env.expert, key, count, test=test):
      asked = (preface + played.seen[0], *played.seen[1:])
      replies = tuple((no_thought + x + end,) for x in played.said)
      examples.append(Example("An episode", (Conversation("", asked, replies),)))
    return examples

  return episodes(count, False), episodes(held_out, True) if held_out else []
