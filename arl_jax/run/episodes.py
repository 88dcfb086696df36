"""Sampled episodes, for storing and for reading."""

import itertools
import textwrap
from typing import Any

import jax
import numpy as np

from arl_jax.run.sources import FORMAT_VERSION
from arl_jax.text.chat import Chat
from arl_jax.trajectory import Ending, Source, Trajectory

_TOKEN_FIELDS = ("ids", "source", "turn", "log_prob", "version")
_SAID = (Source.SAMPLED, Source.FORCED, Source.SEARCH)
_UNWRITTEN: dict[Any, str] = {Source.IMAGE: "[image]", Source.LATENT: "[latents]"}


def first_group(trajectory: Trajectory) -> Trajectory:
  """The first prefix, with its rows and episodes."""
  groups = len(trajectory.prefixes.length)
  return jax.tree.map(lambda x: x[: len(x) // groups], trajectory)


def as_records(trajectory: Trajectory, step: int, chat: Chat) -> list[dict[str, Any]]:
  """One JSON object for each episode, with its exact tokens."""
  prefix_of = np.asarray(trajectory.row_prefix)
  trajectory = jax.device_get(trajectory)
  prefixes, rows, turns = trajectory.prefixes, trajectory.rows, trajectory.turns

  def context(row: int) -> dict[str, Any]:
    prefix = prefixes.ids[prefix_of[row], : prefixes.length[prefix_of[row]]].tolist()
    tokens = {
      name: getattr(rows.tokens, name)[row, : rows.length[row]].tolist()
      for name in _TOKEN_FIELDS
    }
    text = chat.vocabulary.decode(prefix + tokens["ids"])
    return {"prefix": prefix, **tokens, "text": text}

  def turn(episode: int, number: int) -> dict[str, Any]:
    given = {name: x for name, x in vars(turns).items() if x is not None}
    return jax.tree.map(lambda x: x[episode, number].item(), given)

  records = []
  for i in range(len(trajectory.episodes.group)):
    facts = {
      name: x[i].tolist()
      for name, x in vars(trajectory.episodes).items()
      if x is not None
    }
    played = [turn(i, number) for number in range(facts["turns"])]
    records.append(
      {"format_version": FORMAT_VERSION, "step": step}
      | facts
      | {
        "ending": Ending(facts["ending"]).name.lower(),
        "success": facts["ending"] == Ending.SUCCESS,
        "return": sum(sum(turn["rewards"].values()) for turn in played),
        "turns": played,
        "contexts": [
          context(row)
          for row in np.flatnonzero((rows.episode == i) & (rows.length > 0)).tolist()
        ],
      }
    )
  return records


def transcript(record: dict[str, Any], chat: Chat) -> str:
  """An episode as a conversation, without the chat template's framing."""
  decode = chat.vocabulary.decode
  ending = record["ending"].replace("_", " ")
  lines = [
    f"Step {record['step']}, one episode: {ending}, return {record['return']:.2f}"
  ]
  for number, context in enumerate(record["contexts"]):
    sources = [Source.OBSERVATION] * len(context["prefix"]) + context["source"]
    tokens = zip(sources, context["prefix"] + context["ids"], strict=True)
    runs = itertools.groupby(tokens, key=lambda pair: pair[0] in _SAID)
    for place, (said, run) in enumerate(runs):
      text = "".join(
        _UNWRITTEN.get(source) or decode([token for _, token in part])
        for source, part in itertools.groupby(run, key=_kind)
      )
      if said:
        text = text.removesuffix(decode(chat.end_of_turn))
      else:
        text = text.removeprefix(chat.head).removeprefix(decode(chat.between))
        text = text.removesuffix(chat.close)
      if number and not place:  # The task and the kept turns have been shown.
        lines.append("        (a fresh context)")
        text = text.rpartition(decode(chat.end_of_turn + chat.between))[2]
      lines.append(speech("agent" if said else "env", text))
  return "\n".join(lines)


def speech(speaker: str, text: str) -> str:
  """One side's turn in a transcript."""
  body = textwrap.indent(_printable(text), "        | ", lambda _: True)
  return f"{speaker:>7}{body[7:] or ' |'}"


def _kind(token: tuple[int, int]) -> int | None:
  return token[0] if token[0] in _UNWRITTEN else None


def _printable(text: str) -> str:
  """Escapes control characters, so that a model's text cannot drive the terminal."""
  return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)
