"""A store on a Redis server, for a fleet."""

import asyncio
import json
import math
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from stackllm import LoopLocal, StoreUnavailableError

from .._shared.settings import require_positive
from ._outage import PAUSE, unavailable
from ._protocol import REPEAT_SECONDS, Entry, Shortfall, Ticket

_MAX_CONNECTIONS = 16


class RedisStore:
    """`url` is redis-py's: `redis://`, `rediss://` or `unix://`. Every key starts with `prefix`.

    A command that takes longer than `timeout` seconds has failed.
    """

    def __init__(self, url: str, *, prefix: str = "stackllm", timeout: float = 5.0) -> None:
        self._url = url.strip()
        self.prefix = prefix
        self.timeout = timeout
        require_positive(self, "timeout")
        self._address, self._password = _read_url(self._url)
        self._session = LoopLocal(partial(_Session, self._url, _script()), _Session.aclose)
        self._hung_until = 0.0

    async def reserve(
        self,
        entries: Sequence[Entry],
        limits: Mapping[str, int],
        now: float,
        ticket: Ticket | None = None,
    ) -> list[Shortfall]:
        keys, call = _script_input(f"{self.prefix}:v1", entries, limits, now, ticket)
        rows = await self._run(lambda session: session.meters(keys, [call]))
        return [Shortfall(list(limits)[index], used, float(until)) for index, used, until in rows]

    async def write(self, entries: Sequence[Entry], now: float) -> None:
        await self.reserve(entries, {}, now)

    async def get(self, key: str, now: float) -> bytes | None:
        stored = await self._run(lambda session: session.redis.get(f"{self.prefix}:v1:{key}"))
        expires, _, value = bytes(stored or b"").partition(b" ")
        try:
            return value if float(expires) > now else None
        except ValueError:
            return None

    async def put(self, key: str, value: bytes, expires: float, now: float) -> None:
        name, stored = f"{self.prefix}:v1:{key}", b"%a %b" % (expires, value)
        seconds = None if expires == math.inf else max(1, math.ceil(expires - now))
        await self._run(lambda session: session.redis.set(name, stored, ex=seconds))

    async def aclose(self) -> None:
        await self._session.aclose()

    def __repr__(self) -> str:
        return f"RedisStore({self._address!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), prefix=self.prefix, timeout=self.timeout), (self._url,)

    async def _run(self, command: Callable[["_Session"], Awaitable[Any]]) -> Any:
        import redis

        silent = f"Redis at {self._address} gave no answer within {self.timeout:g} s"
        if time.monotonic() < self._hung_until:  # or each queued call would wait in turn
            raise unavailable(silent)
        try:
            return await (await self._session.get()).run(command, self.timeout)
        except (TimeoutError, redis.TimeoutError):
            self._hung_until = time.monotonic() + PAUSE
            failure = unavailable(silent)
        except (redis.RedisError, OSError) as error:
            said = str(error).replace(self._password, "***") if self._password else str(error)
            passing = isinstance(error, redis.ConnectionError | redis.ReadOnlyError | OSError)
            lasting = isinstance(error, redis.AuthenticationError) or not passing
            problem = f"Redis at {self._address} failed: {said.rstrip('.')}"
            failure = StoreUnavailableError(problem) if lasting else unavailable(problem)
        raise failure  # outside the handlers, so that no unscrubbed context goes with it


class _Session:
    """One loop's connections. Closing waits for the last command, which may be another client's."""

    def __init__(self, url: str, script: str) -> None:
        from redis.asyncio import Redis

        # run() has the timeout: redis-py's uses wait_for, which can lose a cancellation on 3.11.
        self.redis: Any = Redis.from_url(url, socket_timeout=None)
        self.meters = self.redis.register_script(script)
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._users = 0
        self._closing = False

    async def run(self, command: Callable[["_Session"], Awaitable[Any]], timeout: float) -> Any:
        import redis

        self._users += 1
        try:
            async with asyncio.timeout(timeout), self._slots:
                try:
                    return await command(self)
                except redis.ConnectionError:  # perhaps just a connection from before a restart
                    await self.redis.connection_pool.disconnect(inuse_connections=False)
                    return await command(self)
        finally:
            self._users -= 1
            if self._closing:
                await self.aclose()

    async def aclose(self) -> None:
        self._closing = True
        if not self._users:
            await self.redis.aclose()


def _read_url(url: str) -> tuple[str, str | None]:
    """The URL as it may be shown, and its password. No error quotes the URL."""
    try:
        from redis.asyncio.connection import parse_url
    except ImportError:
        raise ImportError("a Redis store needs redis-py: pip install 'stackllm[redis]'") from None
    try:
        parts, settings = urlsplit(url), parse_url(url)
        # An unescaped / ? or # ends the host early, and leaves the password in what we would show.
        if "@" not in parts.path + parts.query + parts.fragment:
            address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            return address, settings.get("password")
    except ValueError:
        pass
    raise ValueError(
        "the store's URL must look like redis://user:password@host:6379/0, "
        "with any / ? # @ [ or ] in the password percent-encoded"
    )


@cache
def _script() -> str:
    with open(os.path.join(os.path.dirname(__file__), "meters.lua"), encoding="utf-8") as file:
        return file.read()


def _script_input(
    prefix: str,
    entries: Sequence[Entry],
    limits: Mapping[str, int],
    now: float,
    ticket: Ticket | None,
) -> tuple[list[str], str]:
    """The keys and the one argument of meters.lua, which finds a key by its position from 1."""
    meters = dict.fromkeys([*limits, *(entry.meter for entry in entries)])
    keys = [f"{prefix}:{m}:{part}" for m in meters for part in ("expiry", "amounts", "waiting")]
    position = {meter: 3 * index + 1 for index, meter in enumerate(meters)}
    rows = []
    for meter, id, amount, expires, kind in entries:
        if kind == "spent":
            keys.append(f"{prefix}:counted:{meter}:{id}")
        row = {"id": id, "amount": str(amount), "expires": str(expires), "kind": kind}
        rows.append({**row, "key": position[meter], "counted": len(keys)})
    call = {
        "now": str(now),
        "meters": list(position.values()),
        "entries": rows,
        "limits": [{"key": position[m], "amount": str(limit)} for m, limit in limits.items()],
        "ticket": {"since": str(ticket.since), "expires": str(ticket.expires)} if ticket else False,
        "repeat_seconds": REPEAT_SECONDS,
    }
    return keys, json.dumps(call)
