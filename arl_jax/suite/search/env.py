"""Questions that are answered by searching paragraphs, as in HotpotQA."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from arl_jax._utils import imports, strings
from arl_jax.errors import UsageError, check_range, unknown
from arl_jax.graders.text import exact_match, f1
from arl_jax.hosted.base import HostedEnv, Step, Task, column
from arl_jax.suite.search.index import Index, Paragraph, build_index

_RULES = """\
Search the encyclopedia, then answer the question. Reply with one command:
search WORDS - read the best paragraphs
answer TEXT - give the answer: a few words, or yes or no"""
_HINT = "Reply with search WORDS or answer TEXT."
_COMMAND = re.compile(
  r"^[ \t]*(search|answer)\b[ \t:]*+(\S.*)", re.IGNORECASE | re.MULTILINE
)
_METRICS = {"exact_match": exact_match, "f1": f1}
_QUERY_CHARS = 500


class WikiSearch(HostedEnv):
  """Search paragraphs with BM25, then answer a question from HotpotQA.

  Args:
    metric: The reward for an answer: `exact_match` or `f1`.
    top_k: How many paragraphs a search shows.
    max_chars: A longer paragraph is truncated.
    index_dir: Where indexes are kept.
  """

  def __init__(
    self,
    metric: str = "exact_match",
    top_k: int = 2,
    max_chars: int = 600,
    index_dir: str = "~/.cache/arl_jax/wiki_search",
    max_turns: int = 4,
  ) -> None:
    if metric not in _METRICS:
      raise unknown("metric", metric, _METRICS)
    check_range("top_k", top_k, 1, 100)
    check_range("max_chars", max_chars, 50, 100_000)
    check_range("max_turns", max_turns, 1, 1000)
    imports.require("bm25s", "search")
    self._metric, self._top_k, self._max_chars = _METRICS[metric], top_k, max_chars
    self._index_dir, self.max_turns = index_dir, max_turns
    self._indexes: dict[str, Index] = {}

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    tasks = super().load(path, columns)
    corpus = sorted({x for task in tasks for x in task.pop("paragraphs")})
    index = build_index(corpus, self._index_dir)
    return [{**task, "index": index} for task in tasks]

  def parse(self, row: Mapping[str, Any]) -> Task:
    prompt, answer = column(row, "prompt", "question"), column(row, "answer")
    answers = [str(x) for x in (answer if isinstance(answer, list) else [answer])]
    paragraphs = [
      Paragraph(str(title), _joined(sentences))
      for title, sentences in _pairs(row, "context", "sentences")
    ]
    if not answers or not any(x.text for x in paragraphs):
      empty = "context" if answers else "answer"
      raise UsageError(f"Its {empty!r} is empty. Fill it in, or remove the row.")
    supported = row.get("supporting_facts") or "supporting_facts.title" in row
    facts = _pairs(row, "supporting_facts", "sent_id") if supported else []
    return {
      "prompt": str(prompt),
      "answers": answers,
      "titles": list(dict.fromkeys(str(title) for title, _ in facts)),
      "paragraphs": paragraphs,
    }

  def texts(self) -> Iterable[str]:
    return (_RULES, _HINT)

  def prompt_of(self, task: Task) -> str:
    return task["prompt"].strip()

  def reset(self, task: Task, seed: int) -> str:
    if task["index"] not in self._indexes:
      self._indexes[task["index"]] = Index(task["index"])
    self._task, self._turn = task, 0
    self._seen: set[str] = set()
    return f"{_RULES}\nQuestion: {task['prompt']}"

  def step(self, action: str) -> Step:
    self._turn += 1
    if not (match := _COMMAND.search(action)):
      return Step(_HINT, info={"valid": False})
    if match[1].lower() == "answer":
      right = exact_match(match[2], self._task["answers"])
      reward = float(self._metric(match[2], self._task["answers"]))
      info = {"success": right, "answer": match[2]}
      return Step("Correct." if right else "Wrong.", reward, True, info=info)
    query = match[2].strip()[:_QUERY_CHARS]
    found = self._indexes[self._task["index"]].search(query, self._top_k)
    self._seen.update([query, *(x.title for x in found)])
    text = "\n".join(map(self._show, found)) or "Nothing found. Try other words."
    return Step(text, info={"answer": ""})

  def expert(self) -> str:
    wanted = self._task["titles"] or [self._task["prompt"][:_QUERY_CHARS].strip()]
    unread = [x for x in wanted if x not in self._seen]
    if unread and self._turn < self.max_turns - 1:
      return f"search {unread[0]}"
    return f"answer {self._task['answers'][0]}"

  def close(self) -> None:
    while self._indexes:
      self._indexes.popitem()[1].close()

  def _show(self, paragraph: Paragraph) -> str:
    return strings.truncate_end(f"{paragraph.title}: {paragraph.text}", self._max_chars)


def _pairs(row: Mapping[str, Any], name: str, second: str) -> list[Any]:
  """[title, value] pairs, from a row that has either pairs or two parallel lists."""
  value: Any
  if f"{name}.title" in row:
    value = {key: row.get(f"{name}.{key}") for key in ("title", second)}
  else:
    value = column(row, name)
  if isinstance(value, dict):
    match value.get("title"), value.get(second):
      case list(titles), list(values) if len(titles) == len(values):
        return list(zip(titles, values, strict=True))
  if isinstance(value, list) and all(
    isinstance(x, list) and len(x) == 2 for x in value
  ):
    return value
  raise UsageError(
    f"Its {name!r} is not in HotpotQA's form. Give a list of [title, {second}] pairs, "
    f"or lists 'title' and {second!r} of one length."
  )


def _joined(sentences: Any) -> str:
  parts = sentences if isinstance(sentences, list) else [sentences or ""]
  return " ".join(word for part in parts for word in str(part).split())
