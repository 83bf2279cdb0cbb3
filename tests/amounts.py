"""How much testing a run does. `CI=true uv run pytest` does all that CI does."""

import os

import pytest


def amount(*, in_ci, otherwise):
    return in_ci if os.environ.get("CI") else otherwise


slow = pytest.mark.skipif(not os.environ.get("CI"), reason="slow; set CI=true to run it")
"""For a test that starts other programs and takes several seconds."""
