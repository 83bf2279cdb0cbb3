"""Microsoft Azure: OpenAI's two formats, and Claude on Foundry."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import parse_qsl, quote

from ..._records.errors import InvalidRequestError
from ..._util.threads import run_in_thread
from ...formats._mapping.listing import path_segment
from ._cloud import (
    BearerAuth,
    Cloud,
    dns_label,
    from_environment,
    import_extra,
    require_strings,
    required,
)
from ._host import is_under

if TYPE_CHECKING:
    import httpx

    from ...formats._codec import Codec
    from .._provider import Provider
    from ._host import Purpose

# A token's audience, by the top-level domain of the resource: Azure's public, US and China clouds.
_OPENAI_SCOPE = "https://cognitiveservices.azure.{}/.default"
_FOUNDRY_SCOPE = "https://ai.azure.{}/.default"
_ADDRESS_VARIABLES = {  # by whether the model is Claude
    True: ("ANTHROPIC_FOUNDRY_BASE_URL", "ANTHROPIC_FOUNDRY_RESOURCE"),
    False: ("AZURE_OPENAI_ENDPOINT",),
}
# The part of a URL, such as the portal's "Target URI", that follows the resource's own address.
_API_PATH = re.compile(
    r"(/openai(/v1|/deployments/[^/]+)?(/chat/completions|/responses|/embeddings)?"
    r"|/anthropic(/v1(/messages)?)?)?/*$"
)


class Azure(Cloud):
    """Azure, for `OpenAI`, `OpenAIResponses` and `Anthropic`. The model is a deployment's name.

    `endpoint` is the resource's name or any of its URLs, such as the portal's Target URI. It
    defaults to AZURE_OPENAI_ENDPOINT, or for Claude to ANTHROPIC_FOUNDRY_BASE_URL or
    ANTHROPIC_FOUNDRY_RESOURCE. `api_version` selects the older, dated API over v1, and defaults to
    the URL's `api-version` or else OPENAI_API_VERSION.

    `credential` is azure-identity's, sync or async. Without one, AZURE_OPENAI_AD_TOKEN or
    AZURE_OPENAI_API_KEY is used (for Claude, ANTHROPIC_FOUNDRY_API_KEY), or else
    `DefaultAzureCredential`. A string as the provider's `api_key` is sent as a key, and a
    function's result as a Bearer token.
    """

    name = "azure"
    vendor = "azure.ai.openai"
    price_list = "azure"
    hostnames = (
        r".+\.(openai|cognitiveservices|services\.ai|inference\.ai|models\.ai)\.azure\.(com|us|cn)"
        r"|.+\.api\.cognitive\.(microsoft\.(com|us)|azure\.cn)"
    )
    wire_formats = ("openai", "responses", "anthropic")
    request_id_headers = ("x-request-id", "request-id", "apim-request-id")

    def __init__(
        self, endpoint: str | None = None, api_version: str | None = None, credential: Any = None
    ) -> None:
        require_strings(endpoint=endpoint, api_version=api_version)
        if credential is not None and not hasattr(credential, "get_token"):
            raise InvalidRequestError(
                f"credential must be azure-identity's, not {type(credential).__name__}; "
                "pass a key, or a function that returns a token, as the provider's api_key="
            )
        self._endpoint = endpoint
        in_url = _version_in(endpoint or from_environment("AZURE_OPENAI_ENDPOINT") or "")
        self._api_version = api_version or in_url or from_environment("OPENAI_API_VERSION")
        self._credential, self._has_credential = credential, credential is not None
        self._auths: dict[str, BearerAuth] = {}

    def address(self, codec: Codec) -> str:
        endpoint = self._endpoint
        if not endpoint:
            variable = _ADDRESS_VARIABLES[_is_claude(codec)][-1]
            fix = f"Azure has no endpoint; set {variable} or pass Azure(endpoint=...)"
            # A provider may outlive the patch, so the dummy must be a name that nobody can own.
            endpoint = required(from_environment(variable), fix, dummy="simulated.invalid")
        if re.search(r"[./:]", endpoint):
            return _resource_url(endpoint)
        domain = "services.ai.azure.com" if _is_claude(codec) else "openai.azure.com"
        return f"https://{dns_label(endpoint, 'the name of a resource')}.{domain}"

    def variables(self, codec: Codec) -> tuple[str | None, Sequence[str]]:
        keys: tuple[str, ...] = ("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY")
        address = None
        if _is_claude(codec):
            keys = ("ANTHROPIC_FOUNDRY_API_KEY",)
            address = None if self._endpoint else "ANTHROPIC_FOUNDRY_BASE_URL"
        return address, () if self._has_credential else keys

    def owns(self, codec: Codec, base_url: str) -> bool:
        given = from_environment(*_ADDRESS_VARIABLES[_is_claude(codec)])
        in_variable = is_under(base_url, given and _resource_url(given), codec)
        return in_variable or super().owns(codec, base_url)

    def key_headers(self, codec: Codec, key: str, variable: str | None) -> Mapping[str, str]:
        if variable == "AZURE_OPENAI_AD_TOKEN":
            return self.token_headers(codec, key)
        return {"api-key": key, "x-api-key": key} if _is_claude(codec) else {"api-key": key}

    def credential(self, codec: Codec) -> httpx.Auth:
        url = self._endpoint or from_environment(*_ADDRESS_VARIABLES[_is_claude(codec)]) or ""
        sovereign = re.search(r"\.(?:azure|microsoft)\.(us|cn)(?![\w.-])", url)
        audience = _FOUNDRY_SCOPE if _is_claude(codec) else _OPENAI_SCOPE
        scope = audience.format(sovereign[1] if sovereign else "com")
        if scope not in self._auths:
            fetch = partial(self._fetch, scope)
            self._auths[scope] = BearerAuth(fetch, is_from_environment=not self._has_credential)
        return cast("httpx.Auth", self._auths[scope])

    def account(self, codec: Codec) -> str:
        return "entra"  # quotas belong to the resource, whose URL is part of `Provider.key`

    def origin(self, provider: Provider) -> str | None:
        return "anthropic" if _is_claude(provider.codec) else None

    def path(self, provider: Provider, path: str, purpose: Purpose) -> str:
        root = "/anthropic"
        if not _is_claude(provider.codec):
            root = "/openai/v1"
            if self._api_version not in (None, "v1"):
                path += f"?api-version={quote(self._api_version or '', safe='')}"
                if self._api_version != "preview":  # the v1 API's own preview
                    deployment = f"/deployments/{path_segment(provider.model)}"
                    root = "/openai" + ("" if provider.wire_format == "responses" else deployment)
        return _not_yet_in(provider.base_url, root) + path

    async def _fetch(self, scope: str) -> tuple[str, float]:
        is_async = inspect.iscoroutinefunction(getattr(self._credential, "get_token", None))
        if is_async:
            token = await self._credential.get_token(scope)
        else:
            token = await run_in_thread(self._get_token, scope)
        return token.token, token.expires_on

    def _get_token(self, scope: str) -> Any:
        if self._credential is None:
            purpose = "Azure, with no api_key= or AZURE_OPENAI_API_KEY,"
            identity = import_extra("azure.identity", "azure", purpose)
            self._credential = identity.DefaultAzureCredential()
        return self._credential.get_token(scope)


def _is_claude(codec: Codec) -> bool:
    return codec.wire_format == "anthropic"


def _version_in(url: str) -> str | None:
    return dict(parse_qsl(url.strip().partition("?")[2])).get("api-version")


def _resource_url(endpoint: str) -> str:
    """`endpoint` with a scheme, and without the API's path or version, which each call adds."""
    address, _, query = endpoint.strip().partition("?")
    address = _API_PATH.sub("", address if "://" in address else f"https://{address}")
    kept = [pair for pair in query.split("&") if pair and not pair.startswith("api-version=")]
    return f"{address}?{'&'.join(kept)}" if kept else address


def _not_yet_in(base_url: str, root: str) -> str:
    """The part of `root` that a user's own base URL doesn't already end with."""
    if "/openai/deployments/" in base_url or base_url.endswith(("/openai/v1", "/anthropic")):
        return ""
    return root.removeprefix("/openai") if base_url.endswith("/openai") else root
