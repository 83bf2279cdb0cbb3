"""The headers that the vendors' SDKs take from environment variables."""

import os

_OPENAI_SCOPES = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}


def custom_headers(variable: str) -> dict[str, str]:
    """The headers in a variable that has one `Name: value` on each line."""
    lines = (line.partition(":") for line in os.environ.get(variable, "").split("\n"))
    return {name.strip().lower(): value.strip() for name, colon, value in lines if colon}


def openai_headers() -> dict[str, str]:
    scopes = {header: os.environ.get(name, "").strip() for name, header in _OPENAI_SCOPES.items()}
    return {k: v for k, v in scopes.items() if v} | custom_headers("OPENAI_CUSTOM_HEADERS")
