"""Sending every call in the process to a simulator: our providers', and the vendors' SDKs'.

An SDK is caught where it would reach the network. So a transport of its own, such as a gateway's
or a cassette, still runs.
"""

import contextlib
import importlib
import importlib.util
import io
import re
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import httpx

from ...providers._http.connection import Connection
from ...providers.hosts._profile import recognise
from .serve import listening

_VENDOR_HOST = re.compile(r"api\.(anthropic|openai)\.com|generativelanguage\.googleapis\.com")
_BEDROCK_HOST = re.compile(r"bedrock-(runtime|mantle)\.[\w-]+\.(amazonaws\.com|api\.aws)")
# Bedrock's and Vertex's paths, which are the same at a private endpoint.
_CLOUD_PATH = re.compile(
    r"^/model/.+/(converse(-stream)?|invoke(-with-response-stream)?|count-tokens)\Z"
    r"|/publishers/[^/]+/models/[^/]+:\w+\Z"
)
_MODEL_PATH = re.compile(r"/(messages|chat/completions|responses|embeddings|models?|batches)\b")
_SDK_AGENT = re.compile(r"(Anthropic|OpenAI)\w*/Python")
_BOTOCORE_TIMEOUT = httpx.Timeout(60)  # its default, since a session doesn't expose its own


class _Patches(httpx.AsyncBaseTransport):
    """The simulators whose `patch()` blocks are open. The latest answers."""

    def __init__(self) -> None:
        self._simulators: list[Any] = []
        self._lock = threading.Lock()
        self._undo = contextlib.ExitStack()
        self._url: str | None = None

    @contextlib.contextmanager
    def to(self, simulator: httpx.AsyncBaseTransport) -> Iterator[None]:
        with self._lock:
            if not self._simulators:
                self._install()
            self._simulators.append(simulator)
            Connection.stand_in = simulator
        try:
            yield
        finally:
            with self._lock:  # blocks on different threads may end in any order
                del self._simulators[-1 - self._simulators[::-1].index(simulator)]
                Connection.stand_in = self._simulators[-1] if self._simulators else None
                if not self._simulators:
                    self._url = None
                    self._undo.close()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if (simulator := self._answering(request)) is None:
            raise httpx.ConnectError("the patch() block has ended")
        response: httpx.Response = await simulator.handle_async_request(request)
        return response

    def _answering(self, request: httpx.Request) -> Any:
        """The simulator for this request. None if it is some other service's, and should pass."""
        for simulator in self._simulators[-1:]:
            headers, url = request.headers, request.url
            if (
                _VENDOR_HOST.fullmatch(url.host)
                or _BEDROCK_HOST.fullmatch(url.host)
                or _CLOUD_PATH.search(url.path)
                or _SDK_AGENT.search(headers.get("user-agent", ""))
                or "google-genai-sdk" in headers.get("x-goog-api-client", "")
                # Frameworks replace the user agent, and unrelated SDKs send this header too.
                or ("x-stainless-lang" in headers and _MODEL_PATH.search(url.path))
                or (_MODEL_PATH.search(url.path) and recognise(str(url)))
            ):
                return simulator
        return None

    def _install(self) -> None:
        # Each is imported now, since an SDK may first import it inside the block.
        for name, hook in (
            ("httpx", self._hook_httpx),
            ("httpx2", self._hook_httpx),
            ("aiohttp", self._hook_aiohttp),
            ("botocore", self._hook_botocore),
        ):
            if importlib.util.find_spec(name):
                hook(importlib.import_module(name))

    def _hook_httpx(self, library: Any) -> None:
        send_sync = library.HTTPTransport.handle_request
        send = library.AsyncHTTPTransport.handle_async_request

        def handle(transport: object, request: httpx.Request) -> Any:
            if simulator := self._answering(request):
                return simulator.handle_request(request)
            return send_sync(transport, request)

        async def handle_async(transport: object, request: httpx.Request) -> Any:
            if simulator := self._answering(request):
                return await simulator.handle_async_request(request)
            return await send(transport, request)

        self._replace(library.HTTPTransport, "handle_request", handle)
        self._replace(library.AsyncHTTPTransport, "handle_async_request", handle_async)

    def _hook_aiohttp(self, aiohttp: Any) -> None:
        """google-genai prefers aiohttp, which has no transports, so the simulator is its proxy."""
        send = aiohttp.ClientSession.request

        def request(session: object, method: str, url: Any, **options: Any) -> Any:
            given = dict(options.get("headers") or {})
            headers = [(str(name).encode(), str(value).encode()) for name, value in given.items()]
            probe = httpx.Request(method, str(url), headers=headers)
            if self._answering(probe):
                url, options["proxy"] = str(probe.url.copy_with(scheme="http")), self._proxy()
            return send(session, method, url, **options)

        self._replace(aiohttp.ClientSession, "request", request)

    def _hook_botocore(self, _: object) -> None:
        """botocore has no transports either, so it gets the whole reply as urllib3's response."""
        names = ("botocore.awsrequest", "botocore.exceptions", "botocore.httpsession", "urllib3")
        messages, errors, sessions, urllib3 = map(importlib.import_module, names)
        send = sessions.URLLib3Session.send

        def handle(session: Any, sent: Any) -> Any:
            if not (simulator := self._answering(httpx.Request(sent.method, sent.url))):
                return send(session, sent)
            body = sent.body.read() if hasattr(sent.body, "read") else sent.body
            request = httpx.Request(sent.method, sent.url, headers=dict(sent.headers), content=body)
            request.extensions["timeout"] = _BOTOCORE_TIMEOUT.as_dict()
            try:
                reply = simulator.handle_request(request)
                raw = urllib3.HTTPResponse(io.BytesIO(reply.read()), preload_content=False)
            except httpx.TimeoutException as fault:
                raise errors.ReadTimeoutError(endpoint_url=sent.url) from fault
            except httpx.TransportError as fault:
                raise errors.ConnectionClosedError(endpoint_url=sent.url, request=sent) from fault
            return messages.AWSResponse(sent.url, reply.status_code, dict(reply.headers), raw)

        self._replace(sessions.URLLib3Session, "send", handle)

    def _proxy(self) -> str:
        with self._lock:
            self._url = self._url or self._undo.enter_context(listening(self, 0))
            return self._url

    def _replace(self, owner: type, name: str, method: object) -> None:
        self._undo.enter_context(mock.patch.object(owner, name, method))


patches = _Patches()
