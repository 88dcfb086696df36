"""Environments by name, and the building blocks of compiled environments."""

from arl_jax.envs.base import EnvParams, Outcome, Scene, TextEnv
from arl_jax.envs.calculator import Calculator
from arl_jax.envs.countdown import Countdown
from arl_jax.envs.crafting import Crafting
from arl_jax.envs.from_gymnax import Gymnax
from arl_jax.envs.frozenlake import FrozenLake
from arl_jax.envs.guess import Guess
from arl_jax.envs.household import Household
from arl_jax.envs.lookup import Lookup
from arl_jax.envs.mastermind import Mastermind
from arl_jax.envs.recall import Recall
from arl_jax.envs.registry import make, names, register
from arl_jax.envs.relay import Relay
from arl_jax.envs.shop import Shop
from arl_jax.envs.sokoban import Sokoban
from arl_jax.envs.tally import Tally
from arl_jax.envs.tictactoe import TicTacToe
from arl_jax.suite import BUILT_IN as _HOSTED
from arl_jax.text.grammar import Command, as_bytes
from arl_jax.text.templates import Integer, Items, Repeat, Template, Words

register("calculator-v0", Calculator)
register("countdown-v0", Countdown)
register("crafting-v0", Crafting)
register("frozenlake-v0", FrozenLake)
register("guess-v0", Guess)
register("household-v0", Household)
register("lookup-v0", Lookup)
register("mastermind-v0", Mastermind)
register("recall-v0", Recall)
register("relay-v0", Relay)
register("shop-v0", Shop)
register("sokoban-v0", Sokoban)
register("tally-v0", Tally)
register("tictactoe-v0", TicTacToe)
for _name, _path in _HOSTED.items():
  register(_name, f"arl_jax.suite.{_path}")

__all__ = [
  "Command",
  "EnvParams",
  "Gymnax",
  "Integer",
  "Items",
  "Outcome",
  "Repeat",
  "Scene",
  "Template",
  "TextEnv",
  "Words",
  "as_bytes",
  "make",
  "names",
  "register",
]
