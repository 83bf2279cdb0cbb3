"""Google Cloud's Vertex AI, for Claude and Gemini."""

from __future__ import annotations

import datetime
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

from ..._records.errors import InvalidRequestError
from ..._util.json import Json
from ..._util.threads import run_in_thread
from ...formats._billing import REGIONAL_PREMIUM
from ...formats._families import family_named
from ._cloud import (
    BearerAuth,
    Cloud,
    dns_label,
    from_environment,
    import_extra,
    require_strings,
    required,
)

if TYPE_CHECKING:
    import httpx

    from ...formats._codec import Codec
    from .._provider import Provider
    from ._host import Purpose

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_PROJECT = ("GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT")
_NO_PROJECT = "Vertex has no project; set GOOGLE_CLOUD_PROJECT or pass Vertex(project=...)"
# A placeholder in the path. `_GoogleAuth` swaps in the project of Application Default Credentials,
# which are loaded only at the first call because loading them may do I/O.
_DEFAULT_PROJECT = "-"
_RAW_METHODS = {"call": "rawPredict", "stream": "streamRawPredict", "count": "rawPredict"}


class Vertex(Cloud):
    """Vertex AI, for `Anthropic` and `Gemini`.

    `credentials` are google-auth's. Without them, Application Default Credentials are used.
    The provider's `api_key` is an access token, or for Gemini may be an API key, which needs no
    project or location. `anthropic_version` goes in the body of a request to Claude.

    The project comes from `project`, ANTHROPIC_VERTEX_PROJECT_ID (for Claude),
    GOOGLE_CLOUD_PROJECT, GCLOUD_PROJECT or the credentials. The location comes from `location`,
    CLOUD_ML_REGION (first for Claude) or GOOGLE_CLOUD_LOCATION (first for Gemini). Gemini with no
    project defaults to "global". ANTHROPIC_VERTEX_BASE_URL or GOOGLE_VERTEX_BASE_URL replaces the
    address.
    """

    name = "vertex"
    vendor = "gcp.vertex_ai"
    price_list = "google"
    hostnames = r"[\w-]*aiplatform[\w-]*(\.(\w+\.rep|mtls|p))?\.googleapis\.com"
    wire_formats = ("anthropic", "gemini")

    def __init__(
        self,
        project: str | None = None,
        location: str | None = None,
        credentials: Any = None,
        *,
        anthropic_version: str = "vertex-2023-10-16",
    ) -> None:
        require_strings(project=project, location=location, anthropic_version=anthropic_version)
        if credentials is not None and not hasattr(credentials, "refresh"):
            raise InvalidRequestError(
                f"credentials must be google-auth's, not {type(credentials).__name__}; "
                "put a key file's path in GOOGLE_APPLICATION_CREDENTIALS, "
                "or pass a token as the provider's api_key="
            )
        self._anthropic_version = anthropic_version
        self._credentials, self._auth = credentials, _GoogleAuth(credentials)
        self._projects = {
            "anthropic": project or from_environment("ANTHROPIC_VERTEX_PROJECT_ID", *_PROJECT),
            "gemini": project or from_environment(*_PROJECT),
        }
        self._locations = {
            "anthropic": location or from_environment("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"),
            "gemini": location or from_environment("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"),
        }

    def address(self, codec: Codec) -> str:
        location = self._location(codec)
        if location in ("us", "eu"):
            return f"https://aiplatform.{location}.rep.googleapis.com"
        return f"https://{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"

    def variables(self, codec: Codec) -> tuple[str | None, Sequence[str]]:
        is_claude = codec.wire_format == "anthropic"
        return "ANTHROPIC_VERTEX_BASE_URL" if is_claude else "GOOGLE_VERTEX_BASE_URL", ()

    def key_headers(self, codec: Codec, key: str, variable: str | None) -> Mapping[str, str]:
        # Only Gemini takes an API key here. Google's OAuth access tokens begin with "ya29.".
        if codec.wire_format == "gemini" and not key.startswith("ya29."):
            return codec.credentials(key, variable)
        return self.token_headers(codec, key)

    def credential(self, codec: Codec) -> httpx.Auth:
        return cast("httpx.Auth", self._auth)

    def account(self, codec: Codec) -> str:
        # Quotas belong to the project, which is part of the path and so of `Provider.key`.
        return f"google:{getattr(self._credentials, 'service_account_email', 'default')}"

    def origin(self, provider: Provider) -> str | None:
        # Gemini's signatures aren't known to hold between the Gemini API and Vertex.
        return "anthropic" if provider.wire_format == "anthropic" else None

    def path(self, provider: Provider, path: str, purpose: Purpose) -> str:
        scope = self._scope(provider)
        if provider.wire_format == "anthropic":
            model = "count-tokens" if purpose == "count" else quote(provider.model, safe="@")
            return f"/v1{scope}/publishers/anthropic/models/{model}:{_RAW_METHODS[purpose]}"
        method = path.rpartition(":")[2]  # the codec's, such as generateContent or countTokens
        return f"/v1beta1{_gemini_resource(provider.model, scope)}:{method}"

    def body(
        self, provider: Provider, body: Json, headers: dict[str, str], purpose: Purpose
    ) -> Json:
        if provider.wire_format == "anthropic":
            kept = {k: v for k, v in body.items() if k != "model" or purpose == "count"}
            return {"anthropic_version": self._anthropic_version, **kept}
        if purpose == "count":  # Vertex takes the request's fields without the Gemini API's wrapper
            counted = ("contents", "systemInstruction", "tools", "generationConfig")
            return {k: v for k, v in body["generateContentRequest"].items() if k in counted}
        return body

    def premium(self, provider: Provider) -> Decimal | int:
        # The listed price is the global endpoint's.
        costs_more = family_named(provider.model).regional_premium
        is_regional = self._locations[provider.wire_format] not in (None, "global")
        return REGIONAL_PREMIUM if is_regional and costs_more else 1

    def _project(self, codec: Codec) -> str | None:
        return self._projects[codec.wire_format] or _project_of(self._credentials)

    def _location(self, codec: Codec) -> str:
        location = self._locations[codec.wire_format]
        if not location and codec.wire_format == "gemini" and not self._project(codec):
            return "global"  # an API key needs neither project nor location
        fix = (
            "Vertex has no location; set GOOGLE_CLOUD_LOCATION or CLOUD_ML_REGION, "
            "or pass Vertex(location='global')"
        )
        return dns_label(required(location, fix), "location")

    def _scope(self, provider: Provider) -> str:
        codec, endpoint = provider.codec, provider._endpoint
        if not (project := self._project(codec)):
            if "x-goog-api-key" in endpoint.secret_headers:
                return ""
            uses_default = endpoint.credential.is_host_default and self._credentials is None
            project = _DEFAULT_PROJECT if uses_default else required(None, _NO_PROJECT)
        return f"/projects/{quote(project, safe=':')}/locations/{self._location(codec)}"


def _project_of(credentials: Any) -> str | None:
    own = getattr(credentials, "project_id", None)
    return own or getattr(credentials, "quota_project_id", None)


def _gemini_resource(model: str, scope: str) -> str:
    """A model's path, from its name or from a resource name, such as a tuned model's endpoint."""
    if model.startswith(("projects/", "publishers/", "endpoints/")) and ".." not in model:
        return f"{'' if model.startswith('projects/') else scope}/{quote(model, safe='/@')}"
    return f"{scope}/publishers/google/models/{quote(model.removeprefix('models/'), safe='@')}"


class _GoogleAuth(BearerAuth):
    """Sends google-auth's token, and fills in a project that only the credentials know."""

    def __init__(self, credentials: Any) -> None:
        super().__init__(
            lambda: run_in_thread(self._fetch_token), is_from_environment=credentials is None
        )
        self._credentials = credentials
        self._default_project: str | None = None
        self._is_first = True

    def authorize(self, request: httpx.Request, token: str) -> None:
        super().authorize(request, token)
        if billed := getattr(self._credentials, "quota_project_id", None):
            request.headers.setdefault("x-goog-user-project", billed)
        if (unknown := f"/projects/{_DEFAULT_PROJECT}/".encode()) in request.url.raw_path:
            project = required(self._default_project or billed, _NO_PROJECT)
            known = f"/projects/{quote(project, safe=':')}/".encode()
            request.url = request.url.copy_with(
                raw_path=request.url.raw_path.replace(unknown, known, 1)
            )

    def _fetch_token(self) -> tuple[str, float]:
        if self._credentials is None:
            self._credentials, self._default_project = _application_default()
        if getattr(self._credentials, "requires_scopes", False):
            self._credentials = self._credentials.with_scopes(_SCOPES)
        credentials = self._credentials
        # Only the first fetch may reuse their token. A later one means it expired or got a 401.
        if not (self._is_first and getattr(credentials, "valid", False)):
            requests = import_extra("google.auth.transport.requests", "google", "Vertex")
            credentials.refresh(requests.Request())
        self._is_first = False
        expiry = getattr(credentials, "expiry", None)  # google-auth keeps it in UTC, with no zone
        seconds = expiry.replace(tzinfo=datetime.UTC).timestamp() if expiry else math.inf
        return credentials.token, seconds


def _application_default() -> tuple[Any, str | None]:
    auth = import_extra("google.auth", "google", "Vertex")
    try:
        return cast("tuple[Any, str | None]", auth.default(scopes=_SCOPES))
    except auth.exceptions.DefaultCredentialsError as error:
        raise LookupError(
            "Google has no credentials; run 'gcloud auth application-default login', set "
            f"GOOGLE_APPLICATION_CREDENTIALS, or pass Vertex(credentials=...). {error}"
        ) from error
