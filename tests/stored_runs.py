"""Run folders with episodes that were played as in training, but with no update."""

import contextlib
import json

import agents
import jax

import arl_jax
from arl_jax import models
from arl_jax.run import build
from arl_jax.run.setup import resolving
from arl_jax.run.storage import episodes, recording
from arl_jax.run.storage.folder import MODEL, RunFolder

_SMALL = {"rollout.groups": 1, "rollout.group_size": 4}
_SMALL |= {"model.width": 16, "model.layers": 1}


def write(workdir, settings, steps=2):
  """Stores the first group of each step of a small quick start. Returns the folder."""
  config, built, parts = _assembled(settings)
  folder, chat = RunFolder(workdir), built.policy.actions.chat
  parts.save(folder.local / MODEL)
  folder.write_config(config)
  state = agents.random_state(built).replace(carried=built._carried())
  play = jax.jit(built.rollout) if built.play.jittable else built.rollout
  with contextlib.closing(built):
    for step in range(1, steps + 1):
      played = jax.device_get(play(jax.device_put(state, built.layout.shardings)))
      records = recording.as_records(
        recording.first_group(played),
        step,
        chat,
        config.agent,
        built.play.tool_episodes,
      )
      text = "".join(json.dumps(x) + "\n" for x in records)
      folder.write(f"{episodes.EPISODES}/{step:06}.jsonl", text.encode())
      state = state.replace(step=state.step + 1)
      if config.memory.lasting:
        state = built.after_rollout(state, played)
  return workdir


def model_folder(path, settings):
  """Exports a random model that has the tokenizer of such a run. Returns its name."""
  _, built, _ = _assembled(settings)
  models.export(
    built.policy.model, agents.random_state(built, 1).weights["model"], path
  )
  built.policy.actions.chat.vocabulary.tokenizer.save_pretrained(path)
  return str(path)


def _assembled(settings):
  config = resolving.resolve(arl_jax.load_config("quickstart", _SMALL | settings))
  return config, *build.assemble(config, None)
