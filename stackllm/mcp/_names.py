"""Giving a server's tools names that every vendor takes."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection

_MAX_LENGTH = 64
_REFUSED = re.compile(r"[^A-Za-z0-9_-]")


def portable_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """The name to offer for each of `names`. It is the same in every process.

    MCP allows dots, slashes and 128 characters. A name that would be too long, or the same as
    another once those are replaced, ends in a hash of the original.
    """
    if prefix[-1:].isalnum():
        prefix += "_"
    cleaned = {name: _cleaned(prefix + name) for name in names}
    uses = Counter(cleaned.values())
    for name, offered in cleaned.items():
        if len(offered) > _MAX_LENGTH or (uses[offered] > 1 and offered != prefix + name):
            digest = hashlib.sha256(ascii(prefix + name).encode()).hexdigest()[:8]
            cleaned[name] = f"{offered[: _MAX_LENGTH - 9]}_{digest}"
    return cleaned


def _cleaned(name: str) -> str:
    name = _REFUSED.sub("_", name)
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"  # Gemini refuses a leading digit
