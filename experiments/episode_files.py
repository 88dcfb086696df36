"""Example files for the offline stages, made from won and lost episodes.

A script plays at random, and the environment's rules give every label. No person's
preferences are in them.
"""

import collections
import json
import pathlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from arl_jax import envs
from arl_jax.envs import scripted
from arl_jax.envs.last_word import LastWord
from arl_jax.envs.scripted import Played
from arl_jax.run.commands import episode_export

_EPISODES = 12_000
_MOST_LINES = 1200

Record = dict[str, Any]


def write(folder: pathlib.Path) -> None:
  """Writes chats, pairs, wide_pairs, labelled and turns, as JSON Lines."""
  rng, key = random.Random(0), jax.random.key(0)
  last_word, guess = LastWord(), envs.make("guess")
  # The player says one of the four words, so a lost episode is a near miss.
  words = scripted.play(
    last_word, lambda seen, _: rng.choice(seen[0].split()[-4:]), key, _EPISODES
  )
  digits = scripted.play(guess, lambda *_: rng.choice("123456789"), key, _MOST_LINES)
  pairs = list(_pairs(last_word, words))
  # A reward model must see every kind of wrong reply, or RL finds those it has not.
  options, dice = sorted({x.said[0] for x in words}), random.Random(1)
  wide = scripted.play(last_word, lambda *_: dice.choice(options), key, _EPISODES)
  files: dict[str, Iterable[Record]] = {
    "pairs": pairs,
    "wide_pairs": _pairs(last_word, wide),
    "chats": ({"messages": x["prompt"] + x["chosen"]} for x in pairs),
    # One response to each prompt, so that no held-out prompt is trained on.
    "labelled": (
      {"prompt": x["prompt"], "completion": x[side], "label": side == "chosen"}
      for x in pairs
      for side in [rng.choice(["chosen", "rejected"])]
    ),
    "turns": ({"messages": _messages(guess, x), "labels": _fits(x)} for x in digits),
  }
  folder.mkdir(parents=True, exist_ok=True)
  for name, records in files.items():
    lines = [json.dumps(record) + "\n" for record in records]
    (folder / f"{name}.jsonl").write_text("".join(lines[:_MOST_LINES]))


def _pairs(env: envs.TextEnv, episodes: Iterable[Played]) -> Iterator[Record]:
  """A won and a lost episode of each task that has both."""
  by_task: dict[int, dict[bool, Played]] = collections.defaultdict(dict)
  for played in episodes:
    by_task[played.task][played.success] = played
  for sides in by_task.values():
    if len(sides) == 2:
      won, lost = (_messages(env, sides[success]) for success in (True, False))
      yield {"prompt": won[:1], "chosen": won[1:], "rejected": lost[1:]}


def _messages(env: envs.TextEnv, played: Played) -> list[Record]:
  asked = [env.script.preface() + played.seen[0], *played.seen[1:]]
  return episode_export.messages(zip(asked, played.said, strict=True))


def _fits(played: Played) -> list[bool]:
  """For each guess, whether the hints before it left it possible."""
  hints = list(zip(played.seen[1:], played.said, strict=False))
  return [
    all(x > old if hint == "Higher." else x < old for hint, old in hints[:turn])
    for turn, x in enumerate(played.said)
  ]
