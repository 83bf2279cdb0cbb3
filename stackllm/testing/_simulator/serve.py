"""A simulator behind a real socket, for clients that take a URL and not a transport."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import AsyncIterable, Iterator
from typing import Any, cast

import h11
import httpx

SERVED = "stackllm.served"
"""The extension that marks a request as having come over a socket."""

_HOST = "127.0.0.1"
_BACKLOG = 4096


@contextlib.contextmanager
def listening(simulator: httpx.AsyncBaseTransport, port: int) -> Iterator[str]:
    """Serve a transport on loopback from a thread, and give the base URL."""
    with socket.create_server((_HOST, port), backlog=_BACKLOG) as listener:
        url = f"http://{_HOST}:{listener.getsockname()[1]}"
        loop, stop = asyncio.new_event_loop(), asyncio.Event()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(_accept(simulator, listener, url, stop))

        thread = threading.Thread(target=run, name="stackllm-simulator", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


async def _accept(
    simulator: httpx.AsyncBaseTransport, listener: socket.socket, url: str, stop: asyncio.Event
) -> None:
    server = await asyncio.get_running_loop().create_server(
        lambda: _Connection(simulator, url), sock=listener, backlog=_BACKLOG
    )
    await stop.wait()
    # Let just-accepted connections start their tasks, so that the runner can cancel them.
    asyncio.get_running_loop().remove_reader(listener)
    for _ in range(3):
        await asyncio.sleep(0)
    server.close()


class _Connection(asyncio.Protocol):
    def __init__(self, simulator: httpx.AsyncBaseTransport, url: str) -> None:
        self._simulator = simulator
        self._url = url
        self._http = h11.Connection(h11.SERVER)
        self._arrived = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        # asyncio sets TCP_NODELAY only on sockets that it made. Without it a reply waits 40 ms.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._task = asyncio.create_task(self._converse())

    def data_received(self, data: bytes) -> None:
        self._http.receive_data(data)
        self._arrived.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._task.cancel()  # this also ends a scripted stall

    async def _converse(self) -> None:
        try:
            await self._answer(await self._request())
            while self._http.our_state is h11.DONE:  # else the client asked us to close
                self._http.start_next_cycle()
                await self._answer(await self._request())
        except (h11.RemoteProtocolError, httpx.InvalidURL):
            self._send(h11.Response(status_code=400, headers=[("content-length", "0")]))
        except httpx.TransportError:
            pass  # the script drops the connection
        except asyncio.CancelledError:
            self._transport.abort()  # close() would wait for a client that has stopped reading
        finally:
            self._transport.close()

    async def _request(self) -> httpx.Request:
        head, body = await self._event(), bytearray()
        if self._http.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self._event(), h11.Data):
            body += event.data
        target = head.target.decode()  # a whole URL, if the client takes us for its proxy
        return httpx.Request(
            head.method.decode(),
            target if target.startswith("http://") else self._url + target,
            headers=list(head.headers),
            content=bytes(body),
            extensions={SERVED: True},
        )

    async def _event(self) -> Any:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._arrived.clear()
            await self._arrived.wait()
        return event

    async def _answer(self, request: httpx.Request) -> None:
        response = await self._simulator.handle_async_request(request)
        self._send(h11.Response(status_code=response.status_code, headers=response.headers.raw))
        if request.method != "HEAD":
            async for chunk in cast("AsyncIterable[bytes]", response.stream):
                self._send(h11.Data(data=chunk))
        self._send(h11.EndOfMessage())

    def _send(self, event: h11.Event) -> None:
        self._transport.write(self._http.send(event) or b"")
