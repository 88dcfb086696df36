"""The sizes of a compiled episode's buffers, and its environment's text as tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.abilities import MemoryConfig
from arl_jax.envs.base import EnvState, TextEnv
from arl_jax.errors import UsageError
from arl_jax.policy import vectors
from arl_jax.policy.policy import Policy
from arl_jax.rollout.config import RolloutConfig
from arl_jax.text.binding import Binding, Span


class Layout:
  """A policy's tokens, fitted to a compiled environment.

  Attributes:
    env: The environment.
    memory: When a context begins afresh.
    binding: The environment's text, as the policy's tokens.
    contexts: The most that one seat has in an episode.
    row_size: The most tokens in a row.
    buffer_size: That, with room for a turn that is cut short.
    unread: The most tokens that wait at the start of a turn.
  """

  def __init__(
    self, policy: Policy, env: TextEnv, config: RolloutConfig, memory: MemoryConfig
  ):
    """Refuses episodes that cannot fit."""
    self.env, self.memory, self._actions = env, memory, policy.actions
    actions, inserted = policy.actions, vectors.image_length(policy)
    self.binding = binding = Binding(
      env.script,
      actions.chat,
      actions.config.note,
      unshared=bool(inserted),
      seated=bool(env.seats),
    )
    part = -(-env.max_turns // env.contexts)
    turns = min(memory.forget_every or part, part)
    self.contexts = env.contexts * -(-part // turns)
    kept = memory.kept_turns * (self.contexts > 1)
    opening, heard = (
      x + inserted for x in (binding.opening_size, binding.observation_size)
    )
    first, later = opening + actions.longest, heard + actions.longest
    longest = first + (min(kept + turns, env.max_turns) - 1) * later + policy.latents
    config.context_within(policy.model.max_positions)
    _check_context(
      config.context,
      policy.model.max_positions,
      one_turn=binding.prefix_size + first,
      all_turns=binding.prefix_size + longest,
    )
    room = config.context - binding.prefix_size if config.context else longest
    self.row_size, self.buffer_size = min(room, longest), min(room + later, longest)
    ending = 1 + len(actions.chat.end_of_turn)  # A last sampled token, and the closing.
    self.unread = max(opening, ending + heard)

  def span(self, write: Callable[[jax.Array], Span], phrases: jax.Array) -> Span:
    """Openings or observations, in one shape, so that one loop plays every turn."""
    span = jax.vmap(write)(phrases)
    size = max(self.binding.opening_size, self.binding.observation_size)
    return span._replace(ids=jnp.pad(span.ids, ((0, 0), (0, size - span.ids.shape[1]))))

  def open_edges(self, states: EnvState, env_params: Any) -> jax.Array | None:
    """What each episode's legal commands leave of the automaton, if they narrow it."""
    automaton = self._actions.automaton

    def open_edges(world: Any) -> jax.Array | None:
      if automaton is None or (legal := self.env.legal(world, env_params)) is None:
        return None
      return automaton.open_edges(self.env.script.grammar.legal_flags(legal))

    return jax.vmap(open_edges, axis_size=len(states.time))(states.world)


def _check_context(context: int, readable: int, one_turn: int, all_turns: int) -> None:
  shorten = "shorten the prompt, the turns or the --agent token budgets"
  if one_turn > readable:
    raise UsageError(
      f"The prompt and the first turn need up to {one_turn} tokens, but the model "
      f"reads at most {readable}. Use another model, or {shorten}."
    )
  if 0 < context < one_turn:
    raise UsageError(
      f"The prompt and the first turn need up to {one_turn} tokens, not {context}. "
      f"Raise --rollout.context ({all_turns} fits every episode), or {shorten}."
    )
  if not context and all_turns > readable:
    raise UsageError(
      f"An episode can take {all_turns} tokens, but the model reads only {readable}. "
      f"Set --rollout.context={readable} to cut longer episodes short, or {shorten}."
    )
