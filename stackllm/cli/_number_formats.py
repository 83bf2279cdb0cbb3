"""A workbook's number formats (ECMA-376, part 1, 18.8.31), applied as in an English locale."""

import calendar
import operator
import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.',
    re.IGNORECASE | re.DOTALL,
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DIGITS = ("0", "#", "?")
_FOLLOW_THE_LOCALE = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
"""Each computer shows these two in its own order of day and month, so they are read as ISO 8601."""
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)
_DAY_ZERO = datetime(1899, 12, 30)


def shown(value: bool | float | date | time | timedelta, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    sections = _sections(_FOLLOW_THE_LOCALE.get(number_format, number_format))
    if isinstance(value, int | float):
        # A spreadsheet calculates with 15 digits, but an integer was stored whole.
        number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
        text = _number(number, sections) if number.is_finite() else ""
    else:
        text = _moment(value, sections[0])
    # A format that hides the value, or has no place for it, must not empty the prompt.
    return text.strip() or str(value)


@lru_cache(maxsize=256)
def _sections(number_format: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency symbol, then its locale
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # a colour, a condition or padding
        return ""
    return token[1:-1] if token[0] == '"' else token.removeprefix("\\")


def _number(number: Decimal, sections: list[list[str]]) -> str:
    tokens, sign = _section_for(number, sections[:3])
    number, lowered = abs(number), [token.lower() for token in tokens]
    if "general" in lowered or "@" in tokens:
        plain = f"{number:f}" if -10 < number.adjusted() < 21 else f"{number:E}"
        parts = (plain if t.lower() in ("general", "@") else _literal(t) for t in tokens)
        return sign + "".join(parts)
    number = number.scaleb(2 * tokens.count("%"), _EXACT)
    if "/" in tokens[1:] and tokens[tokens.index("/", 1) - 1] in _DIGITS:
        return sign + _fraction(number, tokens)
    if (at := next((n for n, t in enumerate(lowered) if t in ("e+", "e-")), None)) is not None:
        return sign + _scientific(number, tokens[:at], tokens[at], tokens[at + 1 :])
    text = _fixed(number, tokens)
    return (sign if any(digit in text for digit in "123456789") else "") + text


def _section_for(number: Decimal, sections: list[list[str]]) -> tuple[list[str], str]:
    """The section that applies, and the sign to put before it."""
    sign = "-" if number < 0 else ""
    conditions = [_CONDITION.search("".join(tokens)) for tokens in sections]
    if any(conditions):
        for tokens, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](number, Decimal(condition[2])):
                return tokens, "" if "-" in tokens or "(" in tokens else sign
        return ["General"], sign
    if number < 0 and len(sections) > 1 and "@" not in sections[1]:
        # A section may mark a negative number by its colour alone, which text can't show.
        is_marked = "".join(map(_literal, sections[1])) != "".join(map(_literal, sections[0]))
        return sections[1], "" if is_marked else sign
    if number == 0 and len(sections) > 2 and "@" not in sections[2]:
        return sections[2], ""
    return sections[0], sign


def _fixed(number: Decimal, tokens: Sequence[str]) -> str:
    places = [n for n, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(map(_literal, tokens))
    end = places[-1] + 1
    while tokens[end : end + 1] == [","]:  # each comma after the last digit divides by a thousand
        number, end = number.scaleb(-3, _EXACT), end + 1
    is_grouped = "," in tokens[places[0] : places[-1]]
    tokens = [t for n, t in enumerate(tokens) if t != "," or not places[0] < n < end]
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], tokens[point + 1 :]
    decimals = [token for token in after if token in _DIGITS]
    rounded = number.quantize(Decimal(1).scaleb(-len(decimals)), context=_EXACT)
    whole, _, fraction = f"{rounded:f}".partition(".")
    digits = iter(fraction.rstrip("0"))
    tail = (next(digits, t.strip("#?")) if t in _DIGITS else _literal(t) for t in after)
    return _integer(whole, before, is_grouped) + "." * (point < len(tokens)) + "".join(tail)


def _integer(digits: str, tokens: Sequence[str], is_grouped: bool) -> str:
    """Fill the places from the right. The leftmost takes whatever digits are left."""
    places = [n for n, token in enumerate(tokens) if token in _DIGITS]
    zeros = next((len(places) - k for k, n in enumerate(places) if tokens[n] == "0"), 0)
    left = [*digits.lstrip("0").zfill(zeros)]
    if is_grouped:
        left = [d + "," * (k > 0 and k % 3 == 0) for k, d in enumerate(left[::-1])][::-1]
    parts = [*map(_literal, tokens)]
    if not places:
        return "".join(parts + left)
    for n in reversed(places[1:]):
        parts[n] = left.pop() if left else ""
    parts[places[0]] = "".join(left)
    return "".join(parts)


def _scientific(number: Decimal, mantissa: list[str], marker: str, power: list[str]) -> str:
    whole = mantissa[: mantissa.index(".")] if "." in mantissa else mantissa
    step = max(1, sum(token in _DIGITS for token in whole))
    decimals = sum(token in _DIGITS for token in mantissa[len(whole) :])
    exponent = number.adjusted() // step * step if number else 0
    if round(number.scaleb(-exponent), decimals) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else marker[1].strip("-")
    digits = _fixed(Decimal(abs(exponent)), power)
    return f"{_fixed(number.scaleb(-exponent), mantissa)}{marker[0]}{sign}{digits}"


def _fraction(number: Decimal, tokens: list[str]) -> str:
    above, _, below = "".join(map(_literal, tokens)).partition("/")
    is_mixed = len(re.findall(r"[0#?]+", above)) > 1
    whole = int(number) if is_mixed else 0
    if fixed := re.match(r"[1-9]\d*", below):
        denominator = int(fixed[0])
        numerator = round((number - whole) * denominator)
    else:
        largest = 10 ** max(1, sum(map(below.count, _DIGITS))) - 1
        part = Fraction(number - whole).limit_denominator(largest)
        numerator, denominator = part.as_integer_ratio()
    if is_mixed and numerator in (0, denominator):
        return str(whole + bool(numerator))
    return f"{whole or ''} {numerator}/{denominator}".lstrip()


def _moment(value: date | time | timedelta, tokens: list[str]) -> str:
    if isinstance(value, timedelta):
        moment, sign = _DAY_ZERO + abs(value), "-" * (value < timedelta())
    elif isinstance(value, time):
        moment, sign = datetime.combine(_DAY_ZERO, value), ""
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        sign = ""
    codes = [token.lower() for token in tokens]
    if "0" not in codes and moment.microsecond >= 500_000 and moment.year < date.max.year:
        moment += timedelta(seconds=1)  # with no fraction shown, seconds are rounded
    is_12_hour = "am/pm" in codes or "a/p" in codes
    elapsed = int((moment.replace(tzinfo=None) - _DAY_ZERO).total_seconds())
    fraction = iter(f"{moment.microsecond:06}")
    parts = []
    for n, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        unit, width = code.strip("[]")[:1], len(code.strip("[]"))
        if code[0] == "[" and unit in ("h", "m", "s") and code == f"[{unit * width}]":
            parts.append(f"{elapsed // {'h': 3600, 'm': 60, 's': 1}[unit]:0{width}}")
        elif code in ("am/pm", "a/p"):
            parts.append(token.split("/")[moment.hour >= 12])
        elif code == "0":
            parts.append(next(fraction, "0"))
        elif code == "general":
            parts.append(str(value))
        elif code[0] == "h":
            parts.append(f"{(moment.hour % 12 or 12) if is_12_hour else moment.hour:0{width}}")
        elif code[0] == "s" or (code in ("m", "mm") and _means_minutes(codes, n)):
            parts.append(f"{moment.second if unit == 's' else moment.minute:0{width}}")
        elif code[0] in "ymd":
            parts.append(_date_part(moment, unit, width))
        elif code != "@":
            parts.append(_literal(token))
    return sign + "".join(parts)


def _means_minutes(codes: list[str], at: int) -> bool:
    """An m is minutes after hours or before seconds, and otherwise the month."""

    def nearest(others: Sequence[str]) -> str:
        units = (re.fullmatch(r"\[?([ymdhs])\1*\]?", code) for code in others)
        return next((unit[1] for unit in units if unit), "")

    return nearest(codes[:at][::-1]) == "h" or nearest(codes[at + 1 :]) == "s"


def _date_part(moment: datetime, unit: str, width: int) -> str:
    if unit == "y":
        return f"{moment.year:04}" if width > 2 else f"{moment.year % 100:02}"
    if width < 3:
        return f"{moment.month if unit == 'm' else moment.day:0{width}}"
    name = calendar.month_name[moment.month] if unit == "m" else calendar.day_name[moment.weekday()]
    return name[:3] if width == 3 else name[:1] if (unit, width) == ("m", 5) else name
