"""Writing untrusted text to a terminal, with its control sequences escaped."""

import json
import re
import sys
from decimal import Decimal
from typing import Any

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CONTROL_IN_JSON = re.compile(r"[\x7f-\x9f\ud800-\udfff]")
UNFINISHED = {
    "length": "the reply was cut off; raise --max-tokens",
    "content_filter": "the model refused, or its reply was filtered",
    "error": "the provider ended the reply with an error",
}
"""What to say about a reply with one of these finish reasons."""


class CommandError(Exception):
    """A command can't continue, for a reason that its user can fix."""


def visible(text: str) -> str:
    """`text` with control characters escaped, except tabs and newlines. CRs are dropped."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    return visible(" ".join(text.split()))


def dollars(amount: Decimal | float) -> str:
    return f"${amount:,.2f}" if amount >= 1 else f"${amount:.6f}".rstrip("0").rstrip(".")


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def tell(message: str, style: str = "yellow") -> None:
    """One line on standard error, however long, so that a log keeps it whole."""
    console(stderr=True).print(Text(f"stackllm: {one_line(message)}", style), soft_wrap=True)


def write(text: str) -> None:
    print(visible(text), end="", flush=True)


def write_json(value: Any) -> None:
    write_json_text(json.dumps(value, ensure_ascii=False, indent=2))


def write_json_text(text: str) -> None:
    """The same value, in UTF-8 whatever the locale, with the controls that JSON allows escaped."""
    if sys.stdout is not None:
        escaped = _CONTROL_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
        sys.stdout.buffer.write(escaped.encode() + b"\n")
        sys.stdout.buffer.flush()
