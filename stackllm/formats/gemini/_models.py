"""What a model's name says about its limits. A name that doesn't say is a current model's."""

import re

_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\b")
_EARLY_GEMMA = re.compile(r"gemma-[1-3]")


def is_before_gemini_3(model: str) -> bool:
    """Such a model has no thinking levels, no media in a function's response, and nothing else in
    a request with functions: neither JSON output nor built-in tools.
    """
    return _BEFORE_GEMINI_3.search(model) is not None


def is_early_gemma(model: str) -> bool:
    """Such a model has no system instruction and no JSON output."""
    return _EARLY_GEMMA.search(model) is not None
