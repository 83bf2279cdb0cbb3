"""The tools of an MCP server, for `ToolLoop`. It needs the extra: `pip install 'stackllm[mcp]'`."""

try:
    from ._server import MCPServer
except ImportError as error:
    raise ImportError(
        f"stackllm.mcp needs version 2 of the MCP SDK: pip install 'stackllm[mcp]' ({error})"
    ) from error

__all__ = ["MCPServer"]
