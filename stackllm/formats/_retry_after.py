"""How long a server asks its client to wait."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_AMOUNT = r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h)(?:ec(?:ond)?s?|in(?:ute)?s?|ours?)?(?![a-z])"


def wait_in_headers(headers: Mapping[str, str]) -> float | None:
    for name in ("retry-after-ms", "x-amz-retry-after"):
        if (milliseconds := _number(headers.get(name))) is not None:
            return milliseconds / 1000
    text = headers.get("retry-after", "")
    if (seconds := _number(text)) is not None:
        return seconds
    try:
        date = parsedate_tz(text)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


def wait_in_duration(duration: object) -> float | None:
    """From a duration in Google's form, such as "37s"."""
    return _number(str(duration).removesuffix("s"))


def wait_in_message(message: str) -> float | None:
    """From words such as "Please try again in 9m38.5s" or "retry after 20 seconds"."""
    found = re.search(
        rf"(?:try again|retry|resets?) (?:in|after) ((?:{_AMOUNT} ?)+)", message.lower()
    )
    if found is None:
        return None
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, found[1]))


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None
