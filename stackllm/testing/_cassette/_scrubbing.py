"""Keeping credentials and the account's identity out of a cassette."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

import httpx

from ..._util.headers import is_secret_header
from ...providers._http.secrets import AUTH_STEP, SECRET_PARAMETERS, SECRETS
from .. import _event_stream
from ._file import Body, Reply, Sent

_REDACTED = "[redacted]"
# Only the request headers that change the answer are kept. Any other might hold a gateway's key.
_KEPT = ("anthropic-version", "anthropic-beta", "openai-beta")
_ACCOUNT = re.compile(r"organi[sz]ation|\borg\b|project|workspace|account|tenant|team|user|email")
_PARAMETER = re.compile(r"(?<=[?&])([\w.-]+)=([^&#\s\"'\\]+)")
_SECRET_NAMES = ("sig", "code")
# Fields of a body that hold another service's credential, such as a remote MCP server's.
_SECRET_FIELDS = ("authorization", "authorization_token", "api_key", "apiKeyString")
_CONVERSATION_FIELDS = ("messages", "input", "contents")
_BOUNDARY = re.compile(r'multipart/.*boundary="?([^";]+)')
_EXPIRY = re.compile(rb'("expires_at":\s*)[1-9]\d*')
_AWS_KEY_ID = re.compile(r"Credential=([^/]+)/")
# The values that an auth flow parses in a token reply: the scheme, a lifetime or an expiry.
_HARMLESS = re.compile(r"[Bb]earer|\d{1,10}|\d{4}-\d\d-\d\dT[\d:.+Z-]+")
# A shorter secret is a placeholder such as "test", and replacing it would mangle ordinary text.
_SHORTEST = 8


class Scrubber:
    """Learns secrets from requests, and removes them from everything that is recorded."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def learn(self, request: httpx.Request) -> None:
        for name, value in request.headers.multi_items():
            if is_secret_header(name):
                self._secrets |= _parts(value)
        for name, value in (Body.of(request.content).object or {}).items():
            if name not in _CONVERSATION_FIELDS:
                self._secrets.update(*map(_parts, _credentials_in(name, value)))
        self._secrets |= {*request.extensions.get(SECRETS, ())}  # under any header's name
        self._secrets |= {*_AWS_KEY_ID.findall(request.headers.get("authorization", ""))}
        self._secrets |= {request.url.username, request.url.password}
        self._secrets |= {*_parameters(str(request.url))}
        # Signed URLs in the body, such as an image's. There, a "code" parameter is seldom secret.
        linked = _PARAMETER.findall(request.content.decode(errors="replace"))
        self._secrets |= {v for name, v in linked if name != "code" and _is_secret(name)}

    def request(self, request: httpx.Request) -> Sent:
        sent = as_sent(request)
        url = _without(self._secrets, sent.url.encode()).decode()
        return sent.replace(url=url, body=Body.of(_without(self._secrets, _storable(request))))

    def reply(
        self, request: httpx.Request, status: int, headers: httpx.Headers, data: bytes
    ) -> Reply:
        if request.extensions.get(AUTH_STEP):
            return Reply(status=status, body=_token_reply(data))
        private = {k: v for k, v in headers.items() if is_secret_header(k) or _ACCOUNT.search(k)}
        # An error may name the account. In an answer, a name such as "personal" is just a word.
        secrets = self._secrets | ({*private.values()} if status >= 400 else set())
        kept = {
            name: _without(secrets, _without_parameters(value).encode()).decode()
            for name, value in headers.items()
            if name not in private
        }
        if headers.get("content-type", "").startswith(_event_stream.CONTENT_TYPE):
            data = _event_stream.with_payloads_changed(data, lambda part: _without(secrets, part))
        else:
            data = _without(secrets, data)
        if b'"transcript"' in data:  # once generated audio expires, the next request would differ
            data = _EXPIRY.sub(rb"\g<1>9999999999", data)
        return Reply(status=status, headers=kept, body=Body.of(data))


def as_sent(request: httpx.Request) -> Sent:
    """The request without credentials in its URL and headers, but with its body unscrubbed."""
    url = request.url.copy_with(username=None, password=None)
    for name in request.extensions.get(SECRET_PARAMETERS, ()):
        url = url.copy_remove_param(name)  # a signature differs on every run, so it can't match
    return Sent(
        method=request.method,
        url=_without_parameters(str(url)),
        headers={name: request.headers[name] for name in _KEPT if name in request.headers},
        body=Body.of(_storable(request)),
    )


def _storable(request: httpx.Request) -> bytes:
    """The body, unless `auth` made the request for itself: then it holds a client secret."""
    if request.extensions.get(AUTH_STEP):
        return b""
    # A form's boundary is random, so it would never match.
    form = _BOUNDARY.match(request.headers.get("content-type", ""))
    return request.content.replace(form[1].encode(), b"boundary") if form else request.content


def _token_reply(data: bytes) -> Body:
    """A token endpoint's reply with its secrets blanked. Its shape stays, for `auth` to parse."""
    fields = Body.of(data).object
    return Body(lines=(_REDACTED,)) if fields is None else Body(object=_blanked(fields))


def _blanked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _blanked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_blanked(item) for item in value]
    return _REDACTED if isinstance(value, str) and not _HARMLESS.fullmatch(value) else value


def _parts(credential: str) -> set[str]:
    """A header's value, both whole and without its scheme or its cookies' names."""
    return {credential, *re.split(r"[\s;]+(?:[\w-]+=(?=[^=]))?", f" {credential}")}


def _credentials_in(name: str, value: object) -> Iterator[str]:
    """The credentials in one field of a request's body, at any depth."""
    if isinstance(value, str) and name in _SECRET_FIELDS:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _credentials_in(name, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if name == "headers" and isinstance(item, str) and is_secret_header(key):
                yield item
            else:
                yield from _credentials_in(key, item)


def _is_secret(parameter: str) -> bool:
    return is_secret_header(parameter) or parameter.lower() in _SECRET_NAMES


def _parameters(url: str) -> Iterator[str]:
    for name, value in _PARAMETER.findall(url):
        if _is_secret(name):
            yield from (value, unquote(value))


def _without_parameters(url: str) -> str:
    return _PARAMETER.sub(lambda m: f"{m[1]}={_REDACTED}" if _is_secret(m[1]) else m[0], url)


def _without(secrets: Iterable[str], data: bytes) -> bytes:
    spellings = {s for secret in secrets if len(secret) >= _SHORTEST for s in _spellings(secret)}
    for spelling in sorted(spellings, key=len, reverse=True):
        data = data.replace(spelling.encode(), _REDACTED.encode())
    return data


def _spellings(secret: str) -> tuple[str, ...]:
    in_json = json.dumps(secret)[1:-1]
    return (secret, quote(secret, safe=""), in_json, in_json.replace("/", "\\/"))
