"""A store on a Redis server, for a fleet."""

import encodings.idna  # noqa: F401  (or the worker would import it, perhaps during a fork)
import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from stackllm import StoreUnavailableError

from .._shared.settings import require_positive
from ._outage import unavailable
from ._protocol import REPEAT_SECONDS, Entry, Shortfall, Ticket
from ._worker import shared_worker

_Command = tuple[str | bytes | int, ...]


class RedisStore:
    """`url` is redis-py's: `redis://`, `rediss://` or `unix://`. Every key starts with `prefix`.

    The store is down if the server is silent for `timeout` seconds.
    """

    def __init__(self, url: str, *, prefix: str = "stackllm", timeout: float = 5.0) -> None:
        self._url = url.strip()
        self.prefix = prefix
        self.timeout = timeout
        require_positive(self, "timeout")
        self._address, settings = _read_url(self._url)
        server = settings.get("path") or (settings.get("host"), settings.get("port", 6379))
        self.location = server, settings.get("db", 0), prefix
        self._worker = shared_worker(_Connection, timeout, self._url)

    async def reserve(
        self,
        entries: Sequence[Entry],
        limits: Mapping[str, int],
        now: float,
        ticket: Ticket | None = None,
    ) -> list[Shortfall]:
        rows = await self._meters(*_script_input(f"{self.prefix}:v1", entries, limits, now, ticket))
        return [Shortfall(list(limits)[index], used, float(until)) for index, used, until in rows]

    async def write(self, entries: Sequence[Entry], now: float) -> None:
        await self.reserve(entries, {}, now)

    async def get(self, key: str, now: float) -> bytes | None:
        stored = await self._worker.get().run(("GET", f"{self.prefix}:v1:{key}"))
        expires, _, value = bytes(stored or b"").partition(b" ")
        try:
            return value if float(expires) > now else None
        except ValueError:
            return None

    async def put(self, key: str, value: bytes, expires: float, now: float) -> None:
        name, stored = f"{self.prefix}:v1:{key}", b"%a %b" % (expires, value)
        ttl = () if expires == math.inf else ("EX", max(1, math.ceil(expires - now)))
        await self._worker.get().run(("SET", name, stored, *ttl))

    async def aclose(self) -> None:
        await self._worker.get().aclose()

    def __repr__(self) -> str:
        return f"RedisStore({self._address!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), prefix=self.prefix, timeout=self.timeout), (self._url,)

    async def reset_meter(self, meter: str, running: str, now: float) -> None:
        await self._meters(self._keys(meter, running), json.dumps({"reset": True, "now": str(now)}))

    async def expire_by(self, meter: str, latest: float) -> None:
        await self._meters(self._keys(meter), json.dumps({"expire_by": str(latest)}))

    def _keys(self, *meters: str) -> list[str]:
        return [f"{self.prefix}:v1:{m}:{part}" for m in meters for part in ("expiry", "amounts")]

    async def _meters(self, keys: Sequence[str], call: str) -> Any:
        return await self._worker.get().run(("EVALSHA", _script_digest(), len(keys), *keys, call))


class _Connection:
    """One connection, on which each batch of commands is pipelined."""

    def __init__(self, timeout: float, url: str) -> None:
        from redis import ConnectionPool

        self._timeout = timeout
        self._address, settings = _read_url(url)
        self._password = settings.get("password")
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        self._redis: Any = ConnectionPool.from_url(url, **timeouts).make_connection()

    def execute(self, commands: Sequence[_Command]) -> Sequence[Any]:
        import redis

        try:
            try:
                replies = self._exchange(commands or [("PING",)])
            except redis.ConnectionError:  # the connection may date from before a restart
                replies = self._exchange(commands or [("PING",)])
            if unrun := [i for i, reply in enumerate(replies) if _lacks_script(reply)]:
                again = [("SCRIPT", "LOAD", _script()), *(commands[i] for i in unrun)]
                for index, reply in zip(unrun, self._exchange(again)[1:], strict=True):
                    replies[index] = reply
            return [self._failure(r) if isinstance(r, Exception) else r for r in replies]
        except (redis.RedisError, OSError) as error:
            failure = self._failure(error)
        raise failure  # outside the handler, so that no unscrubbed context goes with it

    def close(self) -> None:
        self._redis.disconnect()

    def _exchange(self, commands: Sequence[_Command]) -> list[Any]:
        """Each command's reply, which is an exception if the server refused that command."""
        import redis

        replies: list[Any] = []
        try:
            self._redis.send_packed_command(self._redis.pack_commands(commands))
            for _ in commands:
                try:
                    replies.append(self._redis.read_response(disable_decoding=True))
                except redis.ResponseError as error:
                    replies.append(error)
        except BaseException:
            self.close()  # or the unread replies would be taken for those of later commands
            raise
        if any(isinstance(reply, redis.ReadOnlyError) for reply in replies):
            self.close()  # after a failover, reconnecting reaches the new primary
        return replies

    def _failure(self, error: Exception) -> StoreUnavailableError:
        import redis

        if isinstance(error, redis.TimeoutError | TimeoutError):
            return unavailable(
                f"Redis at {self._address} gave no answer within {self._timeout:g} s"
            )
        said = str(error).replace(self._password, "***") if self._password else str(error)
        passing = isinstance(error, redis.ConnectionError | redis.ReadOnlyError | OSError)
        lasting = isinstance(error, redis.AuthenticationError) or not passing
        problem = f"Redis at {self._address} failed: {said.rstrip('.')}"
        return StoreUnavailableError(problem) if lasting else unavailable(problem)


def _lacks_script(reply: object) -> bool:
    from redis.exceptions import NoScriptError

    return isinstance(reply, NoScriptError)


def _read_url(url: str) -> tuple[str, Mapping[str, Any]]:
    """The URL as it may be shown, and its settings. No error quotes the URL."""
    try:
        from redis.asyncio.connection import parse_url
    except ImportError:
        raise ImportError("a Redis store needs redis-py: pip install 'stackllm[redis]'") from None
    try:
        parts, settings = urlsplit(url), parse_url(url)
        # An unescaped / ? or # ends the host early, and leaves the password in what we would show.
        if "@" not in parts.path + parts.query + parts.fragment:
            address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            return address, settings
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


@cache
def _script_digest() -> str:
    return hashlib.sha1(_script().encode(), usedforsecurity=False).hexdigest()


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
