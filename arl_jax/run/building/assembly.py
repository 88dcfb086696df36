"""Turns a config into a policy, a rollout and a learner."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from arl_jax import envs, sharding
from arl_jax.abilities import SCRIPTED, SELF, Abilities
from arl_jax.data.config import TasksConfig
from arl_jax.envs import registry
from arl_jax.envs.mixture import Mixture
from arl_jax.envs.wrappers.attempts import Attempts
from arl_jax.envs.wrappers.perturbed import Perturbed
from arl_jax.envs.wrappers.pixels import Pixels
from arl_jax.envs.wrappers.proposing import Proposing
from arl_jax.envs.wrappers.shaped import Shaped
from arl_jax.envs.wrappers.stored import Stored
from arl_jax.errors import UsageError
from arl_jax.hosted.base import HostedEnv
from arl_jax.learn import judging
from arl_jax.learn.compiled import CompiledLearner
from arl_jax.learn.dataset import Dataset
from arl_jax.learn.fitting import Fitter
from arl_jax.learn.hosted import HostedLearner
from arl_jax.learn.learner import Learner
from arl_jax.learn.origin import Origin
from arl_jax.models import attention, fused
from arl_jax.policy.actions import ActionSpace
from arl_jax.policy.policy import Policy
from arl_jax.rollout.compiled import Rollout
from arl_jax.rollout.hosted import HostedRollout, Setting
from arl_jax.run.building import combinations, examples, hosting, opening
from arl_jax.run.configuration import config as configs
from arl_jax.run.configuration.config import Config
from arl_jax.run.system import machine
from arl_jax.text.chat import Chat
from arl_jax.text.vocabulary import Vocabulary
from arl_jax.wrapping import PerturbConfig, RewardConfig

_PATHS = (
  "model.name",
  "model.tokenizer",
  "data.path",
  "data.test_path",
  "tasks.path",
  "tasks.test_path",
  "algo.teacher",
  "algo.reward_model",
  "algo.process_reward_model",
  "opponent.name",
)
_PATH_OPTIONS = {
  *("path", "answers", "database", "database_dir", "repositories", "venv"),
  *("model", "run", "user_model"),
}


class Parts(NamedTuple):
  """The environment, the policy, and the models that aid its training, by role."""

  env: envs.TextEnv | Setting
  origin: Origin
  aides: dict[str, Origin]

  def save(self, folder: pathlib.Path) -> None:
    """Writes what `parts` needs to rebuild the models without their sources."""
    origins = {"": self.origin, **self.aides}
    words = self.origin.policy.actions.chat.vocabulary
    opening.save(folder, words, {role: x.policy.model for role, x in origins.items()})


def resolve(config: Config) -> Config:
  """The config with this machine's dtype, the environment's version and whole paths."""
  values = configs.flatten(machine.with_dtype(config))
  for name in _PATHS:
    path = os.path.expanduser(values[name])
    is_there = os.path.exists if name.endswith("path") else os.path.isdir
    if path not in (opening.TINY, opening.BUILTIN, SELF, SCRIPTED) and is_there(path):
      values[name] = os.path.abspath(path)
  values["env.options"] = _with_whole_paths(config.env.options)
  values["env.name"] = registry.resolve(config.env.name)[0]
  return configs.unflatten(values)


def build(config: Config) -> Any:
  """The pure parts of training: `init`, `step`, `rollout` and `update`.

  An offline stage has `init`, `inputs` and `step`. With a hosted environment only
  `init` and `update` are pure, and `close` ends its processes. This checks the config,
  but loads no weights, compiles no step and writes nothing.
  """
  return assemble(resolve(config), None)[0]


def assemble(
  config: Config, saved: pathlib.Path | None
) -> tuple[Learner | Fitter, Parts]:
  """`build` for a resolved config; `saved` is a folder that `Parts.save` wrote."""
  tokens, algo = microbatch_tokens(config), config.algo
  many = config.seeds > 1
  if not algo.is_offline:
    made = parts(config, saved)
    play = rollout(made, config)
    kind = HostedLearner if isinstance(play, HostedRollout) else CompiledLearner
    return kind(
      play, made.origin, made.aides, algo, config.curriculum, config.optim, tokens, many
    ), made

  # Examples are scored over the whole vocabulary, whatever the agent samples from.
  plain = dataclasses.replace(config.agent, commands="free", temperature=1.0)
  truthful = dataclasses.replace(
    config.perturb, noise=0.0, stale=0.0
  )  # For the expert.
  env = environment(dataclasses.replace(config, perturb=truthful))
  train, test = examples.gather(config, env)
  made = parts(dataclasses.replace(config, agent=plain), saved, examples.texts(train))
  policy = made.origin.policy
  dataset = Dataset(
    examples.for_dataset(config, policy, train),
    examples.for_dataset(config, policy, test),
    functools.partial(_chat, config, policy.actions.chat.vocabulary, ()),
    config.data,
    loss=algo.loss,
    shards=sharding.shards(policy.mesh, "batch"),
    max_positions=policy.model.max_positions,
  )
  return Fitter(dataset, made.origin, algo, config.optim, tokens, many), made


def environment(config: Config, *, training: bool = True) -> Any:
  """A `TextEnv` in all its wrappers, or a hosted `Setting`."""

  def wrapped(env: envs.TextEnv) -> envs.TextEnv:
    proposes = config.self_training.propose
    if proposes and not training:  # Only its text is needed, and others can wrap that.
      env = Proposing(env)
    if config.perturb != PerturbConfig():
      env = Perturbed(env, config.perturb)
    if config.vision.size:
      env = Pixels(env, config.vision)
    if config.memory.slots:
      env = Stored(env, config.memory)
    if config.reflection.attempts > 1:
      env = Attempts(env, config.reflection)
    if config.reward != RewardConfig():
      env = Shaped(env, config.reward)
    return Proposing(env) if proposes and training else env

  hosting.choose_sandbox(config)
  env = envs.make(config.env.name, **config.env.options)
  combinations.check(config, env, training)
  if isinstance(env, HostedEnv):
    return hosting.setting(config, env)
  if config.tasks != TasksConfig() or config.rollout.ahead:
    raise UsageError(
      f"{config.env.name} is compiled, and takes neither the tasks flags nor "
      "rollout.ahead. Leave them out, or choose a hosted one, such as --env.name=tasks."
    )
  tools = config.perturb.tool_errors, config.perturb.injections, config.reward.tool_cost
  if any(tools) and not env.tools:
    raise UsageError(
      f"{config.env.name} has no tools. Leave out perturb.tool_errors, "
      "perturb.injections and reward.tool_cost, or choose another environment."
    )
  return env.map(wrapped) if isinstance(env, Mixture) else wrapped(env)


def parts(
  config: Config,
  saved: pathlib.Path | None,
  known: Iterable[str] = (),
  *,
  anew: Iterable[str] = (),
  training: bool = True,
) -> Parts:
  """The models and the environment.

  Args:
    config: A resolved one.
    saved: A folder that `Parts.save` wrote, if the run has begun.
    known: More text with words for a built-in tokenizer.
    anew: The roles of aides that are not the saved ones.
    training: Otherwise they are only to play test episodes.
  """
  mesh = sharding.make_mesh(**dataclasses.asdict(config.mesh))
  env, agent = environment(config, training=training), config.agent

  def texts() -> Iterator[str]:
    yield from hosting.texts(env) if isinstance(env, Setting) else env.script.texts()
    yield from [agent.system, agent.note]
    yield from (text for example in agent.examples for text in example.values())
    yield from known

  # Read when first needed, so that a wrong model is reported before its tokenizer.
  read = functools.cache(lambda: opening.vocabulary(config.model, saved, texts))
  model, loader, has_critic = opening.policy_model(config.model, saved, read, mesh)
  words = read()
  chat = _chat(config, words, model.stop_ids, "")
  if isinstance(env, Setting):
    actions = hosting.actions(config, chat, env)
  else:
    actions = ActionSpace(agent, chat, env.script.grammar)
  dtype = jnp.dtype(config.model.dtype)
  picture, latents = config.vision.size, config.memory.latents
  if picture and model.vision is None:
    raise UsageError(
      f"{config.model.name} cannot see. Use a model with an image encoder, such as "
      "HuggingFaceTB/SmolVLM-256M-Instruct, or the tiny one with --model.image_size."
    )
  if latents and not model.reads_vectors:
    raise UsageError(
      f"{config.model.name} reads only tokens. Leave --memory.latents out, or give its "
      "hidden() the argument `embedded`, and set `reads_vectors`."
    )
  policy = Policy(model, actions, mesh, dtype, _kernel(config, mesh), picture, latents)
  aides = {}
  for role, name in (config.aides if training else config.test_aides).items():
    other = opening.aide(role, name, None if role in anew else saved, words, mesh)
    reader = dataclasses.replace(policy, model=other.model)
    aides[role] = Origin(reader, other.loader, critic=role in judging.ROLES)
  critic = has_critic and config.algo.has_critic
  return Parts(env, Origin(policy, loader, critic=critic), aides)


def rollout(
  made: Parts, config: Config, abilities: Abilities | None = None
) -> Rollout | HostedRollout:
  """The policy bound to its environment, by default with the config's abilities."""
  policy, abilities = made.origin.policy, abilities or config.abilities
  play: Rollout | HostedRollout
  if isinstance(made.env, Setting):
    play = HostedRollout(policy, made.env, config.rollout, abilities)
  else:
    opponent = made.aides["opponent"].policy if "opponent" in made.aides else None
    play = Rollout(policy, made.env, config.rollout, abilities, opponent)
  for role, aide in made.aides.items():
    if (most := aide.policy.model.max_positions) < play.longest:
      raise UsageError(
        f"An episode can take {play.longest} tokens, but the {role} reads only {most}. "
        f"Set --rollout.context={most}."
      )
  return play


def microbatch_tokens(config: Config) -> int:
  """The config's, or else the one for this kind of device."""
  return config.train.microbatch_tokens or machine.microbatch_tokens()


def _with_whole_paths(options: dict[str, Any]) -> dict[str, Any]:
  """For the options that name a file or a folder, at any depth."""
  options = {
    name: _with_whole_paths(x) if isinstance(x, dict) else x
    for name, x in options.items()
  }
  paths = {x: os.path.expanduser(str(options[x])) for x in _PATH_OPTIONS & {*options}}
  return options | {
    x: os.path.abspath(y) for x, y in paths.items() if os.path.exists(y)
  }


def _kernel(config: Config, mesh: Mesh) -> attention.Kernel:
  """Fused attention where every host has one that passes its check."""
  wanted = config.model.fused_attention and config.model.dtype == "bfloat16"
  name = machine.fused_kernel() if wanted else ""
  if not name or machine.largest(not fused.works(name)):
    return attention.attention
  return functools.partial(fused.attention, mesh, name)


def _chat(
  config: Config, words: Vocabulary, stop_ids: Sequence[int], system: str
) -> Chat:
  agent = config.agent
  return Chat(
    words,
    system=system or agent.system,
    examples=agent.examples,
    thinking=agent.thought_tokens > 0,
    stop_ids=stop_ids,
  )
