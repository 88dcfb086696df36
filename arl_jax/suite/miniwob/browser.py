"""Headless Chromium that runs MiniWoB++ pages. Each action is one DevTools call."""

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


class Browser:
  """One Chromium. Its files are in a temporary folder, which `close` removes."""

  def __init__(self, chromium: str, chromedriver: str):
    from selenium.webdriver import ChromeOptions, ChromeService, Proxy, Remote
    from selenium.webdriver.chrome.remote_connection import ChromeRemoteConnection
    from selenium.webdriver.remote.client_config import ClientConfig

    self._stack = contextlib.ExitStack()
    folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="miniwob"))
    host = pathlib.Path(folder, "host.html")
    host.write_text(_asset("host.html"))
    options = ChromeOptions()
    options.binary_location = chromium
    options.arguments.extend([*_FLAGS, f"--user-data-dir={folder}/profile"])
    if hasattr(os, "geteuid") and os.geteuid() == 0:
      options.add_argument("--no-sandbox")
    homes = dict.fromkeys(("TMPDIR", "XDG_CONFIG_HOME"), folder)
    # Given the driver's path, Selenium does not run its manager, which is the part
    # that downloads drivers and sends statistics.
    service = ChromeService(chromedriver, env=os.environ | homes)
    with self._closing_on_error():
      service.start()
      self._stack.callback(service.stop)
      url = service.service_url
      config = ClientConfig(url, proxy=Proxy({"proxyType": "direct"}), timeout=_SECONDS)
      connection = ChromeRemoteConnection(url, client_config=config)
      self._stack.callback(connection.close)
      self._driver = Remote(connection, options=options)
      send = self._driver.execute_cdp_cmd
      send("Page.addScriptToEvaluateOnNewDocument", {"source": _asset("page.js")})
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
    with self._closing_on_error():
      reply = self._driver.execute_cdp_cmd("Page.captureScreenshot", request)
    return base64.b64decode(reply["data"])

  def close(self) -> None:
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
    with self._closing_on_error():
      reply = self._driver.execute_cdp_cmd("Runtime.callFunctionOn", request)
    if "exceptionDetails" in reply:
      self.close()
      raise InfrastructureError(f"The page failed: {reply['result']['description']}")
    return reply["result"]["value"]

  @contextlib.contextmanager
  def _closing_on_error(self) -> Iterator[None]:
    from selenium.common import WebDriverException
    from urllib3.exceptions import HTTPError

    try:
      yield
    except (WebDriverException, HTTPError, OSError) as error:
      self.close()
      cause = str(error).partition("Stacktrace")[0].strip()
      raise InfrastructureError(f"Chromium does not answer: {cause}") from None


def _asset(name: str) -> str:
  return pathlib.Path(__file__).with_name(name).read_text()
