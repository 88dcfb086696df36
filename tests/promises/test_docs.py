"""The manual's links lead somewhere, and its commands are ones that the program has."""

import itertools
import re
import shlex

import pytest
import resources

from arl_jax.config import flags, sources

PAGES = [
  resources.ROOT / "README.md",
  *sorted(resources.ROOT.glob("docs/**/*.md")),
  *sorted(resources.ROOT.glob("envs/*.md")),
]
each_page = pytest.mark.parametrize(
  "page", PAGES, ids=lambda x: str(x.relative_to(resources.ROOT))
)


def prose(page):
  return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
  headings = re.findall(r"^#+ (.*)", prose(page), re.M)
  return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@each_page
def test_links(page):
  for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    assert target.exists(), link
    assert not anchor or anchor in anchors(target), link


@each_page
def test_commands(page):
  text = page.read_text().replace("\\\n", " ")
  for line in re.findall(r"^(?: {4,}(?:\./run\.sh )?)?(arl-jax \w+ .*)", text, re.M):
    # A quote that closes a command for another machine is not the program's.
    words = shlex.split(
      line.rstrip("'") if line.count("'") % 2 else line, comments=True
    )
    _, given = flags.parse(words)
    assert given.get("config", "quickstart") in sources.presets(), line


def test_configs(tmp_path):
  texts = [re.findall(r"```yaml\n(.*?)```", x.read_text(), re.S) for x in PAGES]
  assert any(texts)
  for text in itertools.chain(*texts):
    (path := tmp_path / "config.yaml").write_text(text)
    assert sources.load_config(str(path), {}) != sources.load_config(None, {})


def test_the_walk_through_a_step_names_real_functions():
  text = (resources.ROOT / "docs/tutorials/one_step.md").read_text()
  package = resources.ROOT / "arl_jax"
  placed = re.findall(r"`([\w.]+)`\s+\(`([\w/]+\.py)`\)", text)
  placed += re.findall(r"([\w.]+) +(\w+/\w+\.py)", text.split("```")[1])
  assert len(placed) > 30
  defines = r"(def|class) {}\b".format
  for name, path in placed:
    source = (package / path).read_text()
    assert all(re.search(defines(x), source) for x in name.split(".")), (name, path)
  sources = [x.read_text() for x in package.rglob("*.py")]
  for name in re.findall(r"`([A-Z]\w+\.\w+)`", text):
    assert any(
      all(re.search(defines(x), y) for x in name.split(".")) for y in sources
    ), name
