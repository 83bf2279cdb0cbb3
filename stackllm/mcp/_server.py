"""`MCPServer`: where a server is, and its tools as `ToolLoop` takes them."""

import contextlib
import hashlib
import json
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError
from pydantic_core import from_json, to_json

from .._records.blocks import TextBlock
from .._records.errors import InvalidRequestError, ToolError, ToolLoopError
from .._records.media import AudioBlock, DocumentBlock, ImageBlock, InlineSource
from .._records.media_types import PDF
from .._records.request import Request
from .._records.schema import tool_schema
from .._records.tools import FunctionTool, Tool
from .._records.wire import parse_headers
from .._util.loop_local import LoopLocal
from ..providers import Capabilities
from ._session import BOUNDED_UTF8, MAX_REPLY_BYTES, Session, Transport, describe, refuse_reply

_log = logging.getLogger("stackllm")


class _NoAnswerError(ConnectionError):
    for_model = "The MCP server didn't answer; the call may have run."


class _UnreachableError(ConnectionError):
    for_model = "The MCP server can't be reached, so nothing ran."


class _TimedOutError(TimeoutError):
    for_model = "The MCP server didn't answer in time; the call may have run."


class MCPServer:
    """An MCP server's tools, to list among `ToolLoop`'s. Make one with `stdio` or `http`.

    It connects at first use, connects again if the server dies, and closes with the client.
    `prefix` goes before each tool's name, and `only` picks tools by the server's own names.
    `timeout` is the seconds that one tool call may take. If an `optional` server can't be reached,
    the loop goes on without its tools, and a warning is logged.

    If a server takes over 2 seconds to list its tools again, its last list is used. A tool with an
    invalid schema is left out, with a warning. A result with `isError` acts as a `ToolError`.
    """

    revision = 0
    """Goes up whenever the server's tools may have changed, so that `ToolLoop` lists them again."""

    def __init__(
        self,
        label: str,
        transport: Callable[[], Transport],
        prefix: str,
        only: Iterable[str] | None,
        timeout: float,
        connect_timeout: float,
        optional: bool = False,
        /,
    ) -> None:
        for name, seconds in (("timeout", timeout), ("connect_timeout", connect_timeout)):
            if not (isinstance(seconds, int | float) and seconds > 0):
                raise ValueError(f"MCPServer's {name} must be above 0, not {seconds!r}")
        self._label, self._prefix, self._timeout = label, prefix or "", timeout
        self._only = None if only is None else [only] if isinstance(only, str) else list(only)
        self._arguments = (label, transport, prefix, self._only, timeout, connect_timeout, optional)
        self._optional = optional
        self._checked: dict[str, tuple[types.Tool, bool]] = {}
        """By name: each tool as it was last listed, and whether its schema is valid."""
        new_session = partial(
            Session, repr(self), transport, timeout, connect_timeout, self._note_change
        )
        self._sessions = LoopLocal(new_session, Session.aclose)

    @classmethod
    def stdio(
        cls,
        command: str | os.PathLike[str],
        *args: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        prefix: str = "",
        only: Iterable[str] | None = None,
        timeout: float = 60,
        connect_timeout: float = 30,
        optional: bool = False,
    ) -> Self:
        """A server run as a child process.

        Its environment is `env` and a few variables such as PATH and HOME, so it gets no API key
        that isn't passed here. It can't start under gevent's monkey patching.
        """
        parameters = StdioServerParameters(
            command=os.fspath(command),
            args=[os.fspath(arg) for arg in args],
            env=dict(env or {}),
            cwd=cwd,
            encoding=BOUNDED_UTF8,
        )
        label = f"stdio({Path(command).name!r})"  # the arguments may hold a secret
        return cls(
            label, partial(_stdio, parameters), prefix, only, timeout, connect_timeout, optional
        )

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
        only: Iterable[str] | None = None,
        timeout: float = 60,
        connect_timeout: float = 30,
        optional: bool = False,
    ) -> Self:
        """A server reached over streamable HTTP."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("MCPServer.http takes a URL that starts with http:// or https://")
        label = f"http({parts.netloc.rpartition('@')[2]!r})"  # the rest may hold a secret
        transport = partial(_http, url, dict(parse_headers(headers)), connect_timeout)
        return cls(label, transport, prefix, only, timeout, connect_timeout, optional)

    async def get_tools(self) -> list[FunctionTool]:
        """The server's tools, each with a function that calls it."""
        session = await self._sessions.get()
        try:
            listed = {tool.name: tool for tool in await session.tools(optional=self._optional)}
        except ConnectionError as error:
            if not self._optional:
                raise ToolLoopError(f"can't get the tools of {self!r}: {error}") from None
            _log.warning("going on without the tools of %r: %s", self, error)
            return []
        if unknown := [name for name in self._only or () if name not in listed]:
            raise InvalidRequestError(
                f"only= names {unknown[0]!r}, but the tools of {self!r} are {list(listed)}"
            )
        names = portable_names(listed, self._prefix)
        return [
            self._as_tool(tool, names[name])
            for name, tool in listed.items()
            if (self._only is None or name in self._only) and self._is_usable(tool)
        ]

    async def instructions(self) -> str | None:
        """What the server says about using it, to put in a system message if you trust it."""
        try:
            return await (await self._sessions.get()).instructions()
        except ConnectionError as error:
            if not self._optional:
                raise ToolLoopError(f"can't reach {self!r}: {error}") from None
            _log.warning("going on without the instructions of %r: %s", self, error)
            return None

    async def aclose(self) -> None:
        """Disconnect, and end any child process. The next use connects again."""
        await self._sessions.aclose()

    def __repr__(self) -> str:
        return f"MCPServer.{self._label}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _note_change(self) -> None:
        self.revision += 1

    def _is_usable(self, tool: types.Tool) -> bool:
        """Whether the tool's schema is valid. One that isn't would fail every request."""
        if tool.name not in self._checked or self._checked[tool.name][0] != tool:
            try:
                tool_schema(tool.input_schema, "inputSchema", None)
                self._checked[tool.name] = tool, True
            except InvalidRequestError as error:
                _log.warning("the tool %r of %r is left out: %s", tool.name, self, error)
                self._checked[tool.name] = tool, False
        return self._checked[tool.name][1]

    def _as_tool(self, tool: types.Tool, name: str) -> FunctionTool:
        async def run(request: Request, /, **arguments: Any) -> str | list[Block]:
            result = await self._call(tool.name, arguments)
            return content_of(result, request.provider.capabilities)

        description = tool.description or tool.title or ""
        hints = (
            tool.annotations.model_dump(by_alias=True, exclude_none=True)
            if tool.annotations
            else {}
        )
        return Tool.from_schema(
            run, name=name, description=description, parameters=tool.input_schema, annotations=hints
        )

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call a tool. The message of any failure says whether the tool may have run."""
        failure: Exception
        try:
            return await (await self._sessions.get()).call(name, arguments)
        except RequestTimeoutError:
            failure = _TimedOutError(
                f"the MCP server didn't answer within {self._timeout:g} s; the call may have run"
            )
        except ConnectionClosedError as error:
            failure = _NoAnswerError(
                f"the connection to the MCP server was lost ({describe(error)}); "
                "the call may have run"
            )
        except ConnectionError as error:
            failure = _UnreachableError(f"the MCP server can't be reached, so nothing ran: {error}")
        except MCPError as error:
            if error.code != types.INVALID_PARAMS:
                raise
            failure = ToolError(error.message)
        raise failure  # outside the handlers, so that no HTTP request stays on it as its context


def _stdio(parameters: StdioServerParameters) -> Transport:
    # A notebook's or a test runner's sys.stderr has no file descriptor to give to a child.
    return stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)


class _BoundedBody(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                refuse_reply()
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


@contextlib.asynccontextmanager
async def _http(url: str, headers: dict[str, str], connect_timeout: float) -> AsyncIterator[Any]:
    async def refuse_bad_credentials(response: httpx2.Response) -> None:
        # The SDK would report these as "Server returned an error response", with no status.
        if response.status_code in (401, 403) and response.request.method == "POST":
            raise httpx2.RequestError(f"HTTP {response.status_code}; check headers=")

    async def limit_size(response: httpx2.Response) -> None:
        is_events = response.headers.get("content-type", "").startswith("text/event-stream")
        if not is_events and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _BoundedBody(response.stream)

    # Uncompressed, so that the limit on a reply's bytes bounds its memory.
    headers = {"accept-encoding": "identity"} | headers
    timeout = httpx2.Timeout(connect_timeout, read=None)  # each request has its own limit
    hooks = {"response": [refuse_bad_credentials, limit_size]}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks=hooks) as client,
        streamable_http_client(
            url,
            http_client=client,
            keep_open_on_network_error=True,
            max_sse_event_size=MAX_REPLY_BYTES,
        ) as streams,
    ):
        yield streams


_MAX_LENGTH = 64
_REFUSED = re.compile(r"[^A-Za-z0-9_-]")


def portable_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """The name to offer for each of `names`. It is the same in every process.

    MCP allows dots, slashes and 128 characters. A name that would be too long, or the same as
    another once those are replaced, ends in a hash of the original.
    """
    if prefix[-1:].isalnum():
        prefix += "_"
    cleaned = {name: _cleaned(prefix + name) for name in names}
    uses = Counter(cleaned.values())
    for name, offered in cleaned.items():
        if len(offered) > _MAX_LENGTH or (uses[offered] > 1 and offered != prefix + name):
            digest = hashlib.sha256(ascii(prefix + name).encode()).hexdigest()[:8]
            cleaned[name] = f"{offered[: _MAX_LENGTH - 9]}_{digest}"
    return cleaned


def _cleaned(name: str) -> str:
    name = _REFUSED.sub("_", name)
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"  # Gemini refuses a leading digit


Block = TextBlock | ImageBlock | AudioBlock | DocumentBlock

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_AUDIO_TYPES = ("audio/wav", "audio/mpeg")


def content_of(result: types.CallToolResult, takes: Capabilities) -> str | list[Block]:
    """The result as text or blocks. For `isError` it raises `ToolError`, with the server's text."""
    parts = [_part(item, takes) for item in result.content]
    if (value := result.structured_content) is not None:
        # The SDK wraps any value that isn't an object, and repeats it as text for older clients.
        value = value["result"] if isinstance(value, dict) and list(value) == ["result"] else value
        values = [result.structured_content, value, *(value if isinstance(value, list) else ())]
        copies = {json.dumps(each, sort_keys=True) for each in values}
        parts = [part for part in parts if not (isinstance(part, str) and _is_among(part, copies))]
        parts.append(value if isinstance(value, str) else to_json(value).decode())
    texts = [part for part in parts if isinstance(part, str)]
    if result.is_error:
        raise ToolError("\n".join(texts) or "The tool failed, and gave no reason.")
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [TextBlock(text=part) if isinstance(part, str) else part for part in parts]


def _part(item: types.ContentBlock, takes: Capabilities) -> str | Block:
    if isinstance(item, types.TextContent):
        return item.text
    if isinstance(item, types.ImageContent | types.AudioContent):
        return _media(item.data, item.mime_type, takes)
    if isinstance(item, types.ResourceLink):
        return " ".join(filter(None, [f"[resource {item.name}: {item.uri}]", item.description]))
    if isinstance(item.resource, types.TextResourceContents):
        return item.resource.text
    return _media(item.resource.blob, item.resource.mime_type, takes)


def _media(data: str, media_type: str | None, takes: Capabilities) -> str | Block:
    """A block, or a note in place of media that the model can't take and the service refuses."""
    if data and media_type in _IMAGE_TYPES and takes.images:
        return ImageBlock(source=InlineSource(base64_data=data), media_type=media_type)
    if data and media_type in _AUDIO_TYPES and takes.audio:
        return AudioBlock(source=InlineSource(base64_data=data), media_type=media_type)
    if data and media_type == PDF and takes.documents:
        return DocumentBlock(source=InlineSource(base64_data=data))
    return f"[{media_type or 'binary'} content, which can't be shown to this model]"


def _is_among(text: str, copies: set[str]) -> bool:
    """Whether `text`, or the JSON value that it spells, is among these JSON texts."""
    try:
        return json.dumps(text) in copies or json.dumps(from_json(text), sort_keys=True) in copies
    except ValueError:
        return False
