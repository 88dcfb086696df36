"""Sizes the buffers of a compiled episode."""

from arl_jax.config.rollout import RolloutConfig
from arl_jax.envs.base import TextEnv
from arl_jax.errors import UsageError
from arl_jax.rollout.base import Windowing
from arl_jax.sampling import vectors
from arl_jax.sampling.policy import Policy
from arl_jax.text.binding import Binding


class Layout:
  """The buffer sizes that a policy needs in a compiled environment.

  Attributes:
    env: The environment.
    binding: The environment's text, as the policy's tokens.
    contexts: The most rows in an episode.
    row_size: The most tokens in a row.
    buffer_size: `row_size`, with room for a turn that is cut short.
    pending: The most tokens that await prefill at the start of a turn.
  """

  def __init__(
    self, policy: Policy, env: TextEnv, config: RolloutConfig, windowing: Windowing
  ):
    """Refuses episodes that cannot fit."""
    actions, inserted = policy.actions, vectors.image_length(policy)
    self.env = env
    self.binding = binding = Binding(
      env.script,
      actions.chat,
      actions.config.note,
      unshared=bool(inserted),
      seated=bool(env.seats),
    )
    part = -(-env.max_turns // env.contexts)
    turns = min(windowing.turns or part, part)
    self.contexts = env.contexts * -(-part // turns)
    kept = windowing.kept * (self.contexts > 1)
    opening = binding.opening_size + inserted
    observed = binding.observation_size + inserted
    first, later = opening + actions.longest, observed + actions.longest
    longest = first + (min(kept + turns, env.max_turns) - 1) * later + windowing.extra
    config.context_within(policy.model.max_positions)
    one_turn, all_turns = binding.prefix_size + first, binding.prefix_size + longest
    _check_context(config.context, policy.model.max_positions, one_turn, all_turns)
    room = config.context - binding.prefix_size if config.context else longest
    self.row_size, self.buffer_size = min(room, longest), min(room + later, longest)
    ending = 1 + len(actions.chat.end_of_turn)  # A last sampled token, and the closing.
    self.pending = max(opening, ending + observed)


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
