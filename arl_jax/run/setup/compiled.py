"""Fits a compiled environment to a run."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from arl_jax import sharding
from arl_jax.config.agent import AgentConfig
from arl_jax.config.root import Config
from arl_jax.data import layouts
from arl_jax.data.layouts import Conversation, Example
from arl_jax.envs import TextEnv, scripted
from arl_jax.errors import UsageError
from arl_jax.run.setup.base import EnvSetup, Examples, Shown
from arl_jax.sampling.actions import ActionSpace
from arl_jax.sampling.policy import Policy
from arl_jax.text.chat import Chat
from arl_jax.trajectory import Trajectory

_EXPERT = 0x65787074  # A key of its own, so that every seed learns from the same data.


class CompiledSetup(EnvSetup):
  """For a `TextEnv`, which generates its tasks."""

  hosted = False
  env: TextEnv

  def texts(self) -> Iterable[str]:
    return self.env.script.texts()

  def action_space(self, agent: AgentConfig, chat: Chat) -> ActionSpace:
    return ActionSpace(agent, chat, self.env.script.grammar)

  def demonstrations(self, count: int, held_out: int) -> Examples:
    config, env, rng = self.config, self.env, random.Random(0)
    agent = config.agent
    memory = config.memory
    preface = env.script.preface(config.agent.note)

    def contexts(played: scripted.Played, seat: int) -> Iterator[Conversation]:
      """One seat's contexts, each with the turns that it keeps from the last."""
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
        yield Conversation(
          "", asked, tuple(replies[kept:end]), first=start - kept, verbatim=True
        )

    def episodes(count: int, test: bool) -> list[Example]:
      key = jax.random.fold_in(jax.random.key(_EXPERT), test)
      return [
        Example("An episode", (context,))
        for played in scripted.play(env, env.expert, key, count, test=test)
        for seat in range(len(env.seats) or 1)
        for context in contexts(played, seat)
      ]

    train = episodes(count, False)
    test = episodes(held_out, True) if held_out else []
    return Examples(train, test, layouts.texts(train))

  def show(self, player: str, ask: Callable[[str], str]) -> Iterator[Shown]:
    env, test, preface = self.env, self.config.eval, self.env.script.preface()

    def person(seen: Sequence[str], said: Sequence[str]) -> str:
      return ask(preface * (not said) + seen[-1])

    act = {"person": person, "expert": env.expert, "random": None}[player]
    game = scripted.Game(env, 1, test=True)
    for key in jax.random.split(jax.random.key(test.seed), test.episodes):
      (played,) = game.play(act, key)
      seen = [preface + played.seen[0], *played.seen[1:], played.last]
      ending = played.ending.name.capitalize().replace("_", " ")
      yield Shown(seen, played.said, ending, sum(played.rewards))

  def test_size(self, rollout: Any, stored: Config) -> tuple[int, int]:
    """No device holds more tokens than it did in training."""
    config, mesh, layout = self.config, rollout.policy.mesh, rollout.layout
    batch, count = config.rollout, config.eval.episodes

    def held(rows: int) -> int:
      return layout.binding.prefix_size + rows * layout.row_size

    rows = batch.group_size * (1 + stored.algo.forks)
    rows += stored.search.episodes * stored.search.simulations
    room = batch.groups * held(rows) * min(1, mesh.size / stored.mesh.devices)
    each = held(config.eval.samples * (1 + config.search.simulations))
    shards = sharding.shards(mesh, "batch")
    return count, shards * math.ceil(min(room / each, count) / shards)

  def test_facts(self, policy: Policy, stored: Config, won: list[int]) -> dict:
    return {"tasks": "held out" if self.env.test_share else "fresh seeds"}

  def check_test(self, played: Trajectory) -> None:
    if self.env.test_share and not np.all(self.env.is_test_task(played.episodes.task)):
      raise UsageError(
        f"{self.config.env.name} has too few tasks for any to be held out. Use options "
        "that give it more, or a larger test_share."
      )
