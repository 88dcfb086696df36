"""Shows where the time of a compiled step goes on a CPU, by kind of operation.

  python -m benchmarks.profile --workload=speed_turns --out=profile.json

It traces the second step. While several operations run at once, they share the time.
"""

import collections
import itertools
import pathlib
import re
import tempfile
from collections.abc import Iterable

import jax
from absl import app, logging

import arl_jax
from arl_jax.run.selftest import rates
from benchmarks import product, trainers

_INSTRUCTION = re.compile(r'^ *(?:ROOT )?%(\S+) = (?:.*op_name="([^"]*)")?', re.M)
_CONTAINER = re.compile(r"while|cond|call")

Span = tuple[float, float, str]


def kind(instruction: str, scope: str) -> str:
  """The row of the table for an HLO instruction, whose `op_name` is `scope`."""
  if not scope:
    return "operations that XLA added"
  part = "rollout" if "/rollout/" in scope else "update"
  if "/attention/" in scope:
    return f"{part}: attention"
  if "dot_general" in scope:
    return f"{part}: products with weights"
  return f"{part}: copies" if "dynamic" in instruction else f"{part}: the rest"


def shared_seconds(spans: Iterable[Span]) -> dict[str, float]:
  """The time of each kind, with every instant split among the spans that cover it."""
  changes = sorted(x for a, b, name in spans for x in [(a, 1, name), (b, -1, name)])
  running = collections.Counter[str]()
  seconds = collections.defaultdict[str, float](float)
  for (now, change, name), (then, _, _) in itertools.pairwise(changes):
    running[name] += change
    for other, count in (live := +running).items():
      seconds[other] += (then - now) * count / live.total()
  return dict(sorted(seconds.items()))


def _spans(folder: pathlib.Path, program: str) -> list[Span]:
  scopes = dict(_INSTRUCTION.findall(program))
  trace = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
  return [
    (x.start_ns / 1e9, x.end_ns / 1e9, kind(x.name, scopes[x.name]))
    for plane in trace.planes
    for line in plane.lines
    for x in line.events
    if x.name in scopes and not _CONTAINER.match(x.name)
  ]


def main(argv: list[str]) -> None:
  """Prints and writes the seconds of each kind, and the limit of the products."""
  logging.set_verbosity(logging.WARNING)
  # A cached program may carry the names of scopes from another version of the code.
  jax.config.update("jax_enable_compilation_cache", False)
  work = trainers.workload(argv)
  with tempfile.TemporaryDirectory() as folder:
    trainer = arl_jax.build(product.configured(work, folder))
    state = trainer.init(jax.random.key(0))
    step = jax.jit(trainer.step, donate_argnums=0).lower(state).compile()
    state, _ = jax.block_until_ready(step(state))
    with jax.profiler.trace(folder):
      jax.block_until_ready(step(state))
    spans = _spans(pathlib.Path(folder), step.as_text() or "")
  seconds = shared_seconds(spans)
  whole = max(x[1] for x in spans) - min(x[0] for x in spans)
  seconds |= {"in no traced operation": whole - sum(seconds.values()), "step": whole}
  flops = 4 * product.step_flops(work, trainer.policy.model)["weights"]
  seconds["products at the machine's rate"] = flops / rates.matmul(trainers.DTYPE.value)
  for name, x in seconds.items():
    print(f"{x:6.2f} s  {name}")
  trainers.write(seconds)


if __name__ == "__main__":
  app.run(main)
