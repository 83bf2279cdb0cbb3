"""How much random testing a run does. `CI=true uv run pytest` does all that CI does."""

import os


def amount(*, in_ci, otherwise):
    return in_ci if os.environ.get("CI") else otherwise
