"""Serves the requests of `arl_jax.consult`, on one device of this process.

Hosts get different requests at different times, so nothing here waits for another host.
"""

import dataclasses
import functools
import math
import threading
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax import models, sharding
from arl_jax._utils.strings import as_message, truncate_middle
from arl_jax.config.agent import AgentConfig
from arl_jax.consult import requests
from arl_jax.errors import UsageError
from arl_jax.models import attention
from arl_jax.models.interface import Model, Params
from arl_jax.run.setup import loading, parts
from arl_jax.run.storage import trained
from arl_jax.run.storage.folder import is_run
from arl_jax.run.system import machine
from arl_jax.sampling.actions import ActionSpace
from arl_jax.sampling.decoding import TokenBuffer, open_rows, tokens_of
from arl_jax.sampling.generation import GenerateInputs, generate
from arl_jax.sampling.policy import Policy
from arl_jax.sampling.sampler import bucket
from arl_jax.text import tokenizers
from arl_jax.text.grammar import Grammar
from arl_jax.text.vocabulary import Vocabulary
from arl_jax.trajectory import Allowed, Prefixes, Source, Support

# A prompt is prefilled in one pass, whose memory grows with the square of its length.
_MAX_TOKENS = 4096
_MAX_CHARACTERS = 32 * _MAX_TOKENS
_SMALLEST_BUCKET = 64
# The temperature for greedy decoding. Dividing by a power of two is exact.
_GREEDY = 2.0**-30

_lock = threading.Lock()


def answer(request: requests.Request) -> Any:
  """Serves a request. Requests from several threads run one at a time."""
  with _lock:
    if isinstance(request, requests.Score):
      if not (is_run(request.model) and _open(request.model).is_reward_model):
        raise UsageError(
          "A reward model is the folder of a run with --algo.name=reward_model, and "
          f"{request.model} is not."
        )
      return _open(request.model).score(request)
    if isinstance(request, requests.Weigh):
      return _open(request.model).weigh(request)
    return _open(request.model).complete(request)


class _LocalModel:
  """A run's model or a pretrained one, with its weights on one device."""

  def __init__(self, name: str):
    mesh = sharding.local_mesh()
    model: Model
    if is_run(name):
      run = trained.find(name)
      config = machine.with_dtype(run.config)
      words = loading.vocabulary(config.model, run.saved, list)
      model = loading.policy_model(config.model, run.saved, lambda: words, mesh).model
      weights, dtype = run.weights_alone(model, mesh), config.model.dtype
      self.is_reward_model = config.algo.loss == "reward_model"
      thought = config.agent.thought_tokens * self.is_reward_model
      agent = dataclasses.replace(config.agent, thought_tokens=thought)
    else:
      model, words = models.pretrained(name), Vocabulary(tokenizers.load(name))
      weights = {"model": model.load(jax.random.key(0), sharding.named(mesh))}
      dtype = "float32" if jax.default_backend() == "cpu" else machine.faster_dtype()
      agent, self.is_reward_model = AgentConfig(), False
    self._words, self._context = words, min(model.max_positions, _MAX_TOKENS)
    chat = functools.partial(parts.chat, agent, words, model.stop_ids)
    self._chat = functools.lru_cache(256)(chat)
    self._generator = functools.cache(self._new_generator)
    free = ActionSpace(AgentConfig(commands="free"), self._chat(""), Grammar({}))
    self._policy = Policy(model, free, mesh, jnp.dtype(dtype))
    self._weights = self._policy.cast(weights)

  def complete(self, request: requests.Complete) -> str:
    budget = min(request.max_tokens, self._context // 2)
    ids = truncate_middle(
      self._prompt(request.conversation), self._context - budget, []
    )
    policy = self._generator(budget, request.temperature or _GREEDY)
    seed = request.seed if request.temperature else 0
    written, sampled = jax.device_get(
      _generate(policy, self._weights, self._padded(ids[:-1]), ids[-1], seed)
    )
    markup = self._words.special.union(policy.actions.chat.stop_ids)
    text = self._words.decode([i for i in written[sampled] if i not in markup])
    return text.removeprefix(policy.actions.chat.reply_lead)

  def weigh(self, request: requests.Weigh) -> list[float]:
    ids = self._prompt(request.conversation)
    if len(ids) > self._context:
      # Truncating the prompt would change the question.
      warnings.warn(
        f"{request.model} reads {self._context} tokens, and gives no verdict on more.",
        stacklevel=1,
      )
      return [-math.inf] * len(request.words)
    log_probs = np.asarray(_log_probs(self._policy, self._weights, self._padded(ids)))
    lead = self._policy.actions.chat.reply_lead
    return [float(log_probs[self._words.encode(lead + x)[0]]) for x in request.words]

  def score(self, request: requests.Score) -> float:
    ids = truncate_middle(self._encode(request.conversation)[0], self._context, [])
    # The head was trained on the output just before the reply's last token.
    return float(_value(self._policy, self._weights, self._padded(ids[:-1])))

  def _new_generator(self, budget: int, temperature: float) -> Policy:
    agent = AgentConfig(commands="free", command_tokens=budget, temperature=temperature)
    actions = ActionSpace(agent, self._policy.actions.chat, Grammar({}))
    return dataclasses.replace(self._policy, actions=actions)

  def _encode(self, chat: requests.Conversation) -> tuple[list[int], list[list[range]]]:
    asked = [_normalized(x) for x in chat.asked]
    replies = [[_normalized(x)] for x in chat.replies]
    return self._chat(_normalized(chat.system)).encode(asked, replies)

  def _prompt(self, chat: requests.Conversation) -> list[int]:
    """The tokens up to where the next reply starts."""
    ids, spans = self._encode(chat._replace(replies=(*chat.replies, "")))
    return ids[: spans[-1][0].start]

  def _padded(self, ids: list[int]) -> Prefixes:
    """One prefix, padded to a power of two so that few sizes are compiled."""
    size = min(bucket(len(ids), _SMALLEST_BUCKET), self._context)
    padded: Any = np.array([ids + [0] * (size - len(ids))], np.int32)
    length: Any = np.array([len(ids)], np.int32)
    return Prefixes(padded, length)


_open = functools.cache(_LocalModel)


def _normalized(text: str) -> str:
  """A message as the offline stages read it, and short enough to tokenize quickly."""
  return as_message(truncate_middle(text, _MAX_CHARACTERS, ""))


def _last_hidden(policy: Policy, weights: Params, prompt: Prefixes) -> jax.Array:
  size = prompt.ids.shape[1]
  positions, attend = jnp.arange(size)[None], attention.causal(size)
  hidden, _ = policy.hidden(weights, prompt.ids, positions, attend, None)
  return hidden[:, prompt.length[0] - 1]


@functools.partial(jax.jit, static_argnums=0)
def _value(policy: Policy, weights: Params, prompt: Prefixes) -> jax.Array:
  with policy.precision():
    return policy.value(weights, _last_hidden(policy, weights, prompt))[0]


@functools.partial(jax.jit, static_argnums=0)
def _log_probs(policy: Policy, weights: Params, prompt: Prefixes) -> jax.Array:
  """The log-probability of each token that may follow."""
  anything = Allowed(jnp.full(1, Support.ANY), jnp.full((1, 1), -1))
  with policy.precision():
    hidden = _last_hidden(policy, weights, prompt)
    return policy.distribution.log_probs(policy.head(weights), hidden, anything)[0]


@functools.partial(jax.jit, static_argnums=0)
def _generate(
  policy: Policy, weights: Params, prompt: Prefixes, last: int, seed: int
) -> tuple[jax.Array, jax.Array]:
  """Generates a reply to a prompt and its last token: the ids, and a sampled mask."""
  size, zero = 1 + policy.actions.longest, jnp.zeros((), jnp.int32)
  tokens = tokens_of(policy, jnp.full((1, 1), last, jnp.int32), Source.OBSERVATION)
  observation = TokenBuffer(tokens, jnp.ones(1, jnp.int32))
  inputs = GenerateInputs(
    observation, jnp.ones(1, bool), jax.random.key(seed)[None], zero, zero
  )
  with policy.precision():
    state = open_rows(policy, weights, prompt, 1, size)
    decoding = policy.for_decoding(weights)
    state, _ = generate(policy, decoding, state, inputs, 1, size)
  return state.buffer.tokens.ids[0], state.buffer.tokens.sampled[0]
