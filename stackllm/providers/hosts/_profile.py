"""A service that speaks Chat Completions, described as data."""

import re
from typing import Self

from ..._records.errors import InvalidRequestError
from ...formats._quirks import UNKNOWN_HOST, Quirks
from ._host import Host

_FORMAT_PREFIXES = ("anthropic", "openai", "gemini", "responses", "bedrock", "vertex", "azure")

registered: dict[str, "Profile"] = {}


class Profile(Host):
    """A host for `OpenAI`: an address, the variable that holds its key, and its quirks.

    It never reads OpenAI's own variables. `vendor` is its name in telemetry and `price_list` its id
    in genai-prices; both default to `name`. The default `quirks` are those of an unknown server.
    """

    name: str
    default_base_url: str
    wire_formats = ("openai", "responses")

    def __init__(
        self,
        name: str,
        base_url: str,
        key_variable: str | None = None,
        *,
        quirks: Quirks = UNKNOWN_HOST,
        needs_key: bool = True,
        base_url_variable: str | None = None,
        vendor: str | None = None,
        price_list: str | None = None,
        request_id_header: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name):
            raise InvalidRequestError(
                f"a profile's name is lower-case letters, digits, '_', '.' and '-', not {name!r}"
            )
        if not isinstance(quirks, Quirks):
            raise InvalidRequestError(f"quirks must be a Quirks, not {type(quirks).__name__}")
        self.name = name
        self.default_base_url = base_url.rstrip("/")
        self.key_variables = (key_variable,) if key_variable else ()
        self.quirks = quirks
        self.needs_key = needs_key
        self.base_url_variable = base_url_variable
        self.vendor = vendor or name
        self.price_list = price_list or name
        self.request_id_headers = (request_id_header.lower(),) if request_id_header else ()

    def register(self) -> Self:
        """Make the name a prefix for model strings, and the address known to `OpenAI(base_url=)`.

        It replaces any profile of the same name, for the providers that are made afterwards.
        """
        if self.name in _FORMAT_PREFIXES:
            raise InvalidRequestError(f"{self.name!r} is a built-in prefix; choose another name")
        registered[self.name] = self
        return self

    def __repr__(self) -> str:
        return f"Profile({self.name!r})"
