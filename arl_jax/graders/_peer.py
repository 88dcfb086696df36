"""The script that both sandboxes of `python_tests` run: the judge and the solution.

They exchange lines of JSON. Plain values are copied. Any other object stays in its
process, and the other side gets a `Remote` proxy. Only the judge's side is trusted.
"""

import builtins
import collections
import importlib
import json
import operator
import os
import reprlib
import sys
import types
from collections.abc import Callable
from typing import Any

_SEQUENCES: dict[str, Any] = {
  x.__name__: x for x in (list, tuple, set, frozenset, collections.deque)
}
_MAPPINGS: dict[str, Any] = {
  x.__name__: x for x in (collections.Counter, collections.OrderedDict, dict)
}
_TYPES: dict[str, Any] = {
  x.__name__: x for x in (bool, int, float, complex, str, bytes, type(None))
}
_TYPES |= _SEQUENCES | _MAPPINGS
_FROM_TEXT = {
  "decimal.Decimal": "",
  "fractions.Fraction": "",
  "datetime.date": "fromisoformat",
  "datetime.time": "fromisoformat",
  "datetime.datetime": "fromisoformat",
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
  x.__name__: x  # type: ignore[misc]
  for x in (getattr, setattr, iter, next, len, str, repr, bool, int, float)
}
_ARITHMETIC = ("add", "sub", "mul", "truediv")
_OPERATIONS |= {
  name: getattr(operator, name)
  for name in ("call", "getitem", "setitem", "neg", *_ARITHMETIC)
}


class Remote:
  """A proxy for an object in the other process. It equals only itself."""

  def __init__(self, peer: "Peer", number: int) -> None:
    vars(self).update(_peer=peer, _number=number)

  def __getattr__(self, name: str) -> Any:
    if name.startswith("__"):
      raise AttributeError(name)
    return self._peer.ask("getattr", self, name)


def _forward(name: str) -> Callable[..., Any]:
  def forwarded(self: Remote, /, *args: Any, **kwargs: Any) -> Any:
    # In `abs(f(x) - expected) < 1e-6`, the solution must not decide the difference.
    if name in _ARITHMETIC and not isinstance(args[0], Remote):
      return NotImplemented
    return self._peer.ask(name, self, *args, **kwargs)

  return forwarded


for _name in _OPERATIONS.keys() - {"getattr"}:
  setattr(Remote, f"__{_name}__", _forward(_name))


class Peer:
  """One end of the RPC channel. The other end may request only `operations`."""

  def __init__(self, operations: dict[str, Callable[..., Any]]) -> None:
    self.operations = operations
    self.returned: list[Any] = []
    self.objects: dict[int, Any] = {}
    self.numbers: dict[int, int] = {}
    self.remotes: dict[int, Remote] = {}
    self.input, self.output = open(os.dup(0)), open(os.dup(1), "w")  # noqa: SIM115
    for fd in range(3):
      os.dup2(os.open(os.devnull, os.O_RDWR), fd)

  def send(self, message: Any) -> None:
    print(json.dumps(message), file=self.output, flush=True)

  def receive(self) -> Any:
    return json.loads(self.input.readline())

  def encode(self, x: Any) -> Any:
    kind = type(x)
    if x is None or isinstance(x, bool | float | str):
      return x
    if isinstance(x, int):
      return x if x.bit_length() < 64 else ["int", hex(x)]
    if isinstance(x, bytes | bytearray):
      return ["bytes" if isinstance(x, bytes) else "bytearray", x.hex()]
    if isinstance(x, complex):
      return ["complex", [x.real, x.imag]]
    if isinstance(x, range):
      return ["range", [x.start, x.stop, x.step]]
    if isinstance(x, Remote):
      return ["yours", x._number]
    if isinstance(x, type) and any(x is known for known in _TYPES.values()):
      return ["type", x.__name__]
    for name, base in _SEQUENCES.items():
      if isinstance(x, base):
        return [name, [self.encode(item) for item in x]]
    for name, base in _MAPPINGS.items():
      if isinstance(x, base):
        return [name, [[self.encode(k), self.encode(v)] for k, v in x.items()]]
    if (name := f"{kind.__module__}.{kind.__name__}") in _FROM_TEXT:
      return [name, str(x)]
    if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
      return self.encode(x.tolist())
    number = self.numbers.setdefault(id(x), len(self.numbers))
    self.objects[number] = x
    return ["mine", number]

  def decode(self, x: Any) -> Any:
    if not isinstance(x, list):
      return x
    kind, data = x
    if kind in _SEQUENCES:
      return _SEQUENCES[kind](map(self.decode, data))
    if kind in _MAPPINGS:
      return _MAPPINGS[kind]({self.decode(k): self.decode(v) for k, v in data})
    if kind in _FROM_TEXT:
      module, name = kind.split(".")
      make = getattr(importlib.import_module(module), name)
      return getattr(make, _FROM_TEXT[kind], make)(data)
    makers: dict[str, Callable[[Any], Any]] = {
      "int": lambda text: int(text, 16),
      "bytes": bytes.fromhex,
      "bytearray": bytearray.fromhex,
      "complex": lambda parts: complex(*parts),
      "range": lambda parts: range(*parts),
      "type": _TYPES.__getitem__,
      "yours": self.objects.__getitem__,
      "mine": lambda number: self.remotes.setdefault(number, Remote(self, number)),
    }
    return makers[kind](data)

  def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an operation on the other side, and serves its callbacks meanwhile."""
    self.send(["ask", operation, self.encode((args, kwargs))])
    try:
      while (reply := self.receive())[0] == "ask":
        self.answer(*reply[1:])
      kind, value, changed = reply[0], self.decode(reply[1]), self.decode(reply[2])
      if changed:
        _update((args, kwargs), changed)
      error = _error(value[0], value[1], operation) if kind == "raised" else None
    except Exception:
      os._exit(1)  # A test that expects an exception must not pass on this error.
    if error:
      raise error
    if operation == "call":
      self.returned = [value]
    return value

  def answer(self, operation: str, before: Any) -> None:
    args, kwargs = self.decode(before)
    sent = self.encode((args, kwargs))
    try:
      reply = ["value", self.encode(self.operations[operation](*args, **kwargs))]
    except Exception as error:
      base = next(x for x in type(error).__mro__ if x.__module__ == "builtins")
      reply = ["raised", self.encode((base.__name__, str(error)[:300]))]
    after = self.encode((args, kwargs))
    self.send([*reply, None if after == sent else after])


def _error(name: str, message: str, operation: str) -> Exception:
  kind = getattr(builtins, name)
  # From a call, StopIteration would end `all(map(f, cases))` early, as a success.
  if not issubclass(kind, Exception) or (kind is StopIteration and operation != "next"):
    kind = RuntimeError
  error = kind.__new__(kind)
  error.args = (str(message),)
  return error


def _update(old: Any, new: Any) -> Any:
  """Applies to `old`, in place, the changes that the other side made to its copy."""
  if type(old) is not type(new):
    return new
  if isinstance(old, list | tuple):
    items = [*map(_update, old, new), *new[len(old) :]]
    if isinstance(old, tuple):
      return tuple(items)
    old[:] = items
  elif isinstance(old, dict):
    entries = {key: _update(old.get(key), value) for key, value in new.items()}
    old.clear()
    for key, value in entries.items():
      old[key] = value
  elif isinstance(old, set | bytearray | collections.deque):
    old.__init__(new)  # type: ignore[misc]
  else:
    return new
  return old


def solve() -> None:
  """Runs the solution, and serves the judge's operations on its objects."""
  module = sys.modules["solution"] = types.ModuleType("solution")

  def load(code: str, names: list[str]) -> dict[str, Any]:
    exec(compile(code, "solution", "exec"), vars(module))
    return {name: vars(module)[name] for name in names if name in vars(module)}

  peer = Peer(_OPERATIONS | {"load": load})
  while True:
    peer.answer(*peer.receive()[1:])


def judge() -> None:
  """Loads the solution, then runs each test that it receives and sends the result."""
  peer = Peer({"call": operator.call})
  job, scope = peer.receive(), {"__name__": "tests"}

  def prepare() -> None:
    found = peer.ask("load", job["code"], job["names"])
    theirs = {name: found[name] for name in job["names"] if name in found}
    scope.update({name: importlib.import_module(name) for name in job["modules"]})
    scope.update(theirs)
    exec(job["setup"], scope)
    for name in job["required"]:
      if name not in theirs:
        raise NameError(f"name {name!r} is not defined")
      scope[name] = theirs[name]

  def verdict(work: Callable[..., None], *args: Any) -> None:
    peer.returned, fault = [], ""
    try:
      work(*args)
    except Exception as error:
      fault = f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ")
      if isinstance(error, AssertionError) and peer.returned:
        fault = f"got {_ShortRepr().repr(peer.returned[0])}"
    peer.send({"fault": fault})

  verdict(prepare)
  while True:
    test = peer.receive()
    if "random" in test + job["setup"]:
      importlib.import_module("random").seed(0)
    verdict(exec, test, dict(scope))


class _ShortRepr(reprlib.Repr):
  def repr_Remote(self, x: Remote, level: int) -> str:
    return "<object>"

  def repr_int(self, x: int, level: int) -> str:
    return super().repr_int(x, level) if x.bit_length() < 4000 else "<huge int>"


if __name__ == "__main__":
  {"judge": judge, "solve": solve}[sys.argv[1]]()
