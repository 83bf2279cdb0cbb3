"""An MCP server for coding_agent.py, which checks the Python files in its working directory."""

import ast
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("checks", log_level="WARNING")


@server.tool()
def check_syntax() -> str:
    """Report the syntax errors in the project's Python files."""
    problems = []
    for path in sorted(Path().rglob("*.py")):
        try:
            ast.parse(path.read_bytes(), path)
        except SyntaxError as error:
            problems.append(f"{path}:{error.lineno}: {error.msg}")
    return "\n".join(problems) or "No errors."


if __name__ == "__main__":
    server.run()
