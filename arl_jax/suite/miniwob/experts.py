"""Scripted experts for some MiniWoB++ pages. They see only what the agent sees."""

from collections.abc import Callable, Mapping

from arl_jax.suite.miniwob.view import View

Fields = Mapping[str, str]
"""The parts of an instruction, as MiniWoB++ names them."""


def _click(view: View, label: str) -> str:
  return next(f"click {x.name}" for x in view.controls.values() if x.label == label)


def _click_nth(view: View, kind: str, n: int = 0) -> str:
  return f"click {list(view.of_kind(kind).values())[n].name}"


def _target(view: View, fields: Fields) -> str:
  return _click(view, fields["target"])


def _dialog(view: View, fields: Fields) -> str:
  label = fields.get("target", "x")
  return _click(view, "Close" if label == "x" else label)


def _widget(view: View, fields: Fields) -> str:
  return _click_nth(view, {"text": "textbox"}.get(fields["target"], fields["target"]))


def _tick(view: View, fields: Fields) -> str:
  wanted = {text for key, text in fields.items() if key.startswith("target")}
  for x in view.of_kind("radio").values():
    if x.label in wanted and not x.value:
      return f"click {x.name}"
  for x in view.of_kind("checkbox").values():
    if (x.label in wanted) != bool(x.value):
      return f"click {x.name}"
  return _click_nth(view, "button")


def _choose(view: View, fields: Fields) -> str:
  [choice] = view.of_kind("list").values()
  if choice.value != fields["target"]:
    return f"select {fields['target']}"
  return _click_nth(view, "button")


def _fill(*keys: str) -> Callable[[View, Fields], str]:
  def expert(view: View, fields: Fields) -> str:
    for box, key in zip(view.of_kind("textbox").values(), keys, strict=True):
      if box.value != fields[key]:
        return f'type "{fields[key]}" into {box.name}'
    return _click_nth(view, "button")

  return expert


EXPERTS: Mapping[str, Callable[[View, Fields], str]] = {
  "choose-list": _choose,
  "click-button": _target,
  "click-checkboxes": _tick,
  "click-dialog": _dialog,
  "click-dialog-2": _dialog,
  "click-link": _target,
  "click-option": _tick,
  "click-tab": lambda view, fields: _click(view, f"Tab #{fields['target']}"),
  "click-widget": _widget,
  "enter-password": _fill("target", "target"),
  "enter-text": _fill("target"),
  "focus-text": lambda view, _: _click_nth(view, "textbox"),
  "focus-text-2": lambda view, fields: _click_nth(
    view, "textbox", int(fields["target"][0]) - 1
  ),
  "login-user": _fill("username", "password"),
}
