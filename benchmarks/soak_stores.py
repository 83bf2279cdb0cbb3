"""The soak's stores, and what it does to them. Run as a module, it holds reservations for ever."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from stackllm import Anthropic, Client, Gemini, OpenAI, Provider
from stackllm.middleware import (
    Budget,
    Entry,
    MemoryStore,
    RateLimit,
    RedisStore,
    Shortfall,
    SQLiteStore,
    Store,
)

from .processes import running

SLOTS = 100
HELD_SLOTS = 50
LEASE_SECONDS = 3.0


def providers(url: str, **options: Any) -> list[Provider]:
    models = {Anthropic: "claude-sonnet-4-5", OpenAI: "gpt-5", Gemini: "gemini-2.5-flash"}
    return [kind(model, api_key="soak", base_url=url, **options) for kind, model in models.items()]


def limiters(store: Store | str) -> tuple[Budget, RateLimit]:
    """Every call reserves in both, but only the slots ever run out."""
    shared: dict[str, Any] = {"store": store, "lease": LEASE_SECONDS}
    limit = RateLimit(max_concurrency=SLOTS, tokens_per_minute=10**12, **shared)
    return Budget(tokens=10**12, usd=10**6, **shared), limit


def watched(location: str | None, unsettled: set[tuple[str, str]]) -> Store:
    """A store that keeps its open entries in `unsettled`, where no lease can hide a leak."""
    sqlite = (location or "").removeprefix("sqlite:///")
    base: Any = MemoryStore if not location else RedisStore if sqlite == location else SQLiteStore

    def note(entries: Sequence[Entry]) -> None:
        for entry in entries:
            is_open = entry.kind == "open" and entry.amount
            (unsettled.add if is_open else unsettled.discard)((entry.meter, entry.id))

    class Watched(base):  # type: ignore[misc]
        async def reserve(self, entries: Sequence[Entry], *more: Any) -> list[Shortfall]:
            shortfalls: list[Shortfall] = await super().reserve(entries, *more)
            note(() if shortfalls else entries)
            return shortfalls

        async def write(self, entries: Sequence[Entry], now: float) -> None:
            await super().write(entries, now)
            note(entries)

    return Watched(sqlite) if location else Watched()


class Redis(contextlib.ExitStack):
    """A redis-server of our own, which saves nothing."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"redis://127.0.0.1:{port}"
        self._options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]

    def start(self) -> None:
        server = self.enter_context(running("redis-server", *self._options))
        if not any("ready to accept" in line.lower() for line in server.stdout or ()):
            raise RuntimeError("redis-server didn't start")

    async def restart(self) -> None:
        self.close()
        await asyncio.sleep(1)
        await asyncio.to_thread(self.start)


async def _hold(url: str, store: str) -> None:
    reserved = asyncio.Barrier(HELD_SLOTS)

    async def hang(*_: object) -> NoReturn:
        if await reserved.wait() == 0:
            print("holding", flush=True)
        await asyncio.sleep(3600)
        raise SystemExit

    client = Client(providers(url)[0], layers=[*limiters(store), hang])
    await asyncio.gather(*(client.complete("Hi", max_tokens=9) for _ in range(HELD_SLOTS)))


if __name__ == "__main__":
    asyncio.run(_hold(*sys.argv[1:]))
