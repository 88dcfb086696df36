"""An MCP server for the tests: on stdio, or on the listening socket it is handed."""

import os
import socket
import sys
import time

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, TextContent

server = MCPServer("tests", log_level="CRITICAL")
total = 0


@server.tool()
def deposit(amount: int) -> int:
  """Adds to the total, and returns it."""
  global total
  total += amount
  return total


@server.tool()
def process(action: str) -> int:
  """Returns the process's id, unless it is told to fail, hang or crash."""
  if action == "fail":
    raise ValueError("It failed.")
  if action == "hang":
    time.sleep(60)
  if action == "crash":
    os._exit(1)
  return os.getpid()


@server.tool()
def survey() -> CallToolResult:
  """Gives a summary, and the data beside it."""
  summary = TextContent(type="text", text="Found 2.")
  return CallToolResult(content=[summary], structured_content={"rows": [3, 4]})


if __name__ == "__main__" and len(sys.argv) > 1:
  config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
  uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
elif __name__ == "__main__":
  server.run()
