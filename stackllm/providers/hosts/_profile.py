"""The services that speak Chat Completions, as data: where each is, and what it needs."""

import copy
import re
from dataclasses import replace
from functools import lru_cache
from typing import Self
from urllib.parse import urlsplit

from ..._records.errors import InvalidRequestError
from ...formats._quirks import (
    AZURE_FOUNDRY,
    MISTRAL,
    OPENAI,
    ROUTER,
    SELF_HOSTED,
    UNKNOWN_HOST,
    Quirks,
)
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


_NO_REASONING_BACK = {"": {"reasoning_field": None}}  # for every model: the field is refused
_NO_SCHEMA = {"json_schema": False}
# A service that thinks between tool calls refuses a conversation that has lost that reasoning.
_KEEPS_REASONING = Quirks(
    any_tool_schema=False, reasoning_field="reasoning_content", empty_reasoning=True
)

_BUILT_IN = (
    Profile(
        "groq",
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        quirks=Quirks(
            json_schema_with_tools=False,
            think_tags=True,
            by_model={
                **_NO_REASONING_BACK,
                r"llama-?3|qwen3-32b|qwq|gemma2|deepseek-r1|compound|allam": _NO_SCHEMA,
            },
        ),
    ),
    Profile(
        "mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        vendor="mistral_ai",
        request_id_header="mistral-correlation-id",
        quirks=MISTRAL,
    ),
    Profile(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        request_id_header="x-ds-trace-id",
        quirks=replace(_KEEPS_REASONING, json_schema=False),  # it has only json_object
    ),
    Profile(
        "openrouter",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        request_id_header="x-generation-id",
        quirks=ROUTER,
    ),
    Profile(
        "together",
        "https://api.together.ai/v1",
        "TOGETHER_API_KEY",
        quirks=Quirks(think_tags=True),
    ),
    Profile(
        "fireworks",
        "https://api.fireworks.ai/inference/v1",
        "FIREWORKS_API_KEY",
        quirks=Quirks(json_schema_with_tools=False, think_tags=True),
    ),
    Profile(
        "xai",
        "https://api.x.ai/v1",
        "XAI_API_KEY",
        vendor="x_ai",
        price_list="x-ai",
        quirks=Quirks(
            any_tool_schema=False, tool_settings_without_tools=False, speaker_names=False
        ),
    ),
    Profile(
        "cerebras",
        "https://api.cerebras.ai/v1",
        "CEREBRAS_API_KEY",
        quirks=Quirks(json_schema_with_tools=False, think_tags=True, by_model=_NO_REASONING_BACK),
    ),
    Profile(
        "moonshot",
        "https://api.moonshot.ai/v1",
        "MOONSHOT_API_KEY",
        vendor="moonshot_ai",
        price_list="moonshotai",
        quirks=_KEEPS_REASONING,
    ),
    Profile("zai", "https://api.z.ai/api/paas/v4", "ZAI_API_KEY", quirks=Quirks(json_schema=False)),
    Profile(
        "ollama",
        "http://localhost:11434/v1",
        "OLLAMA_API_KEY",
        needs_key=False,
        base_url_variable="OLLAMA_BASE_URL",
        # Its cloud models accept a schema, and then ignore it.
        quirks=replace(SELF_HOSTED, by_model={**SELF_HOSTED.by_model, r"[-:]cloud$": _NO_SCHEMA}),
    ),
    Profile(
        "vllm",
        "http://localhost:8000/v1",
        "VLLM_API_KEY",
        needs_key=False,
        base_url_variable="VLLM_BASE_URL",
        quirks=SELF_HOSTED,
    ),
    Profile(
        "llamacpp",
        "http://localhost:8080/v1",
        "LLAMACPP_API_KEY",
        needs_key=False,
        base_url_variable="LLAMACPP_BASE_URL",
        quirks=SELF_HOSTED,
    ),
)

_GOOGLE = Quirks(
    any_tool_schema=False,
    # Google documents this value for calls that Gemini didn't make, and refuses unsigned ones.
    by_model={
        r"gemini-(?![12]\b)": {
            "unsigned_call_fields": {
                "extra_content": {
                    "google": {"thought_signature": "skip_thought_signature_validator"}
                }
            }
        }
    },
)
# Recognised in a base URL, subdomains included, but not the prefix of any model string.
_OTHER_SERVICES = (
    Profile("openai", "https://api.openai.com", quirks=OPENAI),
    *(
        Profile(
            "azure", url, "AZURE_OPENAI_API_KEY", quirks=quirks, request_id_header="apim-request-id"
        )
        for url, quirks in (
            ("https://openai.azure.com", OPENAI),
            ("https://services.ai.azure.com", AZURE_FOUNDRY),
            ("https://cognitiveservices.azure.com", AZURE_FOUNDRY),
        )
    ),
    Profile(
        "google", "https://generativelanguage.googleapis.com", "GEMINI_API_KEY", quirks=_GOOGLE
    ),
    Profile(
        "ollama",
        "https://ollama.com",
        "OLLAMA_API_KEY",
        quirks=Quirks(json_schema=False, think_tags=True),
    ),
    Profile(
        "moonshot",
        "https://api.moonshot.cn",
        "MOONSHOT_API_KEY",
        quirks=_KEEPS_REASONING,
        price_list="moonshotai",
    ),
    Profile(
        "together", "https://api.together.xyz", "TOGETHER_API_KEY", quirks=Quirks(think_tags=True)
    ),
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def find_profile(name: str) -> Profile | None:
    return _profiles().get(name)


def profile_names() -> list[str]:
    return list(_profiles())


def recognise(base_url: str) -> Profile | None:
    """The profile of the service at a base URL, for a provider that was given no host."""
    profile = _registered_at(base_url) or _other_service_at(base_url)
    if profile is None or not profile.quirks.think_tags:
        return profile
    # With only `base_url=`, `<think>` tags stay in the text. Only a named profile parses them.
    plain = copy.copy(profile)
    plain.quirks = replace(profile.quirks, think_tags=False)
    return plain


def quirks_of(host: Host, base_url: str) -> Quirks:
    """The quirks for a provider with this host, which `base_url` may point elsewhere."""
    if not isinstance(host, Profile):  # a cloud, or an address that isn't recognised
        service = _other_service_at(base_url)
        return service.quirks if service else OPENAI if host.official else UNKNOWN_HOST
    if host in _BUILT_IN and base_url != host.default_base_url:  # such as Ollama's cloud
        return (_other_service_at(base_url) or host).quirks
    return host.quirks


def _profiles() -> dict[str, Profile]:
    return {profile.name: profile for profile in _BUILT_IN} | registered


def _registered_at(base_url: str) -> Profile | None:
    address = urlsplit(base_url)
    for profile in reversed(_profiles().values()):
        own = urlsplit(profile.default_base_url)
        # Any program may listen on a local port, so a built-in profile never matches one.
        is_guess = own.hostname in _LOOPBACK and profile in _BUILT_IN
        if address.netloc.lower().removesuffix(":443") == own.netloc.lower() and not is_guess:
            return profile
    return None


@lru_cache(maxsize=256)
def _other_service_at(base_url: str) -> Profile | None:
    hostname = f".{urlsplit(base_url).hostname}"
    for service in _OTHER_SERVICES:
        if hostname.endswith(f".{urlsplit(service.default_base_url).hostname}"):
            return service
    return None
