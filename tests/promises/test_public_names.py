"""The public names, arguments and flags are those of `public.txt`.

A program that was written against a release must keep working, so that file may only
gain lines, and a line may only gain optional arguments. To write it anew:

  python tests/promises/test_public_names.py
"""

import enum
import importlib
import inspect
import pathlib

import arl_jax
from arl_jax.config import flags, sources
from arl_jax.config.methods import METHODS
from arl_jax.config.root import FIELDS
from arl_jax.envs import registry
from arl_jax.run import cli

PINNED = pathlib.Path(__file__).with_name("public.txt")
# Users make these and hand them on. Their methods are for the library.
OPAQUE = {
  *("Architecture", "Config", "Decoder", "Gymnax", "Integer", "Options", "Repeat"),
  "Template",
}
TRAINER = "close", "init", "inputs", "layout", "policy", "rollout", "step", "update"


def call(function):
  """Its arguments, with `=` after each optional one."""
  bare = [
    x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else ...)
    for x in inspect.signature(function).parameters.values()
  ]
  return str(inspect.Signature(bare)).replace("Ellipsis", "")


def described(name, thing):
  if isinstance(thing, enum.EnumType):
    yield from (f"{name}.{x.name} = {x.value}" for x in thing)
  elif isinstance(thing, type):
    yield name if issubclass(thing, Exception) else name + call(thing)
    for member, x in ({} if thing.__name__ in OPAQUE else vars(thing)).items():
      if member[0] != "_" and (inspect.isfunction(x) or isinstance(x, property)):
        yield from described(f"{name}.{member}", x)
  else:
    yield name + call(thing) if inspect.isfunction(thing) else name


def surface():
  for path in ["arl_jax", *(f"arl_jax.{x}" for x in arl_jax._MODULES)]:
    module = importlib.import_module(path)
    for name in module.__all__:
      yield from described(f"{path}.{name}", getattr(module, name))
  for name in "quickstart", "hosted_guess":
    trainer = arl_jax.build(arl_jax.load_config(name))
    yield from (f"build({name}).{x}" for x in TRAINER if hasattr(trainer, x))
  yield from (f"command {x}" for x in cli._COMMANDS)
  yield from (f"flag --{x}" for x in [*flags.TEXTS, *flags.SWITCHES])
  for name, field in FIELDS.items():
    yield f"flag --{name}"
    yield from (f"flag --{name}={x}" for x in field.metadata["choices"] or ())
  yield from (f"flag --algo.name={x}" for x in METHODS)
  yield from (f"preset {x}" for x in sources.presets())
  for name in [*registry.names(hosted=False), *registry.names(hosted=True)]:
    versioned, factory = registry.resolve(name)
    if factory.__module__.startswith("arl_jax."):
      yield f"environment {versioned}{call(factory)}"


def test_the_public_surface_is_the_pinned_one():
  assert set(surface()) == set(PINNED.read_text().splitlines())


if __name__ == "__main__":
  PINNED.write_text("".join(f"{x}\n" for x in sorted(set(surface()))))
