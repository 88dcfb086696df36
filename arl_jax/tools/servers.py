"""The tools of a Model Context Protocol server."""

import contextlib
import functools
import json
import shlex
import shutil
from typing import Any

from arl_jax._utils import imports
from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.tools.definition import Tool

_CONNECT_SECONDS = 60.0
_INTERNAL_ERROR = -32603  # Of JSON-RPC; the client also gives it for an HTTP 5xx.


class Server:
  """A connection to an MCP server, opened on first use and again after it is lost.

  `address` is a URL or a command. `timeout` is the seconds that a call may take.
  """

  def __init__(self, address: str, timeout: float) -> None:
    imports.require("mcp", "mcp")
    self._address, self._timeout = address, timeout
    self._command: list[str] = []
    if not address.startswith(("http://", "https://")):
      with contextlib.suppress(ValueError):
        self._command = shlex.split(address)
      if not self._command or not shutil.which(self._command[0]):
        raise UsageError(
          f"The MCP server {address!r} is neither a URL nor a command that can be run. "
          "Give http://HOST:PORT/mcp, or a command such as 'python server.py'."
        )
    self._stack = contextlib.ExitStack()
    self._client: Any = None
    self._tools: list[Tool] = []

  def tools(self) -> list[Tool]:
    """The tools that the server listed on connecting."""
    self._connect()
    return self._tools

  def close(self) -> None:
    """Disconnects, and stops the server if it was started here."""
    self._client = None
    # Closing a broken connection raises its error again, which was already reported.
    with contextlib.suppress(Exception):
      self._stack.close()

  def _connect(self) -> None:
    if self._client is not None:
      return
    import anyio.from_thread
    import mcp

    target: Any = self._address
    if self._command:
      program, *arguments = self._command
      target = mcp.StdioServerParameters(command=program, args=arguments)
    client = mcp.Client(
      target,
      read_timeout_seconds=_CONNECT_SECONDS,
      keep_open_on_network_error=not self._command,
    )
    try:
      self._portal = self._stack.enter_context(
        anyio.from_thread.start_blocking_portal()
      )
      self._stack.enter_context(self._portal.wrap_async_context_manager(client))
      self._tools = self._portal.call(self._list, client)
    except Exception as error:
      self.close()
      raise self._fault(error) from error
    self._client = client

  async def _list(self, client: Any) -> list[Tool]:
    page = await client.list_tools()
    listed = list(page.tools)
    while page.next_cursor:
      page = await client.list_tools(cursor=page.next_cursor)
      listed += page.tools
    return [
      Tool(
        x.name,
        x.description or "",
        x.input_schema,
        functools.partial(self._call, x.name),
      )
      for x in listed
    ]

  def _call(self, name: str, /, **arguments: Any) -> str:
    from mcp.shared import exceptions

    self._connect()
    try:
      result = self._portal.call(self._client.call_tool, name, arguments, self._timeout)
    except exceptions.RequestTimeoutError:
      # A server that is stuck in this call would fail the episodes that follow.
      self.close()
      return f"Error: {name} took more than {self._timeout:g} seconds."
    except (exceptions.ConnectionClosedError, exceptions.SessionNotFoundError) as error:
      self.close()
      # A server started here has no other client, so this call must have crashed it.
      if self._command:
        return f"Error: {name} crashed."
      raise self._fault(error) from error
    except exceptions.MCPError as error:
      if error.code == _INTERNAL_ERROR and not self._command:
        raise self._fault(error) from error
      return f"Error: {error.message}"
    texts, data = [_text(block) for block in result.content], result.structured_content
    if data is not None and not _repeats(data, texts):
      texts.append(json.dumps(data, ensure_ascii=False))
    text = "\n".join(texts)
    return f"Error: {text}" if result.is_error else text

  def _fault(self, error: BaseException) -> InfrastructureError:
    while isinstance(error, BaseExceptionGroup):
      error = error.exceptions[0]
    reason = getattr(error, "message", None) or repr(error)
    return InfrastructureError(
      f"The MCP server {self._address!r} does not answer ({reason}). Is it running?"
    )


def _repeats(data: Any, texts: list[str]) -> bool:
  """Whether structured data only says again what the texts say, as servers often do."""

  def parsed(text: str) -> Any:
    try:
      return json.loads(text)
    except (ValueError, RecursionError):
      return text

  forms = [y for x in (texts, [*map(parsed, texts)]) for y in (*x, x)]
  return bool(texts) and any(data in (x, {"result": x}) for x in forms)


def _text(block: Any) -> str:
  return getattr(getattr(block, "resource", block), "text", f"[{block.type}]")
