"""Does each capability beat the plain agent, at equal cost?

  python -m experiments.capabilities --out=runs/capabilities --only=search,pixels

Each writes `table.md` in a folder of its name. A stopped experiment goes on where it
was. docs/features/results.md says what each arm is, and how costs are matched.
"""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

from absl import app, flags

from experiments import runs
from experiments.arms import Arm, gain, success

Table = list[list[str]]
Train = Callable[..., Arm]
"""`train(name, preset, **overrides)`, where `algo__name` stands for `--algo.name`."""

_BEST = {"eval__choose": "best"}


def search(train: Train) -> Table:
  """A game has up to 5 turns, so N samples may take as many as 5N - 5 simulations."""
  arm = train("search", "search")
  plain = train(
    "plain",
    "search",
    **arm.start,
    search__simulations=0,
    algo__critic=False,
    rollout__group_size=8,
  )
  few = {"eval__episodes": 400}
  table = [["Most turns", "Search", "Turns used", "Best of N", "Search less best of N"]]
  table[0].append("Plain agent's best of N")
  for count in (1, 2, 4, 8):
    found = arm.tried(**few, search__simulations=5 * count - 5)
    samples = few | {"search__simulations": 0, "eval__samples": count}
    best = arm.tried(**samples, **_BEST) if count > 1 else found
    other = success(plain.tried(**samples, **_BEST)) if count in (1, 8) else ""
    used = found["turns"] + found.get("cost/simulations", 0)
    cells = success(found), f"{used:.1f}", success(best), gain(found, best)
    table.append([str(5 * count), *cells, other])
  return [*table, ["Cost of RL", arm.cost, "", "", "", plain.cost]]


def forking(train: Train) -> Table:
  """GRPO spends the forks' turns on more episodes."""
  arm = train("forks", "forking")
  plain = train(
    "plain",
    "forking",
    **arm.start,
    algo__name="grpo",
    algo__aggregation="token-mean",
    rollout__group_size=20,
  )
  return _compared(
    arm, {"`vineppo`, 4 forks": arm, "`grpo`, 10 times the episodes": plain}
  )


def token_memory(train: Train) -> Table:
  """The window's context is a little larger than the one with a note."""
  notes = train("notes", "token_memory")
  window = train(
    "window", "token_memory", agent__thought_tokens=0, memory__kept_turns=2
  )
  long = {"env__options": {"difficulty": 30}, "eval__episodes": 300}
  rows = [
    [name, success(arm.tried()), success(arm.tried(**long)), arm.cost]
    for name, arm in {"a window of 2 turns": window, "a note": notes}.items()
  ]
  before = ["a note, before RL", success(notes.before_rl()), "", ""]
  return [["Agent", "8 turns", "32 turns", "Cost of RL"], rows[0], before, rows[1]]


def stored_memory(train: Train) -> Table:
  """The plain agent forgets as much, and has no store."""
  arm = train("store", "stored_memory")
  bare = {"memory__slots": 0, "memory__keys": [], "memory__kept_turns": 2}
  plain = train("plain", "stored_memory", **bare)
  return _compared(arm, {"a store of 2": arm, "no store": plain})


def reflection(train: Train) -> Table:
  """The plain agent's independent retry is the second of two samples."""
  arms = {
    "with a reflection": train("reflection", "reflection"),
    "told only that it failed": train("silent", "reflection", agent__thought_tokens=0),
  }
  plain = train(
    "plain",
    "reflection",
    reflection__attempts=1,
    agent__thought_tokens=0,
    rollout__groups=32,
  )
  both = plain.tried(eval__samples=2, **_BEST)
  rows = {"an independent retry": (plain, runs.by_seed(plain.tried(), "success"), both)}
  for name, arm in arms.items():
    rows[name] = arm, 1 - runs.by_seed(arm.tried(), "cost/retries"), arm.tried()
  table = [["Second attempt", "First wins", "Second wins", "Either", "Cost of RL"]]
  for name, (arm, first, result) in rows.items():
    second = (runs.by_seed(result, "success") - first) / (1 - first)
    cells = runs.mean(first, 3), runs.mean(second, 3), success(result)
    table.append([name, *cells, arm.cost])
  return table


def self_training(train: Train) -> Table:
  """The plain agent is given tasks, in place of the proposers' episodes too."""
  arm = train("proposed", "self_training")
  given = train(
    "given", "self_training", self_training__propose=False, rollout__groups=18
  )
  untrained = train("untrained", "self_training", train__steps=0)
  rows = {"untrained": untrained, "its own tasks": arm, "given tasks": given}
  return [["Agent", "Success", "Less untrained", "Cost of RL"]] + [
    [
      name,
      success(x.tried()),
      gain(x.tried(), untrained.tried()),
      x.cost if x is not untrained else "",
    ]
    for name, x in rows.items()
  ]


def voting(train: Train) -> Table:
  """The plain agent is rewarded for the true answers."""
  arm = train("vote", "voting")
  labels = train("labels", "voting", **arm.start, self_training__vote=False)
  table = _compared(
    arm, {"rewarded by the vote": arm, "rewarded by true answers": labels}
  )
  vote = arm.before_rl(eval__samples=16, eval__choose="vote")
  return [*table[:2], ["before RL, a vote of 16", success(vote), "", ""], *table[2:]]


def thinking(train: Train) -> Table:
  """Those that can think start from one model, which does on half of the sums."""
  arm = train("cost 0.02", "thinking")
  arms = {
    "cannot think": train("plain", "thinking", agent__thought_tokens=0),
    "a token costs 0.15": train(
      "cost 0.15", "thinking", **arm.start, reward__token_cost=0.15
    ),
    "a token costs 0.02": arm,
  }
  digits = 2, 6
  table = [["Agent", "Success", "Tokens", *(f"Tokens, {n} digits" for n in digits)]]
  table[0].append("Cost of RL")
  for name, x in arms.items():
    sizes = digits if x.config.agent.thought_tokens else ()
    each = [x.tried(env__options={"fewest": n, "difficulty": n}) for n in sizes]
    tokens = [runs.mean(runs.by_seed(y, "sampled_tokens")) for y in (x.tried(), *each)]
    table.append([name, success(x.tried()), *[*tokens, "", ""][:3], x.cost])
  return table


def self_play(train: Train) -> Table:
  """Games lost to a perfect player, with the likeliest moves and as in training."""
  arm, table = train("self", "self_play"), []
  for temperature in 0.02, 1.0:
    perfect = {"opponent__name": "scripted", "agent__temperature": temperature}
    lost = [
      1 - runs.by_seed(arm.tried(**perfect, opponent__seat=seat), "success")
      for seat in (1, 0)
    ]
    table.append([str(temperature), *(runs.mean(x, 3) for x in lost), arm.cost])
  header = ["Temperature", "Lost, moving first", "Lost, moving second", "Cost of RL"]
  return [header, *table]


def relay(train: Train) -> Table:
  """Without messages no pair can win more than 1 in 6."""
  arm = train("messages", "relay")
  muted = train("muted", "relay", **arm.start, env__options={"mute": True})
  return _compared(arm, {"with messages": arm, "muted": muted})


def pixels(train: Train) -> Table:
  """The plain agent reads the map as text, which is longer, so it gets fewer steps."""
  arm = train("pixels", "pixels")
  steps = arm.config.train.steps // 3
  text = train(
    "text",
    "pixels",
    vision__size=0,
    model__image_size=0,
    train__steps=steps,
    optim__decay_steps=steps,
  )
  return [
    ["Agent", "Success", "Cost of RL"],
    ["from pixels", success(arm.tried()), arm.cost],
    ["the same, with black images", success(arm.tried(vision__blank=True)), ""],
    ["from text", success(text.tried()), text.cost],
  ]


def _compared(first: Arm, arms: dict[str, Arm]) -> Table:
  """Each arm against the model that the first began RL with."""
  before = first.before_rl()
  rows = [
    [name, success(arm.tried()), gain(arm.tried(), before), arm.cost]
    for name, arm in arms.items()
  ]
  header = ["Agent", "Success", "Less before RL", "Cost of RL"]
  return [header, ["before RL", success(before), "", ""], *rows]


_EXPERIMENTS = {
  x.__name__: x
  for x in (
    *(search, forking, token_memory, stored_memory, reflection, self_training),
    *(voting, thinking, self_play, relay, pixels),
  )
}
_OUT = flags.DEFINE_string("out", "runs/capabilities", "A folder for the runs.")
_ONLY = flags.DEFINE_list("only", list(_EXPERIMENTS), "Which experiments.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "Of each arm.", 2)
flags.register_validator(
  "only",
  lambda x: set(x) <= set(_EXPERIMENTS),
  f"Choose from {', '.join(_EXPERIMENTS)}.",
)


def _train(out: pathlib.Path, name: str, preset: str, /, **overrides: Any) -> Arm:
  dotted = {x.replace("__", "."): y for x, y in overrides.items()}
  return Arm(out / name.replace(" ", "_"), preset, dotted | {"seeds": _SEEDS.value})


def main(_: list[str]) -> None:
  """Runs the experiments."""
  for name in _ONLY.value:
    out = pathlib.Path(_OUT.value, name)
    header, *rows = _EXPERIMENTS[name](functools.partial(_train, out))
    runs.write_table(out, header, rows)


if __name__ == "__main__":
  app.run(main)
