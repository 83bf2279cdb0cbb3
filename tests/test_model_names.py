"""The manual and the examples call only models that the vendors' SDKs list as current."""

import inspect
import re
import warnings
from pathlib import Path
from typing import get_args

import anthropic
import httpx2
import pytest
from google.genai import interactions
from openai.types.shared import chat_model

from stackllm.testing import Simulator

ROOT = Path(__file__).parent.parent
FILES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
# A quoted name or a model string. The clouds' own ids, open models and patterns don't match.
NAME = r'(?:"|(?:openai|responses|anthropic|gemini)[:/])({}[\w.-]*\w)(?=["`\s])'


def literals(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return {name for part in get_args(annotation) for name in literals(part)}


def is_current_gpt(name):
    _, deprecated = inspect.getsource(chat_model).split("Deprecated values:")
    return name in literals(chat_model.ChatModel) and f'"{name}"' not in deprecated


def is_current_claude(name):
    http = httpx2.Client(transport=Simulator("Hello."))
    with warnings.catch_warnings(record=True, action="always") as warned, http:
        anthropic.Anthropic(api_key="k", http_client=http).messages.create(
            model=name, max_tokens=9, messages=[{"role": "user", "content": "Hi"}]
        )
    is_deprecated = any(name in str(warning.message) for warning in warned)
    return name in literals(anthropic.types.Model) and not is_deprecated


def is_current_gemini(name):
    return name in literals(interactions.Model)


@pytest.mark.parametrize(
    ("family", "is_current", "retiring"),
    [
        (r"gpt-(?=\d)", is_current_gpt, "gpt-5"),
        ("claude-", is_current_claude, "claude-opus-4-5"),
        (r"gemini-(?=\d)", is_current_gemini, "gemini-1.5-pro"),
    ],
    ids=["openai", "anthropic", "gemini"],
)
def test_the_docs_use_current_models(family, is_current, retiring):
    used = {
        name: file.name
        for file in FILES
        for name in re.findall(NAME.format(family), file.read_text("utf-8"))
    }
    assert used
    assert not is_current(retiring)
    assert {name: file for name, file in used.items() if not is_current(name)} == {}
