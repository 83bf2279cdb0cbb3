"""Just enough of an HTTP server, so that the client's cost is what gets measured."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

END = b"0\r\n\r\n"
_LIFETIME_SECONDS = 3600  # in case whoever started us is killed


class Received(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes


def head(status: int, headers: Mapping[str, object]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


async def serve(respond: Callable[[Received, asyncio.StreamWriter], Awaitable[None]]) -> None:
    """Listen on a free port, and print it."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
                fields = (line.partition(":") for line in lines)
                headers = {name.lower(): value.strip() for name, _, value in fields}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await respond(Received(first.split()[1], headers, body), writer)

    async with await asyncio.start_server(converse, "127.0.0.1", 0, backlog=4096) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.sleep(_LIFETIME_SECONDS)
