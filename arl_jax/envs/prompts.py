"""One prompt and one reply, for a reward model to judge: classic RLHF."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.data import layouts
from arl_jax.envs.base import Outcome, TextEnv
from arl_jax.errors import UsageError
from arl_jax.text.grammar import Command
from arl_jax.text.templates import MAX_OPTIONS, Template, Words


class Prompts(TextEnv):
  """Answer a prompt from a file. It gives no reward of its own."""

  def __init__(self, path: str, test_share: float = 0.1):
    """Reads the `prompt` of each line. `test_share` of them are held out."""
    prompts = layouts.prompts(path)
    if (count := len(prompts)) > MAX_OPTIONS:
      raise UsageError(f"{path} has {count:,} prompts. Use at most {MAX_OPTIONS:,}.")
    super().__init__(
      instructions="",
      task=Template("{prompt}", prompt=Words(*prompts)),
      replies={},
      commands={},
      max_turns=1,
      test_share=test_share,
    )
    # Tasks are hashed by text, so editing the file moves no task across the split.
    self._hashes = np.array([zlib.crc32(x.encode()) for x in prompts], np.uint32)

  def start(self, key: jax.Array, params: Any) -> tuple[jax.Array, dict[str, Any]]:
    prompt = jax.random.randint(key, (), 0, len(self._hashes))
    return jnp.asarray(self._hashes)[prompt], {"prompt": prompt}

  def act(self, key: jax.Array, world: Any, command: Command, params: Any) -> Outcome:
    return Outcome(world, self.say("invalid"), reward={})
