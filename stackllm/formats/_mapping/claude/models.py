"""What a model's name says about the Claude release behind it."""

import re
from dataclasses import dataclass
from functools import lru_cache

from ...._records.request import Request
from ..history import is_hosted

# Finds the name inside a host's id too: us.anthropic.claude-opus-4-5-20251101-v1:0,
# claude-sonnet-4@20250514, anthropic/claude-3.7-sonnet. A date is not a minor version.
_NAME = re.compile(
    r"claude-(?:(?P<family>opus|sonnet|haiku|fable|mythos|instant)-)?"
    r"(?:v?(?P<major>\d{1,2})(?!\d)(?:[-.](?P<minor>\d{1,2})(?!\d))?|preview)"
)
_FRONTIER_FAMILIES = ("fable", "mythos")


@dataclass(frozen=True)
class ClaudeModel:
    family: str | None
    version: tuple[int, int]

    @property
    def has_native_output(self) -> bool:
        return self.version >= (4, 5)

    @property
    def takes_forced_tools(self) -> bool:
        return self.family not in _FRONTIER_FAMILIES and self.version < (5, 5)

    @property
    def has_adaptive_thinking(self) -> bool:
        """Earlier models take only a budget of tokens."""
        return self.version >= (4, 6)

    @property
    def binds_thinking(self) -> bool:
        """Whether it refuses a thinking block after anything before that block has changed."""
        return self.version >= ((5, 1) if self.family in _FRONTIER_FAMILIES else (5, 5))


@lru_cache(maxsize=256)
def claude_model(name: str) -> ClaudeModel | None:
    """None for a name that doesn't say: another vendor's model, a deployment or an ARN."""
    found = _NAME.search(name.lower())
    if found is None:
        return None
    # Mythos Preview has no number. It came between 4.6 and 4.7.
    version = (int(found["major"]), int(found["minor"] or 0)) if found["major"] else (4, 6)
    return ClaudeModel(found["family"], version)


def is_claude(request: Request) -> bool:
    """Whether a Messages request goes to Claude, and not to another model behind that format."""
    return is_hosted(request) or claude_model(request.provider.model) is not None
