"""`MCPServer`: where a server is, and its tools as `ToolLoop` takes them."""

import contextlib
import hashlib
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
from .._records.media import PDF, AudioBlock, DocumentBlock, ImageBlock, InlineSource
from .._records.request import Request
from .._records.tools import FunctionTool, Tool
from .._records.wire import parse_headers
from .._util.loop_local import LoopLocal
from ..providers import Capabilities
from ._session import Session, Transport, describe


class MCPServer:
    """An MCP server's tools, to list among `ToolLoop`'s. Make one with `stdio` or `http`.

    It connects at first use, connects again if the server dies, and closes with the client.
    `prefix` goes before each tool's name, and `only` picks tools by the server's own names.
    `timeout` is the seconds that one tool call may take.
    """

    def __init__(
        self,
        label: str,
        transport: Callable[[], Transport],
        prefix: str,
        only: Iterable[str] | None,
        timeout: float,
        connect_timeout: float,
        /,
    ) -> None:
        for name, seconds in (("timeout", timeout), ("connect_timeout", connect_timeout)):
            if not (isinstance(seconds, int | float) and seconds > 0):
                raise ValueError(f"MCPServer's {name} must be above 0, not {seconds!r}")
        self._label, self._prefix, self._timeout = label, prefix or "", timeout
        self._only = None if only is None else [only] if isinstance(only, str) else list(only)
        self._arguments = (label, transport, prefix, self._only, timeout, connect_timeout)
        new_session = partial(Session, repr(self), transport, timeout, connect_timeout)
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
    ) -> Self:
        """A server run as a child process.

        Its environment is `env` and a few variables such as PATH and HOME, so it gets no API key
        that isn't passed here.
        """
        parameters = StdioServerParameters(
            command=os.fspath(command),
            args=[os.fspath(arg) for arg in args],
            env=dict(env or {}),
            cwd=cwd,
        )
        label = f"stdio({Path(command).name!r})"  # the arguments may hold a secret
        return cls(label, partial(_stdio, parameters), prefix, only, timeout, connect_timeout)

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
    ) -> Self:
        """A server reached over streamable HTTP."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("MCPServer.http takes a URL that starts with http:// or https://")
        label = f"http({parts.netloc.rpartition('@')[2]!r})"  # the rest may hold a secret
        transport = partial(_http, url, dict(parse_headers(headers)), connect_timeout)
        return cls(label, transport, prefix, only, timeout, connect_timeout)

    async def get_tools(self) -> list[FunctionTool]:
        """The server's tools, each with a function that calls it."""
        try:
            listed = {tool.name: tool for tool in await (await self._sessions.get()).tools()}
        except ConnectionError as error:
            raise ToolLoopError(f"can't get the tools of {self!r}: {error}") from None
        if unknown := [name for name in self._only or () if name not in listed]:
            raise InvalidRequestError(
                f"only= names {unknown[0]!r}, but the tools of {self!r} are {list(listed)}"
            )
        names = portable_names(listed, self._prefix)
        return [
            self._as_tool(tool, names[name])
            for name, tool in listed.items()
            if self._only is None or name in self._only
        ]

    async def aclose(self) -> None:
        """Disconnect, and end any child process. The next use connects again."""
        await self._sessions.aclose()

    def __repr__(self) -> str:
        return f"MCPServer.{self._label}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _as_tool(self, tool: types.Tool, name: str) -> FunctionTool:
        async def run(request: Request, /, **arguments: Any) -> str | list[Block]:
            result = await self._call(tool.name, arguments)
            return content_of(result, request.provider.capabilities)

        description = tool.description or tool.title or ""
        return Tool.from_schema(
            run, name=name, description=description, parameters=tool.input_schema
        )

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call a tool. The message of any failure says whether the tool may have run."""
        failure: Exception
        try:
            return await (await self._sessions.get()).call(name, arguments)
        except RequestTimeoutError:
            failure = TimeoutError(
                f"the MCP server didn't answer within {self._timeout:g} s; the call may have run"
            )
        except ConnectionClosedError as error:
            failure = ConnectionError(
                f"the connection to the MCP server was lost ({describe(error)}); "
                "the call may have run"
            )
        except ConnectionError as error:
            failure = ConnectionError(f"the MCP server can't be reached, so nothing ran: {error}")
        except MCPError as error:
            if error.code != types.INVALID_PARAMS:
                raise
            failure = ToolError(error.message)
        raise failure  # outside the handlers, so that no HTTP request stays on it as its context


def _stdio(parameters: StdioServerParameters) -> Transport:
    # A notebook's or a test runner's sys.stderr has no file descriptor to give to a child.
    return stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)


@contextlib.asynccontextmanager
async def _http(url: str, headers: dict[str, str], connect_timeout: float) -> AsyncIterator[Any]:
    async def refuse_bad_credentials(response: httpx2.Response) -> None:
        # The SDK would report these as "Server returned an error response", with no status.
        if response.status_code in (401, 403) and response.request.method == "POST":
            raise httpx2.RequestError(f"HTTP {response.status_code}; check headers=")

    timeout = httpx2.Timeout(connect_timeout, read=None)  # each request has its own limit
    hooks = {"response": [refuse_bad_credentials]}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks=hooks) as client,
        streamable_http_client(url, http_client=client, keep_open_on_network_error=True) as streams,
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
        copies = [result.structured_content, value, *(value if isinstance(value, list) else ())]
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


def _is_among(text: str, values: list[Any]) -> bool:
    try:
        return text in values or from_json(text) in values
    except ValueError:
        return False
