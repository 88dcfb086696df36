"""A grammar compiled to a token automaton, which constrains sampling."""

import collections
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.errors import UsageError
from arl_jax.text.grammar import Grammar
from arl_jax.text.templates import Choice, Repeat, Slot

MAX_EDGES = 2_000_000
"""The most entries that an automaton's table may have."""

START, ACCEPT = 0, 1

# A place in the grammar, and the legality flags that the path to it relied on.
_Item = tuple[int, frozenset[int]]


class Automaton:
  """Accepts each command in its canonical tokens, followed by the end of the turn.

  Attributes:
    tokens: `[states, edges]` int32, the token on each edge; -1 where there is none.
    targets: `[states, edges]` int32, the state that each edge leads to.
    longest: The most tokens on a path from `START` to `ACCEPT`.
  """

  def __init__(
    self,
    grammar: Grammar,
    encode: Callable[[str], Sequence[int]],
    lead: str,
    end_of_turn: Sequence[int],
  ):
    """Builds the tables. `lead` is text that the chat template puts before a reply."""
    paths = _Paths(grammar, encode)
    end = paths.node()
    for name, template in grammar.commands.items():
      paths.connect(template, lead, "", START, end, name, name)
    paths.chain(end_of_turn, end, ACCEPT, frozenset())

    states = [frozenset({(node, frozenset[int]())}) for node in (START, ACCEPT)]
    numbers = {state: i for i, state in enumerate(states)}
    edges: list[list[tuple[int, int]]] = []
    clauses: list[tuple[int, int, frozenset[int]]] = []
    width = 1
    for state in states:  # Subset construction; the list grows as states are found.
      edges.append([])
      for token, items in sorted(paths.moves(state).items()):
        needs = {flags for _, flags in items}
        clauses += [(len(edges) - 1, len(edges[-1]), flags) for flags in needs]
        # Flags that every path relied on are known to hold once the edge is taken.
        settled = frozenset.intersection(*needs)
        target = frozenset((node, flags - settled) for node, flags in items)
        if any(node == ACCEPT for node, _ in target):
          target = states[ACCEPT]  # Also where several commands have the same text.
        if target not in numbers:
          numbers[target] = len(states)
          states.append(target)
        edges[-1].append((token, numbers[target]))
      width = max(width, len(edges[-1]))
      _check_size(len(states) * width)

    table = np.array([row + [(-1, ACCEPT)] * (width - len(row)) for row in edges])
    self.tokens, self.targets = table.astype(np.int32).transpose(2, 0, 1)
    self._clause_edges = np.array([state * width + edge for state, edge, _ in clauses])
    most = max(len(flags) for _, _, flags in clauses)
    self._clause_flags = np.array(
      [sorted(flags) + [-1] * (most - len(flags)) for _, _, flags in clauses]
    )
    self.longest, front = 0, np.array([START])
    while (front != ACCEPT).any():
      self.longest, front = self.longest + 1, np.unique(self.targets[front])

  def open_edges(self, legal_flags: jax.Array) -> jax.Array:
    """`[states, edges]` bool: the edges that lead on to a legal command."""
    holds = jnp.append(legal_flags, True)[self._clause_flags].all(-1)
    count = jnp.zeros(self.tokens.size, jnp.int32).at[self._clause_edges].add(holds)
    return count.reshape(self.tokens.shape) > 0


class _Paths:
  """The nondeterministic automaton: a chain of tokens for each phrase."""

  def __init__(self, grammar: Grammar, encode: Callable[[str], Sequence[int]]):
    self._grammar, self._encode = grammar, encode
    self._edges = collections.defaultdict[int, list[tuple[int, _Item]]](list)
    self._nodes = itertools.count(ACCEPT + 1)

  def node(self) -> int:
    node = next(self._nodes)
    _check_size(node)
    return node

  def chain(
    self, tokens: Sequence[int], start: int, end: int, flags: frozenset[int]
  ) -> None:
    for i, token in enumerate(tokens, 1):
      target = end if i == len(tokens) else self.node()
      self._edges[start].append((token, (target, flags)))
      start = target

  def connect(
    self,
    slot: Slot,
    lead: str,
    tail: str,
    start: int,
    end: int,
    command: str,
    name: str,
  ) -> None:
    own = self._grammar.flags[command, None]
    if isinstance(slot, Choice):
      for flag, option in enumerate(slot.options, self._grammar.flags[command, name]):
        tokens = self._encode(lead + option + tail)
        self.chain(tokens, start, end, frozenset({own, flag}))
    elif isinstance(slot, Repeat):
      for count in range(1, slot.most + 1):
        if count >= slot.least:
          borders = slot.borders(lead, tail, count == 1, True)
          self.connect(slot.item, *borders, start, end, command, name)
        if count < slot.most:
          borders, target = slot.borders(lead, tail, count == 1, False), self.node()
          self.connect(slot.item, *borders, start, target, command, name)
          start = target
    else:
      parts = list(slot.parts(lead, tail))
      for i, part in enumerate(parts, 1):
        target = end if i == len(parts) else self.node()
        if isinstance(part, str):
          self.chain(self._encode(part), start, target, frozenset({own}))
        else:
          borders = part.lead, part.tail
          self.connect(part.slot, *borders, start, target, command, part.name)
        start = target

  def moves(self, state: frozenset[_Item]) -> dict[int, set[_Item]]:
    moves = collections.defaultdict(set)
    for node, relied_on in state:
      for token, (target, flags) in self._edges[node]:
        moves[token].add((target, relied_on | flags))
    return moves


def _check_size(size: int) -> None:
  if size > MAX_EDGES:
    raise UsageError(
      f"The commands need a constraint table of over {MAX_EDGES:,} entries. Use "
      "smaller slots or fewer repeats, or --agent.commands=free."
    )
