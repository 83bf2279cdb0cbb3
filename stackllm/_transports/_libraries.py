"""The adapter between httpx and httpx2, the fork that the vendors' SDKs use.

The two have the same interface, but each accepts and catches only its own classes. Both are typed
here as httpx. httpx2 is never imported: if one of its objects exists, it is loaded already.
"""

import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Iterator
from types import ModuleType
from typing import Any

import httpx

from . import AsyncTransport


def library_of(thing: object) -> ModuleType:
    """The library of a request, a transport or an error. httpx, if it belongs to neither."""
    fork = sys.modules.get("httpx2")
    is_forked = fork and isinstance(
        thing, (fork.Request, fork.AsyncBaseTransport, fork.BaseTransport, fork.HTTPError)
    )
    return fork if fork and is_forked else httpx


def respond(request: httpx.Request, status: int, headers: Any, body: object) -> httpx.Response:
    """A response in the request's library, whose bytes come from `for` or `async for` on `body`.

    Closing the response calls the body's `close()` or `aclose()`, if it has one.
    """
    library = library_of(request)
    response: httpx.Response = library.Response(
        status, headers=headers, stream=_stream_class(library)(body)
    )
    return response


async def send(transport: AsyncTransport, request: httpx.Request) -> httpx.Response:
    """Send through a transport of either library. The reply and its errors are in the request's."""
    if (theirs := library_of(transport)) is (ours := library_of(request)):
        response: httpx.Response = await transport.handle_async_request(request)
        return response
    with _errors_as(ours):
        response = await transport.handle_async_request(request_in(theirs, request))
    return _reply_to(request, response)


def send_sync(transport: httpx.BaseTransport, request: httpx.Request) -> httpx.Response:
    """`send`, for a sync transport."""
    if (theirs := library_of(transport)) is (ours := library_of(request)):
        return transport.handle_request(request)
    with _errors_as(ours):
        response = transport.handle_request(request_in(theirs, request))
    return _reply_to(request, response)


def request_in(library: ModuleType, request: httpx.Request) -> httpx.Request:
    """The same request, as an object of `library`. A body that wasn't read still streams."""
    if (source := library_of(request)) is library:
        return request
    is_read = isinstance(request.stream, source.ByteStream)
    body = library.ByteStream(request.read()) if is_read else _stream_class(library)(request.stream)
    converted: httpx.Request = library.Request(
        request.method, str(request.url), headers=request.headers.raw, stream=body
    )
    converted.extensions = request.extensions  # shared, since a transport may answer through them
    if is_read:
        converted.read()  # so that a transport finds `content`
    return converted


def error_in(library: ModuleType, error: BaseException) -> BaseException:
    """A network error as `library`'s class of the same name. Any other error is unchanged."""
    source = library_of(error)
    if source is library or not isinstance(error, source.RequestError):
        return error
    name = next(kind.__name__ for kind in type(error).__mro__ if hasattr(library, kind.__name__))
    converted: BaseException = getattr(library, name)(str(error))
    converted.__cause__ = error
    return converted


@contextlib.contextmanager
def _errors_as(library: ModuleType) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (converted := error_in(library, error)) is error:
            raise
        raise converted from error


def _reply_to(request: httpx.Request, response: httpx.Response) -> httpx.Response:
    headers = response.headers.copy()
    if response.is_stream_consumed:  # a mock's reply, which its library has decoded already
        headers.pop("content-encoding", None)
    reply = respond(request, response.status_code, headers.raw, _Body(response, request))
    reply.extensions = response.extensions
    return reply


class _Body:
    """A response's body, with its errors in the library of `request`."""

    def __init__(self, response: httpx.Response, request: httpx.Request) -> None:
        is_read = response.is_stream_consumed
        self._chunks: Any = httpx.ByteStream(response.content) if is_read else response.stream
        self._library = library_of(request)

    def __iter__(self) -> Iterator[bytes]:
        with _errors_as(self._library):
            yield from self._chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _errors_as(self._library):
            async for chunk in self._chunks:
                yield chunk

    def close(self) -> None:
        self._chunks.close()

    async def aclose(self) -> None:
        await self._chunks.aclose()


class _Stream:
    def __init__(self, body: Any) -> None:
        self._body = body

    def __iter__(self) -> Any:
        return iter(self._body)

    def __aiter__(self) -> Any:
        return aiter(self._body)

    def close(self) -> None:
        if hasattr(self._body, "close"):
            self._body.close()

    async def aclose(self) -> None:
        if hasattr(self._body, "aclose"):
            await self._body.aclose()


@functools.cache
def _stream_class(library: ModuleType) -> type:
    return type("Stream", (_Stream, library.SyncByteStream, library.AsyncByteStream), {})
