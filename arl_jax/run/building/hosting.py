"""Fits a hosted environment to a config: its tasks, its actions, its demonstrations."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence

import tqdm

from arl_jax import sandbox
from arl_jax.data import order
from arl_jax.envs import registry
from arl_jax.envs.base import MAX_TURNS
from arl_jax.errors import UsageError
from arl_jax.hosted import scripted
from arl_jax.hosted.attempts import Attempts
from arl_jax.hosted.base import HostedEnv
from arl_jax.hosted.scripted import Played
from arl_jax.hosted.sighted import Sighted
from arl_jax.hosted.stored import Stored
from arl_jax.hosted.taskset import TaskSet
from arl_jax.hosted.workers import Recipe
from arl_jax.learn.dataset import Encoded
from arl_jax.policy.actions import ActionSpace
from arl_jax.policy.menu import MenuActions
from arl_jax.policy.policy import Policy
from arl_jax.rollout.hosted import Setting
from arl_jax.rollout.window import Window
from arl_jax.run.configuration.config import Config
from arl_jax.text.chat import Chat
from arl_jax.text.framing import Framing
from arl_jax.text.grammar import Grammar
from arl_jax.wrapping import PerturbConfig

_OPT_OUT_AT_START = os.environ.get(sandbox.OPT_OUT, "")
_TASKS_FOR_WORDS = 2000


def choose_sandbox(config: Config) -> None:
  """Tells this process, and the workers that it starts, if they may do without one."""
  os.environ[sandbox.OPT_OUT] = "1" if config.env.unsandboxed else _OPT_OUT_AT_START


def setting(config: Config, env: HostedEnv) -> Setting:
  """The environment with its tasks. Refuses what only a compiled one can do."""
  unfit = {
    "the perturb flags": config.perturb != PerturbConfig(),
    "reward.progress": config.reward.progress,
    "seeds above 1": config.seeds > 1,
  }
  for what in filter(unfit.get, unfit):
    raise UsageError(
      f"{config.env.name} runs in Python, and only a compiled environment takes "
      f"{what}. Leave that out."
    )
  if type(env.max_turns) is not int or not 1 <= env.max_turns <= MAX_TURNS:
    raise UsageError(
      f"max_turns must be from 1 to {MAX_TURNS:,}, not {env.max_turns!r}."
    )
  wrappers = [
    functools.partial(wrapper, settings=settings)
    for wrapper, settings, used in [
      (Stored, config.memory, config.memory.slots),
      (Attempts, config.reflection, config.reflection.attempts > 1),
      (Sighted, config.vision, config.vision.size),
    ]
    if used
  ]
  if config.vision.size and type(env).image is HostedEnv.image:
    env.image()  # Which says that there is none.
  recipe = Recipe(registry.resolve(config.env.name)[1], config.env.options, wrappers)
  return Setting(recipe.wrapped(env), recipe, TaskSet(env, config.tasks), config.reward)


def actions(config: Config, chat: Chat, env: Setting) -> ActionSpace:
  """Held to the legal commands if the environment lists any, and otherwise free."""
  agent = config.agent
  if agent.commands == "constrained" and env.env.lists_commands:
    return MenuActions(agent, chat, config.rollout.choices)
  return ActionSpace(dataclasses.replace(agent, commands="free"), chat, Grammar({}))


def texts(env: Setting) -> Iterator[str]:
  """Text with the words that a built-in tokenizer should have."""
  yield from env.env.texts()
  for task in env.tasks.train[:_TASKS_FOR_WORDS]:
    yield from (x for x in task.values() if isinstance(x, str))


def demonstrations(env: Setting, count: int, test: bool) -> list[Played]:
  """Those that the expert wins of `count` episodes, each task once before any twice."""
  tasks = env.tasks.test if test else env.tasks.train
  chosen = order.shuffled((0,), len(tasks), 0, count)
  with contextlib.closing(env.env):
    played = [
      scripted.play(env.env, tasks[place], seed=seed)
      for seed, place in enumerate(tqdm.tqdm(chosen, leave=False, disable=None))
    ]
  return [x for x in played if x.success]


def encoded(config: Config, policy: Policy, played: Sequence[Played]) -> list[Encoded]:
  """Each episode's contexts, with the tokens that the rollout would give them."""
  agent, limits = config.agent, config.rollout
  framing = Framing(policy.actions.chat, agent.note, limits.observation_tokens)
  size = limits.context_within(policy.model.max_positions)
  contexts = []
  for episode in played:
    first = framing.first(episode.first, episode.tools)
    window = Window(len(first), size, limits, config.memory)
    ids, marked = first, [False] * len(first)
    asked = [False, *(bool(x.info.get("asks")) for x in episode.steps)]
    replies = [
      framing.reply(agent.reply("", *x)) for x in zip(episode.said, asked, strict=False)
    ]
    for turn, (reply, step) in enumerate(zip(replies, episode.steps, strict=True), 1):
      ids, marked = ids + reply, marked + [True] * len(reply)
      if turn == len(replies):
        break
      action = max(policy.actions.longest, len(replies[turn]))
      from_tool, room = bool(step.info.get("from_tool")), window.room(reply, action)
      seen = framing.later(step.text, episode.tools, from_tool, room)
      if kept := window.advance(reply, seen, action, bool(step.info.get("closes"))):
        contexts.append(Encoded(ids, marked))
        ids, marked, seen = first, [False] * len(first), kept
      ids, marked = ids + seen, marked + [False] * len(seen)
    contexts.append(Encoded(ids[:size], marked[:size]))
  return [x for x in contexts if any(x.marked)]
