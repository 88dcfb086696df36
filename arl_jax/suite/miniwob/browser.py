"""Headless Chromium with MiniWoB++ pages in it. Each action is one call into it."""

import base64
import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

from arl_jax.errors import InfrastructureError

_SECONDS = 180  # Many browsers that start at once are slow to answer.
_TASK_AREA = {"x": 0, "y": 0, "width": 160, "height": 210, "scale": 1}
_FLAGS = (
  "--headless",
  "--disable-gpu",
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  "--no-proxy-server",
  "--host-resolver-rules=MAP * ~NOTFOUND",
  # The browser then opens no port, and exits when its driver does.
  "--remote-debugging-pipe",
  # The pages are frames of one document, so that changing the page loads nothing.
  "--allow-file-access-from-files",
  # The crash handler would leave the process group.
  "--disable-crashpad-for-testing",
  # Fewer processes, and none for the parts of a window that nobody sees.
  "--in-process-gpu",
  "--enable-features=NetworkServiceInProcess2",
  "--disable-features=SpareRendererForSitePerProcess,WebUIOmniboxPopup,"
  "WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton,PreloadTopChromeWebUI",
)

# Runs in each page before its own scripts. It notes what listens for clicks, and gives
# the page timers that move only with the agent's turns, whatever the policy's speed.
_PAGE = """
if (window !== top) {
  const listen = EventTarget.prototype.addEventListener;
  for (const type of ['click', 'submit']) addEventListener(type, event => {
    if (type === 'submit' || event.target.closest('a[href]')) event.preventDefault();
  });
  EventTarget.prototype.addEventListener = function (type, ...rest) {
    if (type === 'click' && this) this.hearsClicks = true;
    return listen.call(this, type, ...rest);
  };
  window.alert = console.log = () => {};

  const timers = new Map();
  let now = 0, count = 0;
  const schedule = repeat => (call, delay, ...values) => {
    delay = Math.max(delay || 0, 4);
    timers.set(++count, {at: now + delay, delay, repeat, run: () => call(...values)});
    return count;
  };
  window.setTimeout = schedule(false);
  window.setInterval = schedule(true);
  window.clearTimeout = window.clearInterval = id => { timers.delete(id); };
  window.passTime = milliseconds => {
    const end = now + milliseconds;
    while (timers.size) {
      const [id, timer] = [...timers].reduce((a, b) => b[1].at < a[1].at ? b : a);
      if (timer.at > end) break;
      now = timer.at;
      if (timer.repeat) timer.at += timer.delay; else timers.delete(id);
      try { timer.run(); } catch (error) { reportError(error); }
    }
    now = end;
  };
}
"""

_HOST = r"""<!DOCTYPE html><meta charset="utf-8"><style>
iframe { position: fixed; inset: 0; border: 0; width: 500px; height: 240px }
/* Until a screenshot, pages are not painted, which would be most of the work. */
body:not(.painted) iframe { opacity: 0 }
</style><body><script>
const loaded = new Map();
const HIDDEN = '#query, #reward-display, #sync-task-cover, #click-canvas, script';
const CONTROLS = 'input, textarea, select, button, [contenteditable=true]';
const squeeze = text => (text || '').replace(/\s+/g, ' ').trim();
let frame, page, nodes;

async function start(url, seed, reuse) {
  const last = frame;
  frame = loaded.get(url);
  if (last && last !== frame) {
    if (loaded.has(last.src)) last.hidden = true; else last.remove();
  }
  if (!frame) {
    frame = Object.assign(document.createElement('iframe'), {src: url});
    await new Promise(done => { frame.onload = done; document.body.append(frame); });
    frame.contentDocument.body.style.caretAnimation = 'manual';
    if (reuse) loaded.set(frame.src, frame);
  }
  frame.hidden = false;
  page = frame.contentWindow;
  page.document.activeElement.blur();
  if (reuse) for (const box of page.document.querySelectorAll('input'))
    box.value = box.defaultValue;
  if (page.jQuery) page.jQuery.fx.off = true;
  page.core.countdownTimer = () => {};
  page.core.setDataMode('train');
  page.Math.seedrandom(seed);
  page.core.startEpisodeReal();
  page.clearTimeout(page.core.EP_TIMER);
  const said = page.core.getUtterance();
  return {instruction: said.utterance ?? said, fields: said.fields, ...look()};
}

function act(verb, index, text) {
  const node = nodes[index];
  const fire = (Kind, type, more) => node.dispatchEvent(
    new page[Kind](type, {bubbles: true, cancelable: true, view: page, ...more}));
  if (verb === 'click') {
    const box = node.getBoundingClientRect();
    const at = {clientX: box.x + box.width / 2, clientY: box.y + box.height / 2};
    fire('MouseEvent', 'mouseover', at);
    if (fire('MouseEvent', 'mousedown', at)) node.focus();
    fire('MouseEvent', 'mouseup', at);
    fire('MouseEvent', 'click', at);
  } else {
    node.focus();
    if (verb === 'select' && node.multiple) node.options[text].selected ^= true;
    else if (verb === 'select') node.selectedIndex = text;
    else node[node.isContentEditable ? 'textContent' : 'value'] = text;
    for (const type of ['input', 'keyup', 'change']) fire('Event', type);
  }
  return look();
}

function look() {
  page.passTime(500);
  if (page.WOB_DONE_GLOBAL) return {reward: page.WOB_RAW_REWARD_GLOBAL, elements: []};
  const found = children(page.document.body, 'auto');
  nodes = found.map(x => x.node);
  return {elements: found.map(x => [x.kind, x.name, x.value ?? '', x.options ?? []])};
}

async function paint() {
  document.body.className = 'painted';
  // An icon loads when it is first shown, and would otherwise be there only by chance.
  const styles = [...page.document.querySelectorAll('body *')].map(
    x => page.getComputedStyle(x));
  const pictures = styles.map(x => x.content + x.backgroundImage).join();
  const urls = new Set([...pictures.matchAll(/url\("(.*?)"\)/g)].map(x => x[1]));
  const icons = [...urls].map(src => Object.assign(new page.Image(), {src}));
  await Promise.allSettled([...icons, ...page.document.images].map(x => x.decode()));
  return {};
}

function children(parent, cursor) {
  const found = [];
  for (const child of parent.childNodes) {
    if (child.nodeType === Node.ELEMENT_NODE) found.push(...walk(child, cursor));
    else if (child.nodeType === Node.TEXT_NODE && squeeze(child.data))
      found.push({kind: 'text', name: squeeze(child.data)});
  }
  return found;
}

function labelOf(node) {
  const before = node.previousElementSibling;
  const loose = before?.matches('label') && !before.control ? before : null;
  return node.labels?.[0] ?? loose;
}

function hint(node) {
  const names = ['aria-label', 'placeholder', 'title', 'alt'];
  return squeeze(names.map(x => node.getAttribute(x)).find(x => x));
}

function control(node) {
  const name = squeeze(labelOf(node)?.innerText) || hint(node), type = node.type;
  if (node.disabled) return {kind: 'text', name: squeeze(node.innerText || node.value)};
  if (node.matches('button, [type=button], [type=submit]'))
    return {node, kind: 'button', name: squeeze(node.innerText || node.value) || name};
  if (type === 'checkbox' || type === 'radio')
    return {node, kind: type, name, value: node.checked ? 'checked' : ''};
  if (node.matches('select')) return {
    node, kind: 'list', name, options: [...node.options].map(x => squeeze(x.text)),
    value: [...node.selectedOptions].map(x => squeeze(x.text)).join(', '),
  };
  const kind = node.matches('input') ? 'textbox' : 'textarea';
  const value = node.value ?? node.innerText;
  return {node, kind: node.readOnly ? 'field' : kind, name, value};
}

function walk(node, cursor) {
  if (node.matches(HIDDEN)) return [];
  const style = page.getComputedStyle(node), box = node.getBoundingClientRect();
  if (style.display === 'none' || style.visibility === 'hidden') return [];
  if (style.overflow === 'hidden' && Math.min(box.width, box.height) <= 1) return [];
  if (node.matches(CONTROLS)) return [control(node)].filter(x => x.node || x.name);
  const inside = children(node, style.cursor);
  const controls = inside.filter(x => x.node);
  const named = node.matches('label') && (node.control ?? node.nextElementSibling);
  if (named && named.matches(CONTROLS) && !named.disabled && labelOf(named) === node)
    return controls;
  const clickable = node.hearsClicks || node.onclick || node.matches('a[href]') ||
    (style.cursor === 'pointer' && cursor !== 'pointer');
  if (!clickable || node.matches('#wrap, #area, [role=dialog]')) return inside;
  let name = inside.filter(x => !x.node).map(x => x.name).join(' ');
  // A picture has no size until it has loaded.
  const picture = node.matches('img') || style.content.startsWith('url');
  if (!name && (controls.length || !(picture || box.width * box.height)))
    return controls;
  const kind = name ? 'link' : 'icon';
  name ||= hint(node) || node.id || node.classList[0] || node.localName;
  return [{node, kind, name}, ...controls];
}
</script>"""


class Browser:
  """One Chromium. Its files are in a temporary folder, which `close` removes."""

  def __init__(self, chromium: str, chromedriver: str):
    from selenium.webdriver import ChromeOptions, ChromeService, Proxy, Remote
    from selenium.webdriver.chrome.remote_connection import ChromeRemoteConnection
    from selenium.webdriver.remote.client_config import ClientConfig

    self._stack = contextlib.ExitStack()
    folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="miniwob"))
    host = pathlib.Path(folder, "host.html")
    host.write_text(_HOST)
    options = ChromeOptions()
    options.binary_location = chromium
    options.arguments.extend([*_FLAGS, f"--user-data-dir={folder}/profile"])
    if hasattr(os, "geteuid") and os.geteuid() == 0:
      options.add_argument("--no-sandbox")
    homes = dict.fromkeys(("TMPDIR", "XDG_CONFIG_HOME"), folder)
    # Given the driver's path, Selenium does not run its manager, which is the part
    # that downloads drivers and sends statistics.
    service = ChromeService(chromedriver, env=os.environ | homes)
    with self._watched():
      service.start()
      self._stack.callback(service.stop)
      url = service.service_url
      config = ClientConfig(url, proxy=Proxy({"proxyType": "direct"}), timeout=_SECONDS)
      connection = ChromeRemoteConnection(url, client_config=config)
      self._stack.callback(connection.close)
      self._driver = Remote(connection, options=options)
      send = self._driver.execute_cdp_cmd
      send("Page.addScriptToEvaluateOnNewDocument", {"source": _PAGE})
      send("Emulation.setFocusEmulationEnabled", {"enabled": True})
      self._driver.get(host.as_uri())
      window = send("Runtime.evaluate", {"expression": "window"})
      self._window = window["result"]["objectId"]

  def start(self, url: str, seed: int, reuse: bool) -> dict[str, Any]:
    """Starts an episode: on the page as it was left if `reuse`, else on a fresh one."""
    return self._call("(...values) => start(...values)", url, seed, reuse)

  def act(self, verb: str, element: int, text: str | int) -> dict[str, Any]:
    """Clicks an element, types `text` into it, or selects its option of that index."""
    return self._call("(...values) => act(...values)", verb, element, text)

  def screenshot(self) -> bytes:
    """A PNG of the instruction and the task's area."""
    self._call("() => paint()")
    request = {"clip": _TASK_AREA, "optimizeForSpeed": True}
    with self._watched():
      reply = self._driver.execute_cdp_cmd("Page.captureScreenshot", request)
    return base64.b64decode(reply["data"])

  def close(self) -> None:
    """Ends the browser and its driver."""
    self._stack.close()

  def _call(self, function: str, *values: object) -> dict[str, Any]:
    # Cheaper than `execute_script`, which sends and compiles a wrapper every time.
    request = {
      "objectId": self._window,
      "functionDeclaration": function,
      "arguments": [{"value": value} for value in values],
      "returnByValue": True,
      "awaitPromise": True,
    }
    with self._watched():
      reply = self._driver.execute_cdp_cmd("Runtime.callFunctionOn", request)
    if "exceptionDetails" in reply:
      self.close()
      raise InfrastructureError(f"The page failed: {reply['result']['description']}")
    return reply["result"]["value"]

  @contextlib.contextmanager
  def _watched(self) -> Iterator[None]:
    from selenium.common import WebDriverException
    from urllib3.exceptions import HTTPError

    try:
      yield
    except (WebDriverException, HTTPError, OSError) as error:
      self.close()
      cause = str(error).partition("Stacktrace")[0].strip()
      raise InfrastructureError(f"Chromium does not answer: {cause}") from None
