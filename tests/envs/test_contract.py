"""`check_env` passes every environment here, and rejects a broken one of each sort."""

import random

import fake_tokenizers
import jax
import jax.numpy as jnp
import pytest
import resources

from arl_jax import envs
from arl_jax.envs import Integer, Outcome, Template, TextEnv, Words
from arl_jax.testing import ContractError, check_env
from arl_jax.text import tokenizers
from arl_jax.text.binding import Binding
from arl_jax.text.chat import Chat
from arl_jax.text.vocabulary import Vocabulary

QUICK = "guess", "calculator", "tictactoe"


@pytest.mark.parametrize(
  "name",
  [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in envs.names()],
)
def test_registered_environments_keep_the_contract(name):
  check_env(name, tokenizers=[fake_tokenizers.llama3()])


@pytest.mark.parametrize("source", [*fake_tokenizers.FAMILIES, "SMOLLM2", "GPT2"])
def test_registered_environments_bind(source):
  if source in fake_tokenizers.FAMILIES:
    tokenizer = fake_tokenizers.FAMILIES[source]()
  else:
    tokenizer = tokenizers.load(resources.hub(getattr(resources, source)))
  chat = Chat(Vocabulary(tokenizer))
  for name in envs.names():
    env = envs.make(name)
    binding = Binding(env.script, chat)  # This compares sentences with the tokenizer.
    rules = chat.vocabulary.encode_start(chat.head + env.script.preface())
    assert binding.prefix_size > len(rules), name


@pytest.mark.slow
@pytest.mark.parametrize("name", envs.names())
def test_contract_under_real_tokenizers(name):
  check_env(
    name, tokenizers=list(map(resources.hub, [resources.SMOLLM2, resources.GPT2]))
  )


def test_the_guides_example(monkeypatch):
  monkeypatch.syspath_prepend(resources.ROOT / "envs")
  check_env("coins:Coins")
  source = (resources.ROOT / "envs/coins.py").read_text()
  guide = (resources.ROOT / "envs/writing.md").read_text()
  assert source[source.index("from typing") :] in guide


def test_the_guides_gymnax_example():
  guide, names = (resources.ROOT / "envs/writing.md").read_text(), {}
  exec(guide.split("## From gymnax")[1].split("```")[1].removeprefix("python"), names)
  check_env(names["cartpole"]())


class Sound(TextEnv):
  """Keeps the contract, until a subclass or a keyword replaces some part."""

  def __init__(self, **changes):
    declaration = {
      "instructions": "Say yes.",
      "task": "This sentence is a good deal longer than any of the replies.",
      "replies": {"n": Template("It is {n}.", n=Integer(0, 99))},
      "commands": {"yes": "yes", "no": "no"},
      "max_turns": 3,
    }
    super().__init__(**declaration | changes)

  def start(self, key, params):
    return jax.random.bits(key, (), jnp.uint8).astype(jnp.int32) % 100, {}

  def act(self, key, world, command, params):
    outcome = Outcome(world, self.say("n", n=world), success=command.chosen["yes"])
    return outcome._replace(**self.spoil(world))

  def spoil(self, world):
    return {}

  def step_env(self, key, state, action, params):
    return self.spoil_step(state, *super().step_env(key, state, action, params))

  def spoil_step(self, before, *result):
    return result


class Keyed(Sound):
  """Has an opening, a split, and a key and Python numbers in its world."""

  def start(self, key, params):
    return {"key": key, "seat": 0, "mass": 0.5}, {}

  def begin(self, key, world, params):
    return world | {"seat": 1}, {"seat": 1}

  def act(self, key, world, command, params):
    return Outcome(world, self.say("n", n=0), failure=1, valid=1, reward={"a": 1})


def test_an_unusual_but_sound_environment_passes():
  check_env(Keyed(opening=Template("Seat {seat}.", seat=Integer(0, 1)), test_share=0.5))


def broken(declaration=None, **methods):
  return lambda: type("Broken", (Sound,), methods)(**declaration or {})


def revive(self, before, reply, state, *rest):
  return reply, state.replace(time=state.time + 1), *rest


def pay_always(self, before, reply, state, reward, *rest):
  return reply, state, reward + (before.ending != 0), *rest


def accept_anything(self, before, *result):
  return *result[:4], result[4] | {"valid": jnp.array(True)}


def relabel(self, key, params):
  """Uses the same worlds in both splits, under hashes of the side asked for."""
  task, state = Sound.reset_env(self, key, params)
  side = jnp.where(params.test, jnp.uint32(0), jnp.uint32(2**32 - 1))
  return task, state.replace(task=side, world=state.world % 2)


SPLIT = {"test_share": 0.5}
BROKEN = {
  "step_env fails under jit": broken(spoil=lambda _, w: {"success": bool(w > 3)}),
  "reset fails under jit": broken(__hash__=None),
  "fails under jit, vmap and scan": broken(
    start=lambda _, k, p: (
      jax.pure_callback(lambda k: 1, jnp.int32(0), jax.random.bits(k)),
      {},
    )
  ),
  "world changed": broken(spoil=lambda _, w: {"world": w / 2}),
  "shape or dtype of the reward": broken(spoil=lambda _, w: {"reward": jnp.ones(2)}),
  "same key gave two": broken(spoil=lambda _, w: {"reward": random.random()}),
  "does not stay finished": broken(spoil_step=revive),
  "still gets a reward": broken(spoil_step=pay_always),
  "Arbitrary bytes": broken(spoil_step=accept_anything),
  "not always finite": broken(spoil=lambda _, w: {"reward": 1 / (w % 2)}),
  "out of range": broken(spoil=lambda env, w: {"observation": env.say("n", n=w + 50)}),
  "overflows": broken(spoil=lambda env, w: {"observation": env.say("task")}),
  "does not parse back": broken(
    {"commands": {"yes": Template("{a} key", a=Words("red", "red key"))}}
  ),
  "legal is not well-formed": broken(legal=lambda _, w, p: {"yes": jnp.ones(3, bool)}),
  "split cannot be reached": broken(SPLIT, start=lambda _, k, p: (1, {})),
  "both the train and test": broken(SPLIT, reset_env=relabel),
  "does not bind": broken(
    {"replies": {"n": Template("It is {n}.", n=Integer(0, 99)), "x": "<|end|>"}}
  ),
}


@pytest.mark.parametrize("reason", BROKEN)
def test_rejects(reason):
  with pytest.raises(ContractError, match=reason):
    check_env(BROKEN[reason]())


def test_rejects_tokens_that_differ_only_for_values_met_in_play():
  rare = Words("p", *(f"w{i}" for i in range(500)))

  class Tight(Sound):
    def act(self, key, world, command, params):
      return Outcome(world, self.say("n", a=0, b=0))

  env = Tight(replies={"n": Template("{a}{b}", a=Words("u"), b=rare)})
  with pytest.raises(ContractError, match="not those of the tokenizer"):
    check_env(env, tokenizers=[fake_tokenizers.chatml()])
