"""Tools that an agent calls: typed Python functions, and those of MCP servers."""

from arl_jax.tools.calls import BadCall, Call
from arl_jax.tools.definition import Tool, check_call, tool
from arl_jax.tools.parsing import parse_calls, write_calls
from arl_jax.tools.toolbox import Reply, Toolbox

__all__ = [
  "BadCall",
  "Call",
  "Reply",
  "Tool",
  "Toolbox",
  "check_call",
  "parse_calls",
  "tool",
  "write_calls",
]
