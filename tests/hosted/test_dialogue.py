"""The environment `dialogue`."""

import collections
import http.server
import json
import threading

import pytest
import resources

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.graders.calls import gold_calls
from arl_jax.hosted.scripted import play
from arl_jax.suite.calls import withholding
from arl_jax.suite.calls.dialogue import Dialogue
from arl_jax.suite.calls.function_calls import FunctionCalls
from arl_jax.tools import Call, write_calls

CITY = {"type": "string", "description": "The town where the hotel is."}
NIGHTS = {"type": "integer", "description": "How long to stay at the hotel."}
GOLD = write_calls([Call("book", {"city": "Oslo", "nights": 3})])


def load(folder, request="Book a hotel in Oslo for 3 nights.", city=CITY):
  parameters = {
    "type": "dict",
    "properties": {"city": city, "nights": NIGHTS},
    "required": ["city"],
  }
  case = {
    "question": request,
    "function": [{"name": "book", "parameters": parameters}],
    "ground_truth": [{"book": {"city": ["Oslo"], "nights": [3]}}],
  }
  (path := folder / "cases.jsonl").write_text(json.dumps(case))
  return Dialogue().load(str(path), {})[0]


@pytest.mark.parametrize("question", ["Which city?", "Tell me the town, please."])
def test_the_user_tells_what_is_asked_for(tmp_path, question):
  played = play(Dialogue(), load(tmp_path), [question, GOLD])
  assert played.first.endswith("Book a hotel in ___ for 3 nights.")
  assert played.steps[0].text == "The city is Oslo." and played.success
  assert not played.steps[0].info.get("from_tool")


@pytest.mark.parametrize(
  "before", [[], [""], ["What is missing?"], ["How many nights at the hotel?"], ["{}"]]
)
def test_a_right_guess_earns_nothing(tmp_path, before):
  env, task = Dialogue(), load(tmp_path)
  assert play(env, task).success
  played = play(env, task, [*before, f"Which city? {GOLD}"])
  assert played.reward == 0 and played.steps[-1].terminated
  assert not any("Oslo" in step.text for step in played.steps)


def test_asking_is_not_enough(tmp_path):
  said = ["Which city?", GOLD.replace("Oslo", "Rome")]
  assert play(Dialogue(), load(tmp_path), said).reward == 0


@pytest.mark.parametrize(
  ("change", "reason"),
  [
    ({"request": "Book a hotel in Norway's capital."}, withholding.NOT_STATED),
    ({"request": "Book the Oslo Inn in Oslo."}, withholding.GIVEN_AWAY),
    ({"city": CITY | {"description": "Such as Oslo."}}, withholding.GIVEN_AWAY),
    ({"city": CITY | {"enum": ["Oslo", "Rome"]}}, withholding.NO_PLAIN_ARGUMENT),
  ],
)
def test_a_case_with_nothing_to_withhold_is_not_used(tmp_path, change, reason):
  with pytest.raises(UsageError, match=f"1 where {reason}"):
    load(tmp_path, **change)


@pytest.fixture
def endpoint():
  """An OpenAI-compatible server that gives `replies` in turn, and keeps `requests`."""
  replies, requests = [], []

  class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
      requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
      choices = [{"message": {"content": replies.pop(0)}}] if replies else []
      body = json.dumps({"choices": choices}).encode()
      self.send_response(200)
      self.send_header("Content-Length", str(len(body)))
      self.end_headers()
      self.wfile.write(body)

  with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}/v1#user", replies, requests
    server.shutdown()


def test_a_model_can_play_the_user(tmp_path, endpoint):
  url, replies, requests = endpoint
  env, task = Dialogue(user_model=url), load(tmp_path)
  replies += ["Hello.", "Go to Oslo.", "Hello."]
  played = play(env, task, ["Hi!", "Where to?", GOLD], seed=7)
  assert played.steps[1].text == "Go to Oslo." and played.success
  system, *rest = (x["content"] for x in requests[1]["messages"])
  assert "Oslo" in system and rest == ["Hi!", "Hello.", "Where to?"]
  assert requests[1]["seed"] == 7
  assert play(env, task, ["Hi!", GOLD]).reward == 0
  with pytest.raises(InfrastructureError):
    play(env, task, ["Where to?"])


@pytest.mark.parametrize(
  ("category", "usable", "unusable"),
  [
    ("simple_python", 309, [0, 15, 12, 14]),
    ("multiple", 170, [0, 9, 9, 12]),
    ("parallel", 0, [200, 0, 0, 0]),
  ],
)
def test_all_of_bfcl_is_solved_by_asking_and_none_without(category, usable, unusable):
  path = resources.shared(f"data/bfcl/BFCL_v4_{category}.json")
  env, solved, reasons = Dialogue(), 0, collections.Counter()
  for case in FunctionCalls().load(str(path), {}):
    try:
      task = withholding.withhold(case)
    except withholding.Unusable as reason:
      reasons[str(reason)] += 1
      continue
    (gold,) = gold_calls(task["accepted"])
    name, played = task["withheld"], play(env, task)
    solved += played.success
    assert task["prompt"].replace("___", task["value"]) == env.identity(task)
    shown = task["prompt"] + json.dumps(played.tools)
    assert not withholding.mentions(shown, [gold.arguments[name], task["value"]])
    told = task["accepted"][0][gold.name][name]
    assert withholding.mentions(played.steps[0].text, told)
    for before in ([], ["What is missing?"], [task["prompt"]]):
      assert play(env, task, [*before, write_calls([gold])]).reward == 0
  assert solved == usable
  assert unusable == [
    reasons[withholding.SEVERAL_CALLS],
    reasons[withholding.NO_PLAIN_ARGUMENT],
    reasons[withholding.NOT_STATED],
    reasons[withholding.GIVEN_AWAY],
  ]
