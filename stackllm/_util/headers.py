"""Telling which headers are secret."""

import re

_SECRET = re.compile(r"auth|cookie|secret|password|credential|signature|(key|token)$", re.I)


def is_secret_header(name: str) -> bool:
    """Whether a header of this name may hold a credential, and so is never shown or stored."""
    return _SECRET.search(name) is not None
