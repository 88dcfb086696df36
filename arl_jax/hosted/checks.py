"""The conformance check for hosted environments."""

import pickle
import random
from collections.abc import Sequence

from arl_jax.errors import ContractError, InfrastructureError, UsageError
from arl_jax.hosted import answers
from arl_jax.hosted.base import HostedEnv, Task, closing
from arl_jax.hosted.messages import Reset, Seen

_TASKS, _TURNS = 4, 6
_GARBAGE = ("", " \n", "\0\ufffd", "{", "[]", "null", "-1e999", "'\";--", "x " * 2000)


def check(env: HostedEnv, tasks: Sequence[Task]) -> None:
  """Plays a few tasks twice each, in this process, with legal commands and garbage."""
  with closing(env):
    for seed, task in enumerate(tasks[:_TASKS]):
      try:
        copy = pickle.loads(pickle.dumps(task))
      except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ContractError(f"A task must be plain data: {error}.") from None
      if _play(env, task, seed) != _play(env, copy, seed):
        raise ContractError(
          f"Task {seed} played differently the second time. Draw all randomness from "
          "the seed that reset is given, and clear the last episode's state in reset."
        )


def _play(env: HostedEnv, task: Task, seed: int) -> list[Seen]:
  rng, seen = random.Random(seed), [_answer(env, Reset(task, seed))]
  for _ in range(min(env.max_turns, _TURNS)):
    choices = seen[-1].legal if seen[-1].legal and rng.random() < 0.5 else _GARBAGE
    seen.append(last := _answer(env, rng.choice(choices)))
    if last.terminated or last.truncated or last.unsafe:
      break
  return seen


def _answer(env: HostedEnv, request: Reset | str) -> Seen:
  try:
    return answers.answer(env, request, constrained=True)
  except UsageError as error:
    raise ContractError(str(error)) from None
  except InfrastructureError:
    raise
  except Exception as error:
    if isinstance(request, Reset):
      raise ContractError(f"reset raised {error!r}.") from error
    raise ContractError(
      f"step({request[:20]!r}) raised {error!r}. Answer a bad action with a message, "
      'and the info {"valid": False}.'
    ) from error
