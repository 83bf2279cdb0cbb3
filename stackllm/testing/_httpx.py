"""Anthropic's and OpenAI's SDKs use httpx2, a fork whose clients take only its own classes."""

import functools
import sys
from types import ModuleType
from typing import Any

import httpx


def library_of(request: httpx.Request) -> ModuleType:
    fork = sys.modules.get("httpx2")
    return fork if fork and isinstance(request, fork.Request) else httpx


def respond(request: httpx.Request, status: int, headers: Any, body: object) -> httpx.Response:
    """A response whose bytes come from iterating `body`, with `for` or with `async for`."""
    library = library_of(request)
    response: httpx.Response = library.Response(
        status, headers=headers, stream=_stream_class(library)(body)
    )
    return response


def is_from_sdk(request: httpx.Request) -> bool:
    return "x-stainless-retry-count" in request.headers or "x-goog-api-client" in request.headers


class _Stream:
    def __init__(self, body: Any) -> None:
        self._body = body

    def __iter__(self) -> Any:
        return iter(self._body)

    def __aiter__(self) -> Any:
        return aiter(self._body)


@functools.cache
def _stream_class(library: ModuleType) -> type:
    return type("Stream", (_Stream, library.SyncByteStream, library.AsyncByteStream), {})
