import contextlib
import pickle
import sqlite3
import time

import pytest
import resources

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.graders.sql import Database, QueryError
from arl_jax.hosted.scripted import play
from arl_jax.suite.answers.sql import Sql

GOLD = "SELECT name FROM pets WHERE age > 2"
TASKS = f"db,question,sql\nzoo,Who is over two?,{GOLD}\n"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture
def file(tmp_path):
  with contextlib.closing(sqlite3.connect(tmp_path / "zoo.db")) as db:
    db.executescript(
      "CREATE TABLE pets (name TEXT, age INT);"
      "INSERT INTO pets VALUES ('Rex', 3), ('Tom', 1), ('Ada', 7)"
    )
  (tmp_path / "tasks.csv").write_text(TASKS)
  return tmp_path / "tasks.csv"


@pytest.fixture
def run(file):
  (task,) = pickle.loads(pickle.dumps(Sql().load(str(file), {})))

  def run(actions=None, **options):
    with contextlib.closing(Sql(**options)) as env:
      return play(env, task, actions)

  return run


def test_the_expert_explores_and_then_submits(run):
  played = run()
  assert played.first.endswith("Tables: pets\nQuestion: Who is over two?")
  assert played.said == ("DESCRIBE pets", GOLD, "submit")
  assert [x.text for x in played.steps] == [
    "name TEXT, age INT",
    "name\nRex\nAda\n(2 rows)",
    "Correct.",
  ]
  assert played.reward == run(max_turns=1).reward == run(max_turns=2).reward == 1
  assert "pets(name, age)" in run(show_columns=True).first


@pytest.mark.parametrize(
  ("actions", "reward"),
  [
    (
      ["show tables;", "```sql\nSELECT name FROM pets WHERE age >= 3\n```", "Submit."],
      1,
    ),
    ([f"submit ```sql\n{GOLD};\n```"], 1),
    ([GOLD, "desc `PETS`", "submit"], 1),
    ([GOLD, "SELECT name FROM pets", "submit"], 0),
    (["submit SELECT 1 WHERE 0"], 0),
  ],
)
def test_the_last_query_is_graded(run, actions, reward):
  played = run(actions)
  assert played.steps[-1].terminated and played.reward == reward


@pytest.mark.parametrize(
  ("action", "message"),
  [
    ("", "Reply with"),
    ("Rex and Ada", "Reply with"),
    ("submit", "Run a query"),
    ("DESCRIBE dogs", "There are: pets"),
    ("SELECT nam FROM pets", "no such column: nam"),
    ("SELECT 1; DROP TABLE pets", "one statement"),
    ("SELECT '\0'", "null character"),
    ("SELECT '\ud800'", "surrogates"),
    ("submit DELETE FROM pets", "read-only"),
    (ENDLESS + "SELECT count(*) FROM n", "too long"),
    ("SELECT zeroblob(900000000)", "too big"),
  ],
  ids=lambda x: ascii(x)[:20],
)
def test_a_bad_command_gets_a_reply_and_the_episode_goes_on(run, action, message):
  start = time.process_time()
  played = run([action, f"submit {GOLD}"], timeout=0.1)
  assert message in played.steps[0].text and not played.steps[0].info["valid"]
  assert played.success and time.process_time() - start < 1


@pytest.mark.parametrize(
  ("query", "message"),
  [
    ("SELECT i FROM n", "too large"),
    ("SELECT zeroblob(1000000) FROM n", "too large"),
    ("SELECT zeroblob(100000), i FROM n ORDER BY -i", "too much memory"),
  ],
)
def test_rows_and_memory_are_limited(run, query, message):
  played = run([ENDLESS + query, f"submit {GOLD}"])
  assert message in played.steps[0].text and played.success


def test_a_long_result_is_cut_and_counted(run):
  query = ENDLESS + "SELECT i, hex(zeroblob(500)) FROM n LIMIT 99"
  text = run([query], max_chars=100).steps[0].text
  assert len(text) == 100 and text.endswith("...\n(99 rows)")


def test_nothing_is_written(file):
  folder = file.parent
  before = {x: x.read_bytes() for x in folder.iterdir()}
  with contextlib.closing(Database(folder / "zoo.db")) as database:
    for query in [
      "WITH x AS (SELECT 1) UPDATE pets SET age = 0",
      "UPDATE sqlite_master SET sql = ''",
      "CREATE TEMP TABLE pets (name)",
      f"ATTACH '{folder}/new.db' AS new",
      f"VACUUM INTO '{folder}/copy.db'",
      "PRAGMA query_only = 0",
      "PRAGMA journal_mode = WAL",
      "PRAGMA case_sensitive_like = 1",
      f"SELECT load_extension('{folder}/absent')",
    ]:
      with pytest.raises(QueryError, match=r"read-only|may not be modified"):
        database.run(query)
    assert len(database.run("SELECT * FROM pragma_table_info('pets')").rows) == 2
  assert {x: x.read_bytes() for x in folder.iterdir()} == before


def test_a_task_whose_gold_query_finds_nothing_gives_no_free_reward(file, caplog):
  file.write_text(f"{TASKS}zoo,Who is old?,{GOLD}0\n")
  assert len(Sql().load(str(file), {})) == 1
  assert "Left out 1 of the 2" in caplog.text
  with contextlib.closing(Sql(keep_empty=True)) as env:
    task = env.load(str(file), {})[1]
    assert play(env, task).success
    assert not play(env, task, ["submit SELECT 1 WHERE 0"]).success


def test_bad_input_is_named(file, tmp_path_factory):
  file.write_text(f"{TASKS}zoo,Why?,SELECT why FROM pets\n")
  with pytest.raises(UsageError, match="line 3: Its gold query fails: no such column"):
    Sql().load(str(file), {})
  (task,) = Sql(skip_broken=True).load(str(file), {})
  (elsewhere := tmp_path_factory.mktemp("tasks") / "tasks.csv").write_text(TASKS)
  with pytest.raises(UsageError, match=r"line 2: Unknown database 'zoo'.*database_dir"):
    Sql().load(str(elsewhere), {})
  assert Sql(database_dir=str(file.parent)).load(str(elsewhere), {}) == [task]
  with pytest.raises(UsageError, match="max_rows must be from 1"):
    Sql(max_rows=0)
  (file.parent / "zoo.db").unlink()
  with pytest.raises(InfrastructureError):
    Sql().reset(task, 0)


def test_whole_databases_of_spider_are_held_out():
  with contextlib.closing(Sql()) as env:
    tasks = env.load(str(resources.shared("data/spider/ic_spider_dev.json")), {})
    train, test = (
      {x["db"] for x in tasks if env.held_out(x) is y} for y in (False, True)
    )
    assert (len(train), len(test)) == (15, 4) and not train & test
    assert all(play(env, x).success for x in tasks[:20])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ic_spider_dev.json", "dev.json.gz"])
def test_all_gold_queries_of_spider(name):
  path = str(resources.shared(f"data/spider/{name}"))
  with contextlib.closing(Sql(keep_empty=True)) as env:
    tasks = env.load(path, {})
    assert sum(play(env, x).reward for x in tasks) == len(tasks) == 1034
    for cheat in ("SELECT 1 WHERE 0", "SELECT 0", "SELECT NULL"):
      assert not any(play(env, x, [f"submit {cheat}"]).reward for x in tasks)
    ones = sum(play(env, x, ["submit SELECT 1"]).reward for x in tasks)
  kept = Sql().load(path, {})
  assert (len(kept), sum(x["held_out"] for x in kept), ones) == (897, 126, 13)
