"""The contract that every environment keeps, as one check."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax import envs
from arl_jax.envs.base import TextEnv, layout
from arl_jax.envs.scripted import QUICK
from arl_jax.errors import ContractError, first_line
from arl_jax.hosted import checks
from arl_jax.hosted.base import HostedEnv
from arl_jax.text import tokenizers as tokenizer_sources
from arl_jax.text.binding import Binding
from arl_jax.text.chat import Chat
from arl_jax.text.grammar import as_bytes
from arl_jax.text.phrasebook import OUT_OF_RANGE
from arl_jax.text.templates import Choice, Repeat, Slot
from arl_jax.text.vocabulary import Vocabulary
from arl_jax.trajectory import Ending

__all__ = ["ContractError", "check_env"]

_EPISODES = 64
_MAX_TURNS = 100
_TURNS_AFTER_END = 2
_GARBAGE_SHARE = 0.15
_MAX_TEXTS = 256


class _Inputs(NamedTuple):
  """For each episode, a seed, its side of the split and `[turns, bytes]` actions."""

  seed: np.ndarray
  test: np.ndarray
  actions: np.ndarray


class _Turn(NamedTuple):
  before: Any
  after: Any
  observation: Any
  reward: Any
  terminated: Any
  info: Any
  command: Any
  parsed: Any


class _Episode(NamedTuple):
  task: Any
  opening: Any
  first: Any
  turns: _Turn


class _Said(NamedTuple):
  """A sampled command: its name, its slots' values and its text."""

  name: str
  value: Any
  text: str


def check_env(
  name_or_env: str | TextEnv | HostedEnv,
  *,
  tokenizers: Sequence[Any] = (),
  tasks: Sequence[dict[str, Any]] = (),
) -> None:
  """Plays random episodes, and raises unless the environment keeps the contract.

  The contract: it runs under `jit`, `vmap` and `scan` with fixed shapes and dtypes; a
  key decides the episode; a finished episode stays finished and earns nothing; any
  bytes that are not a command are an invalid action; rewards are finite; slots get
  values that they have; commands parse as themselves; `legal` fits the commands; train
  and test tasks both exist and differ; and the tokens written on the device are the
  tokenizer's own. States that random play does not reach are not checked.

  For a hosted environment: it answers any text without raising; its replies have the
  right types; a task, a seed and the actions decide the episode; and tasks are plain
  data.

  Args:
    name_or_env: A registered name, `module:Class`, or an instance.
    tokenizers: Hub names, folders or transformers tokenizers to check the text under,
      beside the built-in one.
    tasks: The tasks to play, for a hosted environment that generates none.

  Raises:
    ContractError: With the first reason found.

  >>> check_env("guess")
  """

  def build() -> Any:
    return envs.make(name_or_env) if isinstance(name_or_env, str) else name_or_env

  env = build()
  if isinstance(env, HostedEnv):
    checks.check(env, tasks or env.generate(False))
    return
  _require(isinstance(env, TextEnv), f"{env!r} is not a TextEnv or a HostedEnv.")
  _check_layouts(env)
  inputs, said = _random_inputs(env)
  episodes = _play_twice(env, build(), inputs)
  _check_commands(env, said, episodes.turns)
  _check_rewards(episodes.turns)
  _check_endings(env, episodes.turns)
  if env.script.grammar.commands:  # With none, any text is valid.
    _check_garbage(said, episodes.turns)
  _check_slots(env, episodes)
  _check_split(env, inputs.test, episodes.first)
  for tokenizer in [tokenizer_sources.builtin(env.script.texts()), *tokenizers]:
    if isinstance(tokenizer, str):
      tokenizer = tokenizer_sources.load(tokenizer)
    _check_tokens(env, tokenizer, episodes)


def _require(holds: Any, reason: str) -> None:
  if not np.all(holds):
    raise ContractError(reason)


@contextlib.contextmanager
def _blame(what: str) -> Iterator[None]:
  try:
    yield
  except Exception as error:
    cause = f"{type(error).__name__}: {first_line(error)}"
    raise ContractError(f"{what}: {cause}") from error


def _check_layouts(env: TextEnv) -> None:
  """Traces each method alone, so that a failure names it."""
  key, params = jax.random.key(0), env.default_params

  def trace(method: str, *args: Any) -> Any:
    with _blame(f"{method} fails under jit"):
      return jax.eval_shape(lambda *xs: getattr(env, method)(*xs), *args, params)

  def same(what: str, got: Any, wanted: Any) -> None:
    got, wanted = layout(got), layout(wanted)
    _require(got == wanted, f"The shape or dtype of {what} is {got}, not {wanted}.")

  action, observation = (
    jax.ShapeDtypeStruct(space.shape, space.dtype)
    for space in (env.action_space(params), env.observation_space(params))
  )
  number, flag = (jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.float32, bool))
  _, state = first = trace("reset_env", key)
  wanted = (observation, state)
  same("reset_env's result", first, wanted)
  same("begin_env's result", trace("begin_env", key, state), wanted)
  *result, reward, terminated, info = trace("step_env", key, state, action)
  same("the reward", reward, number)
  same("the flags terminated and valid", (terminated, info["valid"]), (flag, flag))
  same("step_env's result", tuple(result), wanted)
  same("reset's result", tuple(trace("reset", key)), wanted)
  stepped = tuple(trace("step", key, state, action)[:5])
  same("step's result", stepped, (*wanted, number, flag, flag))
  with _blame("legal is not well-formed"):
    jax.eval_shape(functools.partial(_legal_flags, env), state, params)


def _legal_flags(env: TextEnv, state: Any, params: Any) -> jax.Array:
  legal = env.legal(state.world, params)
  return env.script.grammar.legal_flags({} if legal is None else legal)


def _random_inputs(env: TextEnv) -> tuple[_Inputs, list[list[_Said | None]]]:
  """Actions for every turn, and the command in each; `None` stands for garbage."""
  rng, grammar = random.Random(0), env.script.grammar
  width = grammar.max_bytes + 8

  def command() -> _Said:
    name, template = rng.choice(list(grammar.commands.items()))
    value = template.sample(rng)
    return _Said(name, value, template.show(value))

  def garbage() -> bytes:
    # No UTF-8 text has the byte 0xFF, so none of these is a command by chance.
    noise = b"\xff" + rng.randbytes(rng.randrange(width))
    nearly = command().text.encode() if grammar.commands else b""
    return rng.choice([b"", b" \n", noise, nearly + noise])

  turns = range(min(env.max_turns, _MAX_TURNS) + _TURNS_AFTER_END)
  share = _GARBAGE_SHARE if grammar.commands else 1
  said = [
    [None if rng.random() < share else command() for _ in turns]
    for _ in range(_EPISODES)
  ]
  actions = [[as_bytes(x.text if x else garbage(), width) for x in row] for row in said]
  seeds = np.arange(_EPISODES)
  return _Inputs(seeds, seeds % 2 == 1, np.array(actions)), said


def _play(env: TextEnv, inputs: _Inputs) -> _Episode:
  params = env.default_params.replace(test=inputs.test)
  keys = jax.random.split(jax.random.key(inputs.seed), len(inputs.actions) + 2)
  task, first = env.reset_env(keys[0], params)
  opening, state = env.begin_env(keys[1], first, params)

  def turn(before: Any, drawn: Any) -> tuple[Any, _Turn]:
    key, action = drawn
    _legal_flags(env, before, params)
    observation, after, *rest = env.step_env(key, before, action, params)
    parsing = env.script.grammar.parse(action)
    return after, _Turn._make([before, after, observation, *rest, *parsing])

  _, turns = jax.lax.scan(turn, state, (keys[2:], inputs.actions))
  return jax.tree.map(_without_keys, _Episode(task, opening, first, turns))


def _without_keys(x: jax.Array) -> jax.Array:
  return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _play_twice(env: TextEnv, twin: TextEnv, inputs: _Inputs) -> _Episode:
  """Plays from two separate traces, which differ if Python draws random numbers."""
  with _blame("An episode fails under jit, vmap and scan"):
    first, second = (
      jax.jit(jax.vmap(functools.partial(_play, x))).lower(inputs) for x in (env, twin)
    )
    run = first.compile(QUICK)
    rerun = run if first.as_text() == second.as_text() else second.compile(QUICK)
    episodes, again = jax.device_get((run(inputs), rerun(inputs)))
  equal = functools.partial(np.array_equal, equal_nan=True)
  _require(
    all(map(equal, jax.tree.leaves(episodes), jax.tree.leaves(again)))
    and env.script.texts() == twin.script.texts(),
    "The same key gave two different episodes. Draw all random numbers from the key, "
    "and keep all that changes in the world.",
  )
  return episodes


def _pick(tree: Any, index: Any) -> Any:
  return jax.tree.map(lambda x: x[index], tree)


def _same_value(slot: Slot, a: Any, b: Any) -> bool:
  if isinstance(slot, Choice):
    return bool(a == b)
  if isinstance(slot, Repeat):
    a, b = slot.items(a), slot.items(b)
    return a.length == b.length and all(
      _same_value(slot.item, _pick(a.values, i), _pick(b.values, i))
      for i in range(a.length)
    )
  return all(_same_value(x, a[name], b[name]) for name, x in slot.slots.items())


def _check_commands(env: TextEnv, said: list[list[_Said | None]], turns: _Turn) -> None:
  for index in np.ndindex(turns.parsed.shape):
    if command := said[index[0]][index[1]]:
      template = env.script.grammar.commands[command.name]
      member = command.name.partition("/")[0] + "/"
      read_as = [x for x, chosen in turns.command.chosen.items() if chosen[index]]
      if env.members and not all(x.startswith(member) for x in read_as):
        continue  # Each member of a mixture has its own parser, so they may share text.
      value = _pick(turns.command.slots[command.name], index)
      _require(
        turns.command.chosen[command.name][index]
        and _same_value(template, command.value, value),
        f"{command.text!r} does not parse back as the command {command.name!r} that "
        "wrote it. Reword the commands so that each text has one reading.",
      )


def _check_rewards(turns: _Turn) -> None:
  for name, values in {**turns.info["rewards"], "total": turns.reward}.items():
    _require(np.isfinite(values), f"The reward {name!r} is not always finite.")


def _kept(before: Any, after: Any, where: np.ndarray) -> bool:
  return all(
    np.array_equal(a[where], b[where], equal_nan=True)
    for a, b in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
  )


def _check_endings(env: TextEnv, turns: _Turn) -> None:
  over = turns.before.ending != Ending.RUNNING
  _require(~over[:, 0], "An episode is finished before its first turn.")
  _require(
    _kept(turns.before, turns.after, over),
    "A finished episode does not stay finished: its state changed.",
  )
  for values in [turns.reward, *turns.info["rewards"].values()]:
    _require(values[over] == 0, "A finished episode still gets a reward.")
  _require(over[:, env.max_turns :], "An episode goes on after max_turns.")


def _check_garbage(said: list[list[_Said | None]], turns: _Turn) -> None:
  garbage = np.array([[command is None for command in row] for row in said])
  garbage &= turns.before.ending == Ending.RUNNING
  _require(
    not turns.info["valid"][garbage].any()
    and not turns.terminated[garbage].any()
    and (turns.reward[garbage] <= 0).all()
    and _kept(turns.before.world, turns.after.world, garbage),
    "Arbitrary bytes must be just an invalid action: not valid, not rewarded, and "
    "with no effect on the world.",
  )


def _check_slots(env: TextEnv, episodes: _Episode) -> None:
  book = env.script.phrasebook
  for observations in (episodes.task, episodes.opening, episodes.turns.observation):
    for ids in observations.reshape(-1, book.size):
      known = (ids >= 0) & (ids < len(book.phrases))
      _require(known, "An observation has unknown phrase ids. Make it with say().")
      if OUT_OF_RANGE in ids:
        raise ContractError(
          f"A slot got a value out of range, shown as ? in {book.read(ids)!r}."
        )


def _check_split(env: TextEnv, test: np.ndarray, first: Any) -> None:
  if not env.test_share:
    return
  leaves = jax.tree.leaves(first.world)
  train_worlds, test_worlds = (
    {b"".join(x[i].tobytes() for x in leaves) for i in np.flatnonzero(side)}
    for side in (~test, test)
  )
  misplaced = np.asarray(env.is_test_task(first.task)) != test
  for name, side in {"train": ~test, "test": test}.items():
    _require(
      ~misplaced[side],
      f"The {name} split cannot be reached: asking for it gave a task of the other. "
      "Let start() draw more tasks, or set test_share=0.",
    )
  _require(
    train_worlds.isdisjoint(test_worlds), "A task is in both the train and test splits."
  )


def _check_tokens(env: TextEnv, tokenizer: Any, episodes: _Episode) -> None:
  which = tokenizer.name_or_path or type(tokenizer).__name__
  with _blame(f"The text does not bind to the tokenizer {which}"):
    vocabulary = Vocabulary(tokenizer)
    chat = Chat(vocabulary)
    binding = Binding(env.script, chat)
  replies = np.unique(np.concatenate(episodes.turns.observation), axis=0)
  replies = np.random.default_rng(0).permutation(replies)[:_MAX_TEXTS]

  @jax.jit(compiler_options=QUICK)
  def write(*phrases: jax.Array) -> list[Any]:
    writers = (binding.prefix, binding.opening, binding.observation)
    return [jax.vmap(f)(x) for f, x in zip(writers, phrases, strict=True)]

  spans = write(episodes.task, episodes.opening, replies)
  prefixes, openings, observations = (
    [ids[:length].tolist() for ids, length in zip(*span, strict=True)]
    for span in jax.device_get(spans)
  )

  def compare(text: str, written: list[int], wanted: list[int]) -> None:
    _require(
      written == wanted,
      f"The tokens written for {text!r} are not those of the tokenizer {which}. In "
      "the templates, put a space before each slot and between repeated items.",
    )

  for i, (prefix, opening) in enumerate(zip(prefixes, openings, strict=True)):
    text = env.text(episodes.task[i]) + env.text(episodes.opening[i])
    whole = chat.head + env.script.preface() + text + chat.close
    compare(text, prefix + opening, vocabulary.encode_start(whole))
  for phrases, written in zip(replies, observations, strict=True):
    text = env.text(phrases)
    wanted = vocabulary.encode(chat.joint + text + chat.close, markup=True)
    _require(
      len(wanted) - len(chat.end_of_turn) <= binding.observation_size,
      f"The reply {text!r} overflows the room kept for the longest declared reply. "
      "Do not answer with the task or the opening; list its template in replies too.",
    )
    compare(text, chat.end_of_turn + written, wanted)
