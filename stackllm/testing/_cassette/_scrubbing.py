"""Keeping credentials and the account's identity out of a cassette."""

import json
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, unquote

import httpx

from ..._util.headers import is_secret_header
from ._file import Body, Reply, Sent

_REDACTED = "[redacted]"
# Only what changes the answer is kept of a request's headers: any other might be a gateway's key.
_KEPT = ("anthropic-version", "anthropic-beta", "openai-beta")
_ACCOUNT = re.compile(r"organi[sz]ation|\borg\b|project|workspace|account|tenant|team|user|email")
_PARAMETER = re.compile(r"(?<=[?&])([\w.-]+)=([^&#\s\"'\\]+)")
_SECRET_PARAMETERS = ("sig", "code")
# Anything shorter is a stand-in such as "test", and replacing it would mangle ordinary text.
_SHORTEST = 8


class Scrubber:
    """It learns secrets from requests, and removes them wherever they turn up again."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def learn(self, request: httpx.Request) -> None:
        for name, value in request.headers.multi_items():
            if is_secret_header(name):  # with and without its scheme, or a cookie's name
                self._secrets |= {value, *re.split(r"[\s;]+(?:[\w-]+=(?=[^=]))?", f" {value}")}
        self._secrets |= {request.url.username, request.url.password}
        self._secrets |= {*_parameters(str(request.url))}
        # A signed link to an image, say. Here "code" is too often no secret to be taken for one.
        linked = _PARAMETER.findall(request.content.decode(errors="replace"))
        self._secrets |= {v for name, v in linked if name != "code" and _is_secret(name)}

    def request(self, request: httpx.Request) -> Sent:
        sent = as_sent(request)
        url = _without(self._secrets, sent.url.encode()).decode()
        return sent.replace(url=url, body=Body.of(_without(self._secrets, request.content)))

    def reply(self, status: int, headers: httpx.Headers, data: bytes) -> Reply:
        private = {k: v for k, v in headers.items() if is_secret_header(k) or _ACCOUNT.search(k)}
        # An error may name the account. In an answer, a name such as "personal" is just a word.
        secrets = self._secrets | ({*private.values()} if status >= 400 else set())
        kept = {
            name: _without(secrets, _without_parameters(value).encode()).decode()
            for name, value in headers.items()
            if name not in private
        }
        return Reply(status=status, headers=kept, body=Body.of(_without(secrets, data)))


def as_sent(request: httpx.Request) -> Sent:
    """Without the places that are meant for credentials, but with its body as it is."""
    return Sent(
        method=request.method,
        url=_without_parameters(str(request.url.copy_with(username=None, password=None))),
        headers={name: request.headers[name] for name in _KEPT if name in request.headers},
        body=Body.of(request.content),
    )


def _is_secret(parameter: str) -> bool:
    return is_secret_header(parameter) or parameter.lower() in _SECRET_PARAMETERS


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
