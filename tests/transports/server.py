"""A loopback HTTP server that misbehaves on request.

A reply is a list of steps: bytes to send, seconds to wait, or an async function of the connection,
such as `close`, `reset` and `stall`.
"""

import asyncio
import contextlib
import os
import socket
import stat
import struct
from dataclasses import dataclass
from urllib.parse import urlsplit

END = b"0\r\n\r\n"


def head(status=200, **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode()


def whole(body, status=200, content_type="application/json", **headers):
    return [head(status, content_type=content_type, content_length=len(body), **headers) + body]


def chunked(**headers):
    return head(content_type="text/event-stream", transfer_encoding="chunked", **headers)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""


def streamed(pieces, **headers):
    return [chunked(**headers), *map(chunk, pieces), END]


async def close(reader, writer):
    writer.close()


async def reset(reader, writer):
    no_linger = struct.pack("ii", 1, 0)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    writer.transport.abort()


async def stall(reader, writer):
    """Say nothing until the client hangs up."""
    await reader.read()


def repeat(data, most=1 << 30):
    """Send `data` over and over, until the client hangs up or has had `most` bytes."""

    async def step(reader, writer):
        for _ in range(most // len(data)):
            writer.write(data)
            await writer.drain()
            await asyncio.sleep(0)
        writer.close()

    return step


def tunnel(target):
    """A proxy's answer to CONNECT. It leads to `target`, a `Server`, whatever was asked for."""

    async def pipe(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def step(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target.port)
        writer.write(head())
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    return [step]


@dataclass
class Received:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes
    connection: int

    @property
    def path(self):
        return urlsplit(self.target).path


class Server:
    """Gives its `replies` in turn, and the last one again and again.

    `greeting` is played before anything is read.
    """

    def __init__(self, *replies, tls=None, greeting=()):
        self.replies = list(replies)
        self.requests = []
        self.connections = 0
        self.tasks = set()
        self._tls = tls
        self._greeting = greeting

    async def __aenter__(self):
        self._listener = await asyncio.start_server(
            self._serve, "127.0.0.1", 0, ssl=self._tls, backlog=512
        )
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *exc_info):
        self._listener.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks)

    async def hung_up_on(self):
        await until(lambda: not self.tasks, "the client to close its connections")

    async def _serve(self, reader, writer):
        self.tasks.add(task := asyncio.current_task())
        self.connections = number = self.connections + 1
        try:
            await self._play(self._greeting, reader, writer)
            while not writer.is_closing():
                self.requests.append(await _read_request(reader, number))
                reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
                await self._play(reply, reader, writer)
        except (OSError, EOFError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            self.tasks.discard(task)

    async def _play(self, steps, reader, writer):
        for step in steps:
            if isinstance(step, bytes):
                writer.write(step)
                await writer.drain()
            else:
                await (step(reader, writer) if callable(step) else asyncio.sleep(step))


async def _read_request(reader, connection):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    return Received(*first.split()[:2], headers, body, connection)


async def until(condition, what):
    for _ in range(2000):
        if condition():
            return
        await asyncio.sleep(0.002)
    raise AssertionError(f"gave up waiting for {what}")


def open_sockets():
    """This process's sockets, by inode."""
    found = set()
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                found.add(status.st_ino)
    return found
