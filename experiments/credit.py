"""How far is each estimator from the exact advantages?

  python -m experiments.credit --out=runs/credit

A fixed Markov policy plays one small slippery lake, so dynamic programming gives the
exact advantage of every move. Each estimator then gets the same episodes, through the
learner's own code, with no normalisation and no discount. It writes `table.md` and
`errors.png`.
"""

import dataclasses
import math
import pathlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from arl_jax import envs
from arl_jax.config.algorithm import Algorithm
from arl_jax.envs import grid, hashing
from arl_jax.envs.frozenlake import Lake
from arl_jax.learn import estimators
from arl_jax.run import build
from arl_jax.run.evaluating import intervals
from arl_jax.sampling.decoding import blank_tokens
from arl_jax.trajectory import Episodes, Prefixes, Rows, Source, Trajectory, Turns
from experiments import runs

_OUT = flags.DEFINE_string("out", "runs/credit", "A folder for the results.")
_BATCHES = flags.DEFINE_integer("batches", 200, "Independent batches.", 2)
_GROUPS = flags.DEFINE_integer("groups", 8, "In a batch.", 1)
_GROUP_SIZE = flags.DEFINE_integer("group_size", 8, "Episodes in a group.", 2)
_FITTED = flags.DEFINE_integer("critic_episodes", 256, "To fit the tabular critic.", 1)

SIZE, TURNS = 4, 12
_FORKS = (1, 4, 16)
LAKE = Lake(
  holes=jnp.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]], bool),
  goal=jnp.array([2, 2]),
  player=jnp.array([0, 0]),
)
_EXPLORATION = 0.4
_TITLES = "RMS error", "Gradient's relative error", "Correlation"


class Solution(NamedTuple):
  """A policy `[cells, moves]`, with its exact `q` `[turns, cells, moves]`."""

  policy: np.ndarray
  q: np.ndarray

  @property
  def values(self) -> np.ndarray:
    """`[turns, cells]`."""
    return (self.policy * self.q).sum(-1)

  @property
  def advantages(self) -> np.ndarray:
    """`[turns, cells, moves]`."""
    return self.q - self.values[..., None]


class Played(NamedTuple):
  """Episodes with one token a turn; `cell` and `move` are `[episodes, turns]`."""

  trajectory: Trajectory
  cell: jax.Array
  move: jax.Array


def solve() -> Solution:
  """A policy that mostly takes the best move, and its values, without the env."""
  cells = SIZE * SIZE
  moves = np.zeros((cells, 4, cells))
  for cell, move, slip in np.ndindex(cells, 4, 3):
    place = np.clip(divmod(cell, SIZE) + grid.STEPS[(move + slip - 1) % 4], 0, SIZE - 1)
    moves[cell, move, place @ [SIZE, 1]] += 1 / 3
  goal = np.arange(cells) == np.dot(LAKE.goal, [SIZE, 1])
  over = goal | np.ravel(LAKE.holes)

  def backward(policy: np.ndarray | None) -> np.ndarray:
    q, value = np.zeros((TURNS, cells, 4)), np.zeros(cells)
    for turn in reversed(range(TURNS)):
      q[turn] = moves @ np.where(over, goal, value)
      value = q[turn].max(-1) if policy is None else (policy * q[turn]).sum(-1)
    return q

  greedy = np.eye(4)[backward(None)[0].argmax(-1)]
  policy = (1 - _EXPLORATION) * greedy + _EXPLORATION / 4
  return Solution(policy, backward(policy))


def _episode(policy: np.ndarray, keys: jax.Array, cell: Any, time: Any) -> Any:
  """Plays the real environment on `LAKE`: the last state, and a record of each turn."""
  env = envs.make("frozenlake", size=SIZE, slippery=True, max_turns=TURNS)
  params = env.default_params
  commands = np.stack([envs.as_bytes(name, 8) for name in grid.DIRECTIONS])

  def turn(state: envs.base.EnvState, key: jax.Array) -> tuple:
    choose, chance = jax.random.split(key)
    cell = state.world.player @ jnp.array([SIZE, 1])
    move = jax.random.categorical(choose, jnp.log(policy)[cell])
    _, after, reward, *_ = env.step_env(
      chance, state, jnp.array(commands)[move], params
    )
    return after, (cell, move, reward, state.ending == 0, hashing.of_tree(state.world))

  world, zero = LAKE._replace(player=jnp.stack(jnp.divmod(cell, SIZE))), jnp.int32(0)
  start = envs.base.EnvState(time=zero + time, world=world, task=zero, ending=zero)
  return jax.lax.scan(turn, start, keys)


def play(policy: np.ndarray, key: jax.Array, groups: int, size: int) -> Played:
  """A batch of episodes."""
  count = groups * size
  last, record = jax.vmap(lambda keys: _episode(policy, keys, 0, 0))(
    jax.random.split(key, (count, TURNS))
  )
  cell, move, reward, live, hashes = record
  tokens = dataclasses.replace(
    blank_tokens(live.shape, 1),
    source=live * Source.SAMPLED,
    turn=jnp.indices(live.shape)[1],
  )
  number, unused = jnp.arange(count), jnp.zeros(count)
  trajectory = Trajectory(
    Prefixes(jnp.zeros((groups, 1)), jnp.ones(groups)),
    Rows(tokens, last.time, number, bootstrap=jnp.zeros(count)),
    Turns({"success": reward}, live, jnp.zeros_like(live), live * hashes),
    Episodes(
      number // size, unused, unused, unused, last.time, last.ending, unused, unused
    ),
  )
  return Played(trajectory, cell, move)


def forked(policy: np.ndarray, played: Played, key: jax.Array, count: int) -> Played:
  """With each turn's value, from so many forks that play the real environment on."""
  turns = played.trajectory.turns

  def gained(key: jax.Array, cell: jax.Array, time: jax.Array) -> jax.Array:
    return _episode(policy, jax.random.split(key, TURNS), cell, time)[1][2].sum()

  shape = (*played.cell.shape, count)
  each = jax.vmap(gained)(
    jax.random.split(key, math.prod(shape)),
    jnp.broadcast_to(played.cell[..., None], shape).ravel(),
    jnp.indices(shape)[1].ravel(),
  )
  turns = dataclasses.replace(turns, value=turns.valid * each.reshape(shape).mean(-1))
  return played._replace(trajectory=dataclasses.replace(played.trajectory, turns=turns))


def fitted_critic(played: Played) -> jax.Array:
  """`[turns, cells]`: the mean return after each cell, whatever the turn."""
  live = played.trajectory.rows.tokens.sampled

  def total(x: jax.Array) -> jax.Array:
    return jnp.zeros(SIZE * SIZE).at[played.cell].add(x * live)

  mean = total(played.trajectory.returns[:, None]) / total(jnp.ones(())).clip(1)
  return jnp.tile(mean, (TURNS, 1))


def estimate(played: Played, critic: jax.Array, **choices: object) -> jax.Array:
  """`[episodes, turns]`, from the learner's estimator with these choices."""
  trajectory, rows = played.trajectory, played.trajectory.rows
  tokens = dataclasses.replace(rows.tokens, value=critic[rows.tokens.turn, played.cell])
  rows = dataclasses.replace(rows, tokens=tokens)
  algorithm = Algorithm(normalize=False, gamma=1.0, **choices)  # type: ignore[arg-type]
  return estimators.estimate(
    algorithm, dataclasses.replace(trajectory, rows=rows), build.estimator(algorithm)
  ).advantages


def gradient(policy: np.ndarray, played: Played, advantage: jax.Array) -> jax.Array:
  """`[cells, moves]`, the estimated gradient for a softmax policy's logits."""
  score = jax.nn.one_hot(played.move, 4) - jnp.array(policy)[played.cell]
  weight = advantage * played.trajectory.rows.tokens.sampled / len(advantage)
  return jnp.zeros(policy.shape).at[played.cell].add(weight[..., None] * score)


def _errors(solution: Solution, key: jax.Array) -> dict[str, jax.Array]:
  """For one batch, each estimator's figures, in the order of `_TITLES`."""
  policy, (key, critic_key) = solution.policy, jax.random.split(key)
  played = play(policy, key, _GROUPS.value, _GROUP_SIZE.value)
  critics = {
    "fitted": fitted_critic(play(policy, critic_key, 1, _FITTED.value)),
    "exact": jnp.array(solution.values),
  }
  estimates = {
    f"`{name}`": estimate(played, critics["exact"], estimator=name)
    for name in ("turn_returns", "reinforce_pp", "reinforce", "rloo", "grpo", "gigpo")
  }
  for kind, critic in critics.items():
    for lam in (1.0, 0.95, 0.0):
      estimates[f"`gae`, {kind} critic, lambda {lam:g}"] = estimate(
        played, critic, estimator="gae", lam=lam
      )
  estimates["`turn_gae`, fitted critic, lambda 0.95"] = estimate(
    played, critics["fitted"], estimator="turn_gae"
  )
  for count in _FORKS:
    valued = forked(policy, played, jax.random.fold_in(critic_key, count), count)
    estimates[f"`forks`, {count} for each turn"] = estimate(
      valued, critics["exact"], estimator="forks", forks=count
    )
  tokens = played.trajectory.rows.tokens
  exact = jnp.array(solution.advantages)[tokens.turn, played.cell, played.move]
  best = gradient(policy, played, exact)

  def centred(x: jax.Array) -> jax.Array:
    return jnp.where(tokens.sampled, x - x.mean(where=tokens.sampled), 0).ravel()

  return {
    name: jnp.stack(
      [
        jnp.sqrt(jnp.mean((x - exact) ** 2, where=tokens.sampled)),
        jnp.linalg.norm(gradient(policy, played, x) - best) / jnp.linalg.norm(best),
        jnp.nan_to_num(jnp.corrcoef(centred(x), centred(exact))[0, 1]),
      ]
    )
    for name, x in (estimates | {"always 0": 0 * exact}).items()
  }


def main(_: list[str]) -> None:
  """Runs the experiment."""
  solution, keys = solve(), jax.random.split(jax.random.key(0), _BATCHES.value)
  # Compiling takes far longer than running.
  quick = {"xla_backend_optimization_level": 0}
  measure = jax.jit(jax.vmap(lambda x: _errors(solution, x)), compiler_options=quick)
  errors = jax.device_get(measure(keys))
  names = sorted(errors, key=lambda name: -errors[name][:, 0].mean())
  values = np.stack([errors[name].T for name in names])  # [names, 3, batches]
  means = values.mean(-1, dtype=float)
  halves = np.abs(intervals.of_mean(values)[1] - means)
  rows = []
  for name, mean, half in zip(names, means, halves, strict=True):
    rows.append([name, *map("{:.3f} ± {:.3f}".format, mean, half)])

  figure = Figure(figsize=(10, 4.8), dpi=100, layout="constrained")
  for i, axes in enumerate(figure.subplots(1, 3, sharey=True)):
    axes.barh([x.replace("`", "") for x in names], means[:, i], xerr=halves[:, i])
    axes.set_title(_TITLES[i])
  out = pathlib.Path(_OUT.value)
  out.mkdir(parents=True, exist_ok=True)
  figure.savefig(out / "errors.png")
  print(f"The policy wins {solution.values[0, 0]:.3f} of its episodes.\n")
  runs.write_table(out, ["Estimator", *_TITLES], rows)


if __name__ == "__main__":
  app.run(main)
