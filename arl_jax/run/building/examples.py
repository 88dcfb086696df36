"""An offline stage's examples, from files or from an environment's expert."""

import itertools
import json
import math
import random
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
from arl_jax.run.building import hosting
from arl_jax.run.configuration.config import Config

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
  agent, memory, count = config.agent, config.memory, config.data.expert_episodes
  held_out = math.ceil(count * config.data.test_share)
  if isinstance(env, Setting):
    train = hosting.demonstrations(env, count, False)
    return train, hosting.demonstrations(env, held_out, True) if held_out else []
  preface = env.script.preface(agent.note)
  rng = random.Random(0)

  def contexts(played: scripted.Played, seat: int) -> Iterator[Conversation]:
    """One seat's, each with the turns that the rollout would keep from the last."""
    turns = [i for i, scene in enumerate(played.scenes) if scene.seat == seat]
    seen, said = ([x[i] for i in turns] for x in (played.seen, played.said))
    thinks = agent.thought_tokens and rng.random() < config.data.thinking_share
    replies, starts = [], [0]
    for i, scene in enumerate(played.scenes[x] for x in turns):
      thought = env.expert_thought(seen[: i + 1], said[:i]) if thinks else ""
      replies.append((agent.reply(thought, said[i], scene.asks),))
      if i and (scene.closes or i - starts[-1] == memory.forget_every):
        starts.append(i)
    for start, end in itertools.pairwise([*starts, len(turns)]) if turns else ():
      kept = max(start - memory.kept_turns, 0)
      asked = preface + seen[0], *seen[kept + 1 : end]
      yield Conversation("", asked, tuple(replies[kept:end]), first=start - kept)

  def episodes(count: int, test: bool) -> list[Example]:
    key = jax.random.fold_in(jax.random.key(_EXPERT), test)
    return [
      Example("An episode", (context,))
      for played in scripted.play(env, env.expert, key, count, test=test)
      for seat in range(len(env.seats) or 1)
      for context in contexts(played, seat)
    ]

  return episodes(count, False), episodes(held_out, True) if held_out else []
