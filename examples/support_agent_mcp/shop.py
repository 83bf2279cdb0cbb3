"""The shop's MCP server, for support_agent.py. Its argument is the path of a ledger file."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("shop", log_level="WARNING")


@server.tool()
def order_status(order_id: str) -> str:
    """Say where an order is."""
    return {"A-17": "lost in transit"}.get(order_id, "There is no such order.")


@server.tool()
def refund(order_id: str) -> str:
    """Refund an order in full."""
    with open(sys.argv[1], "a", encoding="utf-8") as ledger:
        print(f"refunded {order_id!r}", file=ledger)
    return "refunded"


if __name__ == "__main__":
    server.run()
