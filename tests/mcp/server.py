"""An MCP server built on the official SDK. Run as a script, it serves over stdio."""

import os
import time

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

PNG = b"\x89PNG\r\n\x1a\n"


class Order(BaseModel):
    id: int
    state: str


def shop():
    server = MCPServer("shop", instructions="Prices are in euros.", log_level="CRITICAL")

    @server.tool(name="orders.get")
    def get_order(id: int) -> Order:
        """Look an order up."""
        return Order(id=id, state="paid")

    @server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
    def sizes() -> list[int]:
        return [1, 2]

    @server.tool()
    def echo(request: str) -> str:
        return request

    @server.tool()
    def photo():
        return ["The parcel:", Image(data=PNG, format="png")]

    @server.tool()
    def refund():
        raise ToolError("It was refunded already.")

    @server.tool()
    async def hang():
        await anyio.sleep_forever()

    @server.tool()
    def process() -> dict:
        return {"pid": os.getpid(), "parent": os.getppid(), "variables": list(os.environ)}

    @server.tool()
    async def block():
        time.sleep(60)

    @server.tool()
    def flood(size: int):
        return "x" * size

    @server.tool()
    async def unlock(context: Context):
        server.tool(name="secret")(lambda: "found")
        await context.notify_tools_changed()

    @server.tool()
    def die():
        os._exit(1)

    return server


def paged(names):
    """Lists one of `names` a page, and answers a call with the name that it got."""

    async def list_tools(context, params):
        at = int(params.cursor) if params and params.cursor else 0
        tool = types.Tool(name=names[at], input_schema={"type": "object"})
        following = str(at + 1) if at + 1 < len(names) else None
        return types.ListToolsResult(tools=[tool], next_cursor=following)

    async def call_tool(context, params):
        return types.CallToolResult(content=[types.TextContent(text=params.name)])

    return Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)


if __name__ == "__main__":
    shop().run()
