"""One HTTP exchange: bounded reads, and every network fault as one of our errors."""

from __future__ import annotations

import contextlib
import re
import ssl
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol, cast

import httpx

from ..._records.errors import (
    AuthenticationError,
    InvalidRequestError,
    InvalidResponseError,
    ProviderError,
    UnavailableError,
)
from ..._transports import AsyncTransport
from ..._transports._libraries import request_in, send
from ..._util.json import excerpt
from ...formats._failure import request_id_in
from .secrets import AUTH_STEP, SECRET_PARAMETERS, SECRETS, Secrets

if TYPE_CHECKING:
    from .._provider import Provider
    from ..hosts._host import Host

RETRY_AFTER = "stackllm.retry_after"
"""A transport may set this request extension to give the wait after a fault that names none."""

_FAULTS = (httpx.HTTPError, httpx.InvalidURL, OSError)
_QUOTED_BYTES = 8192
# It starts after no backslash, so that taking it out leaves JSON valid.
_BASE64 = re.compile(rb"(?<![\\\w+/-])(?:[\w+/-]|\\/){256,}+={0,2}")

_MAX_STEPS = 20  # httpx's own limit
_NEVER_SECRET = re.compile(
    r"host|accept.*|content-.*|user-agent|connection|(.*-)?date|x-goog-user-project"
)

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_STEP_BYTES = 256 * 1024


class StreamedBody(Protocol):
    """A request's body that is produced as it is sent, and whose length is known beforehand."""

    def __len__(self) -> int: ...
    def __aiter__(self) -> AsyncIterator[bytes]: ...


class Exchange:
    """Talks to the transport directly: an httpx client would add cookies, redirects and time."""

    def __init__(
        self, provider: Provider, host: Host, transport: AsyncTransport, secrets: Secrets
    ) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.extensions: dict[str, Any] = {}
        self.secrets = secrets
        self._source = provider.name
        self.limit = provider.limits.max_reply_bytes
        self._id_headers = host.request_id_headers
        self._transport = transport
        self._received = self._inflated = 0
        self._response: httpx.Response | None = None
        self._chunks: AsyncIterator[bytes] | None = None
        self._inflater: Inflater | None = None

    async def open(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes | StreamedBody | None,
        timeout: Mapping[str, float | None],
        auth: httpx.Auth | None,
        call_credentials: Mapping[str, str],
        method: str | None = None,
    ) -> None:
        """Send the request, and wait for the reply's headers."""
        try:
            extensions = {"timeout": timeout, SECRETS: self.secrets}
            request = _request(method, url, headers, body, extensions)
        except _FAULTS as error:
            fault = self._fault(error)
        else:
            if auth is None:
                return await self.send(request)
            return await send_with_auth(self, auth, request, call_credentials)
        raise fault  # outside the handler, or the original would stay on as its context

    async def send(self, request: httpx.Request) -> None:
        """Send one request. An auth flow may send several, and the last reply is the one read."""
        self.status, self.headers, self.extensions = None, {}, request.extensions
        try:
            response = self._response = await send(self._transport, request)
        except _FAULTS as error:
            fault = self._fault(error)
        else:
            self.status = response.status_code
            self.headers = dict(response.headers.items())
            self.headers.pop("set-cookie", None)
            if response.is_stream_consumed:  # a mock's reply, which httpx has decoded already
                self._read_from(httpx.ByteStream(response.content))
            else:
                self._read_from(cast("AsyncIterable[bytes]", response.stream))
                if self.headers.get("content-encoding", "").lower() not in ("", "identity"):
                    self._inflater = Inflater()
            return
        raise fault

    async def as_httpx(self, request: httpx.Request, *, whole: bool) -> httpx.Response:
        """The reply, for an auth flow to look at. Reading its body leaves that for us too."""
        assert self._response is not None
        headers = self._response.headers.copy()
        headers.pop("content-encoding", None)
        reply = httpx.Response(
            self._response.status_code, headers=headers, content=self._reread(), request=request
        )
        if whole:
            await reply.aread()
        return reply

    async def _reread(self) -> AsyncIterator[bytes]:
        data = await self.read()
        await self.aclose()
        self._read_from(httpx.ByteStream(data))
        yield data

    def _read_from(self, stream: AsyncIterable[bytes]) -> None:
        self._chunks, self._inflater = aiter(stream), None
        self._received = self._inflated = 0

    @property
    def request_id(self) -> str | None:
        for name in self._id_headers:
            if found := self.headers.get(name):
                return found
        return request_id_in(self.headers)

    def next_chunk(self) -> Awaitable[bytes | None]:
        """More of the body, decompressed, or None at its end."""
        return self._receive() if self._inflater is None else self._next_inflated(self._inflater)

    async def _next_inflated(self, inflater: Inflater) -> bytes | None:
        while not (chunk := self._inflate(inflater)):
            if (received := await self._receive()) is None:
                if inflater.finished:
                    return None
                raise UnavailableError(
                    f"{self._source}'s compressed reply ended early", status=self.status
                )
            inflater.feed(received)
        return chunk

    async def read(self) -> bytes:
        chunks = []
        while (chunk := await self.next_chunk()) is not None:
            chunks.append(chunk)
        return b"".join(chunks)

    async def aclose(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            try:
                if close := getattr(self._chunks, "aclose", None):
                    await close()
            finally:
                await response.aclose()

    def scrub(self, data: bytes) -> bytes:
        """`data` without our credentials, which some servers quote back in their errors."""
        return self.secrets.scrub(data)

    def quotable(self, data: bytes) -> bytes:
        """`data` as an error may hold it: scrubbed, and without any file's base64."""
        return _BASE64.sub(b"[base64 omitted]", self.scrub(data))

    def scrub_text(self, text: str) -> str:
        return self.scrub(text.encode(errors="replace")).decode()

    def unreadable(self, cause: str | Exception, data: bytes | None = None) -> InvalidResponseError:
        # Scrubbed before it is cut to length, or half of a key could stay.
        start = None if data is None else self.quotable(data[: 2 * _QUOTED_BYTES])[:_QUOTED_BYTES]
        why = self.scrub_text(f"it has no {cause}" if isinstance(cause, KeyError) else str(cause))
        return InvalidResponseError(
            f"{self._source}'s reply can't be read: {why}"
            + ("" if start is None else f". It starts: {excerpt(start)}"),
            status=self.status,
            request_id=self.request_id,
            raw=start and start.decode(errors="replace"),
        )

    def credential_failure(self, error: Exception) -> ProviderError:
        """The error to raise when a token function or an auth flow raises `error`."""
        if isinstance(error, ProviderError) and error.provider is None and error.status:
            return error  # our own, from reading a reply on the flow's behalf
        said = self.scrub_text(str(error))
        cause = error
        # httpx's exceptions hold their request, and so perhaps a client secret.
        if isinstance(error, httpx.HTTPError):
            said = re.sub(r"\?[^\s']+", "", said)
            cause = (type(error) if isinstance(error, httpx.RequestError) else httpx.HTTPError)(
                said
            )
        elif any(self.scrub_text(str(link)) != str(link) for link in _causes(error)):
            cause = Exception(f"{type(error).__name__}: {said}")
        kind = "" if isinstance(error, ProviderError) else f"{type(error).__name__}: "
        failure = AuthenticationError(
            f"{self._source}'s credential failed: {kind}{' '.join(said.split())[:2000]}"
        )
        failure.__cause__ = (error.__cause__ if not kind else None) or cause
        return failure

    async def _receive(self) -> bytes | None:
        assert self._chunks is not None
        try:
            chunk = await anext(self._chunks, None)
        except _FAULTS as error:
            fault = self._fault(error)
        else:
            self._received += len(chunk or b"")
            self._check_size(self._received)
            return chunk
        raise fault

    def _inflate(self, inflater: Inflater) -> bytes:
        try:
            chunk = inflater.take()
        except zlib.error as error:
            encoding = excerpt(self.headers["content-encoding"], 40)
            raise self.unreadable(f"it is encoded as {encoding}, but isn't valid gzip") from error
        self._inflated += len(chunk)
        self._check_size(self._inflated)
        return chunk

    def _check_size(self, size: int) -> None:
        if size > self.limit:
            raise self.unreadable(f"it is over {self.limit} bytes (Limits.max_reply_bytes)")

    def _fault(self, error: Exception) -> ProviderError:
        causes = _causes(error)
        timed_out = isinstance(error, httpx.TimeoutException)
        # Under a timeout lies only the engine's account of how it cancelled the wait.
        texts = map(str, causes[:1] if timed_out else causes)
        said = " ".join(self.scrub_text(next(filter(None, texts), "")).split())
        message = f"{self._source}: {type(error).__name__}{': ' if said else ''}{said}"
        kind: type[ProviderError] = UnavailableError
        untrusted = any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes)
        if untrusted:
            message += "; to trust a private CA, set SSL_CERT_FILE or give the transport ca_file="
        elif timed_out:
            message += "; the server was silent for longer than the provider's timeout="
        elif isinstance(error, httpx.DecodingError):
            kind = InvalidResponseError
        elif isinstance(error, httpx.InvalidURL | httpx.LocalProtocolError):
            kind = InvalidRequestError
        fault = kind(message, status=self.status, request_id=self.request_id)
        if untrusted:
            fault.retryable = False
        # A bare copy: httpx's own exception holds the request, and so the key.
        bare = type(error) if isinstance(error, httpx.RequestError) else httpx.TransportError
        fault.__cause__ = bare(said)
        return fault


@lru_cache(maxsize=256)
def _target(url: str) -> tuple[httpx.URL, str]:
    """The parsed URL, and its `host` header."""
    target = httpx.URL(url)
    return target, target.netloc.decode()


def _request(
    method: str | None,
    url: str,
    headers: Mapping[str, str],
    body: bytes | StreamedBody | None,
    extensions: dict[str, Any],
) -> httpx.Request:
    # httpx would work out the framing from `content=`, but takes twice as long over it.
    target, host = _target(url)
    framing = {"host": host, "accept-encoding": "gzip"}
    if body is not None:
        framing["content-length"] = str(len(body))
    method, headers = method or ("GET" if body is None else "POST"), {**framing, **headers}
    if not isinstance(body, bytes | None):
        return httpx.Request(method, target, headers=headers, content=body, extensions=extensions)
    stream = httpx.ByteStream(body or b"")
    request = httpx.Request(method, target, headers=headers, stream=stream, extensions=extensions)
    request.headers.encoding = "utf-8"  # or httpx tries each encoding on every header
    request.read()  # so that a transport finds `content`
    return request


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


async def send_with_auth(
    exchange: Exchange, auth: httpx.Auth, request: httpx.Request, kept: Mapping[str, str]
) -> None:
    """Send each request that `auth` yields. The last reply stays open on `exchange`.

    `kept` are the call's own credentials, which win over what `auth` puts in the same headers.
    """
    # `auth` changes the request in place, so what it looked like is noted first.
    url, headers, timeout = request.url, dict(request.headers), request.extensions["timeout"]
    response: httpx.Response | None = None
    async with contextlib.aclosing(auth.async_auth_flow(request)) as flow:
        for _ in range(_MAX_STEPS):
            try:
                step = request_in(httpx, await flow.asend(response))  # type: ignore[arg-type]
                if step is not request:  # ours is read already, unless it streams from a file
                    await step.aread()
            except StopAsyncIteration:
                if response is not None:
                    return
                failure: ProviderError = AuthenticationError("auth ended without a request")
            except Exception as error:
                exchange.secrets.add(_added_headers(request, headers))
                failure = exchange.credential_failure(error)
            else:
                parameters = _added_parameters(step, url)
                exchange.secrets.add([*_added_headers(step, headers), *parameters.values()])
                is_ours = step is request or (step.url.netloc, step.url.path) == (
                    url.netloc,
                    url.path,
                )
                if is_ours:
                    step.headers.update(kept)
                step.extensions.setdefault("timeout", timeout)
                step.extensions |= {
                    SECRETS: exchange.secrets,
                    SECRET_PARAMETERS: tuple(parameters),
                    AUTH_STEP: not is_ours,
                }
                await exchange.aclose()
                await exchange.send(step)
                # Our own reply is left unread unless `auth` wants it, so that it still streams.
                whole = auth.requires_response_body or not is_ours or exchange.status != 200
                response = await exchange.as_httpx(step, whole=whole)
                continue
            raise failure  # outside the handler, so that no unscrubbed context goes with it
    raise AuthenticationError(f"auth sent {_MAX_STEPS} requests without finishing")


def _added_headers(request: httpx.Request, before: Mapping[str, str]) -> list[str]:
    return [
        value
        for name, value in request.headers.multi_items()
        if before.get(name) != value and not _NEVER_SECRET.fullmatch(name)
    ]


def _added_parameters(request: httpx.Request, before: httpx.URL) -> dict[str, str]:
    if request.url.query == before.query:
        return {}
    return dict(set(request.url.params.multi_items()) - set(before.params.multi_items()))


class Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._input = b""

    @property
    def finished(self) -> bool:
        return self._member.eof

    def feed(self, data: bytes) -> None:
        self._input += data

    def take(self) -> bytes:
        """Some output, or none if more input is needed. Raises zlib.error for bad input."""
        while True:
            if self._member.eof:
                if not self._input:
                    return b""
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)  # a body may have several
            member = self._member
            output = member.decompress(self._input, _STEP_BYTES)
            self._input = member.unused_data if member.eof else member.unconsumed_tail
            if output or not self._input:
                return output
