"""Sampled episodes as records: how they are made, read back and shown."""

import functools
import json
import math
import pathlib
import textwrap
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from arl_jax.errors import UsageError
from arl_jax.policy.config import AgentConfig
from arl_jax.run.configuration.sources import FORMAT_VERSION
from arl_jax.run.storage import conversation, episode_format
from arl_jax.run.storage.folder import RunFolder
from arl_jax.text.chat import Chat
from arl_jax.trajectory import Ending, Source, Support, Trajectory

EPISODES = "episodes"
MAX_LINE_BYTES = 2**28

Record = dict[str, Any]

_TOKEN_FIELDS = ("ids", "source", "turn", "log_prob", "version")
_PLAIN_AGENT = AgentConfig()


def first_group(trajectory: Trajectory) -> Trajectory:
  """The first prefix, with its rows and episodes."""
  groups = len(trajectory.prefixes.length)
  return jax.tree.map(lambda x: x[: len(x) // groups], trajectory)


def as_records(
  trajectory: Trajectory, step: int, chat: Chat, agent: AgentConfig = _PLAIN_AGENT
) -> list[Record]:
  """One JSON object for each episode, with its exact tokens.

  `agent` tells a turn's command from its thought.
  """
  prefix_of = np.asarray(trajectory.row_prefix)
  trajectory = jax.device_get(trajectory)
  prefixes, rows, turns = trajectory.prefixes, trajectory.rows, trajectory.turns

  def context(row: int) -> Record:
    prefix = prefixes.ids[prefix_of[row], : prefixes.length[prefix_of[row]]].tolist()
    written = row, slice(rows.length[row])
    tokens = {x: getattr(rows.tokens, x)[written].tolist() for x in _TOKEN_FIELDS}
    text = chat.vocabulary.decode(prefix + tokens["ids"])
    record = {"prefix": prefix, **tokens, "text": text}
    if trajectory.trace is not None:
      record["trace"] = {
        name: [y if math.isfinite(y) else None for y in x[written].tolist()]
        for name, x in trajectory.trace.items()
      }
    return record

  def turn(episode: int, number: int) -> Record:
    given = {name: x for name, x in vars(turns).items() if x is not None}
    return jax.tree.map(lambda x: x[episode, number].item(), given)

  def texts(exchange: conversation.Exchange, row: int) -> Record:
    free = rows.tokens.allowed.support[row, exchange.start] == Support.ANY_BUT_STOP
    thinks = bool(agent.thought_tokens and free)
    if thinks and agent.thinks == "asked":  # A free command may begin so as well.
      thinks = agent.thought_end in exchange.action
    told = {
      "observation": exchange.observation,
      "action": exchange.action,
      "command": conversation.command(exchange.ids, chat, agent, thinks=thinks),
    }
    if rows.tokens.pixels is None:
      return told
    before = row, slice(exchange.start)
    shown = rows.tokens.source[before] == Source.IMAGE
    return told | {"image": zlib.crc32(rows.tokens.pixels[before][shown].tobytes())}

  records = []
  for i in range(len(trajectory.episodes.group)):
    facts: Record = {
      name: _given(x, i) if isinstance(x, dict) else x[i].tolist()
      for name, x in vars(trajectory.episodes).items()
      if x is not None
    }
    own = np.flatnonzero((rows.episode == i) & (rows.length > 0)).tolist()
    contexts = [context(row) for row in own]
    exchanges = conversation.exchanges(contexts, chat)
    played = [
      texts(x, own[x.context]) | turn(i, number)
      for number, x in zip(range(facts["turns"]), exchanges, strict=False)
    ]
    records.append(
      {"format_version": FORMAT_VERSION, "step": step}
      | facts
      | {
        "ending": Ending(facts["ending"]).name.lower(),
        "success": facts["ending"] == Ending.SUCCESS,
        "return": sum(sum(turn["rewards"].values()) for turn in played),
        "turns": played,
        "contexts": contexts,
      }
    )
  return records


def files(folder: RunFolder, *, required: bool = False) -> list[pathlib.Path]:
  """A run's files of episodes, one for each stored step, in order."""
  paths = [x for x in (folder.local / EPISODES).glob("*.jsonl") if x.stem.isdecimal()]
  if required and not any(x.stat().st_size for x in paths if x.is_file()):
    raise UsageError(
      f"{folder} has no stored episodes. A run stores some if it plays an environment "
      "and --train.episodes_every is above 0."
    )
  return sorted(paths, key=lambda x: int(x.stem))


def name_of(folder: RunFolder, path: pathlib.Path) -> str:
  """One of `files`, as the user knows it."""
  return f"{folder}/{EPISODES}/{path.name}"


def read(folder: RunFolder) -> Iterator[Record]:
  """All of a run's stored episodes, in the order of their steps.

  Raises:
    UsageError: A line is damaged, over `MAX_LINE_BYTES`, or of another format.
  """
  for path in files(folder):
    yield from read_file(folder, path)


def read_file(folder: RunFolder, path: pathlib.Path) -> Iterator[Record]:
  """`read`, for one of `files`."""
  name = name_of(folder, path)
  try:
    with path.open("rb") as file:
      lines = iter(functools.partial(file.readline, MAX_LINE_BYTES + 1), b"")
      for number, line in enumerate(lines, 1):
        yield _parsed(line, f"{name}, line {number}")
  except OSError as error:
    raise UsageError(f"Cannot read {name}: {error.strerror}. Check it.") from None


def transcript(record: Record, chat: Chat) -> str:
  """An episode as a conversation, without the chat template's framing."""
  ending = record["ending"].replace("_", " ")
  lines = [
    f"Step {record['step']}, one episode: {ending}, return {record['return']:.2f}"
  ]
  context = 0
  for exchange in conversation.exchanges(record["contexts"], chat):
    lines += ["        (a fresh context)"] * (exchange.context > context)
    lines += [speech("env", exchange.observation), speech("agent", exchange.action)]
    context = exchange.context
  return "\n".join(lines)


def speech(speaker: str, text: str) -> str:
  """One side's turn in a transcript."""
  body = textwrap.indent(_printable(text), "        | ", lambda _: True)
  return f"{speaker:>7}{body[7:] or ' |'}"


def _given(arrays: dict[str, Any], episode: int) -> Record:
  """An episode's part of `Episodes.given`, without the padding of actions."""
  given = {name: x[episode].tolist() for name, x in arrays.items()}
  if "proposal" in given:
    given["proposal"] = [x for x in given["proposal"] if x >= 0]
  if "moves" in given:
    given["moves"] = [[x for x in move if x >= 0] for move in given["moves"]]
  return given


def _parsed(line: bytes, where: str) -> Record:
  fix = "Restore the file, or remove that line."
  if len(line) > MAX_LINE_BYTES:
    raise UsageError(f"{where} is over {MAX_LINE_BYTES:,} bytes. {fix}")
  try:
    record = json.loads(line)
  except (ValueError, RecursionError):
    raise UsageError(f"{where} is not JSON. {fix}") from None
  version = record.get("format_version") if isinstance(record, dict) else None
  if version not in (None, FORMAT_VERSION):
    raise UsageError(
      f"{where} has format version {str(version)[:20]}; this arl_jax reads "
      f"{FORMAT_VERSION}. Upgrade arl_jax."
    )
  if damage := episode_format.damage(record):
    raise UsageError(f"{where} is no whole episode: {damage}. {fix}")
  return record


def _printable(text: str) -> str:
  """Escapes control characters, so that a model's text cannot drive the terminal."""
  return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)
