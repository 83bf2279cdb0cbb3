"""Token counts that mean the same for every vendor."""

from dataclasses import KW_ONLY, dataclass, field, fields, replace
from decimal import Decimal
from typing import Any

_ALWAYS_SHOWN = ("input", "output", "cache_read", "cache_write", "reasoning")


# No slots: with them, Python before 3.11.4 overwrites `__setstate__`.
@dataclass(frozen=True, repr=False)
class Tokens:
    """What a request used. `input` and `output` include the more specific counts.

    Either is None when the server didn't report it, which is not the same as zero. The
    keyword-only fields serve pricing, and `==` leaves them out.
    """

    input: int | None = None
    output: int | None = None
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    _: KW_ONLY
    cache_write_1h: int = field(default=0, compare=False)
    """The share of `cache_write` that is kept for an hour, which costs more."""
    cache_write_12h: int = field(default=0, compare=False)
    audio_input: int = field(default=0, compare=False)
    """The share of `input` that was audio and was not read from the cache."""
    audio_output: int = field(default=0, compare=False)
    image_output: int = field(default=0, compare=False)
    web_searches: int = field(default=0, compare=False)
    """How many searches the vendor ran. It bills each on top of the tokens."""
    parts: tuple[tuple[str | None, "Tokens"], ...] = field(default=(), compare=False)
    """The shares of these counts that are priced on their own, each with its model."""
    cost: Decimal | None = field(default=None, compare=False)
    """Dollars, set by the `Cost` layer. A sum has no cost if any of its tokens have none."""

    @property
    def total(self) -> int:
        """Input plus output, as far as they are known."""
        return (self.input or 0) + (self.output or 0)

    def as_part(self, model: str | None = None) -> "Tokens":
        """These counts, marked to be priced on their own in any sum that they are added to.

        A codec uses it for each model run within one reply, such as an advisor's or a compaction.
        `model` is the one that ran, if it is not the request's.
        """
        return replace(self, parts=((model, self),))

    def to_dict(self) -> dict[str, Any]:
        """The counts as JSON values, less the rarer ones that are zero. `cost` is a string."""
        shown = self._shown()
        if self.parts:
            shown["parts"] = [[model, part.to_dict()] for model, part in self.parts]
        if self.cost is not None:
            shown["cost"] = f"{self.cost:f}"
        return shown

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            _sum_known(self.input, other.input),
            _sum_known(self.output, other.output),
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.reasoning + other.reasoning,
            cache_write_1h=self.cache_write_1h + other.cache_write_1h,
            cache_write_12h=self.cache_write_12h + other.cache_write_12h,
            audio_input=self.audio_input + other.audio_input,
            audio_output=self.audio_output + other.audio_output,
            image_output=self.image_output + other.image_output,
            web_searches=self.web_searches + other.web_searches,
            parts=self.parts + other.parts,
            cost=_sum_cost(self, other),
        )

    def __repr__(self) -> str:
        return f"Tokens({', '.join(f'{name}={value!r}' for name, value in self._shown().items())})"

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        # The first release pickled a list of five counts. Later fields keep the class's defaults.
        named = state if isinstance(state, dict) else zip(_ALWAYS_SHOWN, state, strict=True)
        vars(self).update(named)

    def _shown(self) -> dict[str, Any]:
        return {
            each.name: value
            for each in fields(self)
            if (value := getattr(self, each.name)) != each.default or each.name in _ALWAYS_SHOWN
        }


def _sum_known(first: int | None, second: int | None) -> int | None:
    return None if first is None and second is None else (first or 0) + (second or 0)


def _sum_cost(first: Tokens, second: Tokens) -> Decimal | None:
    if first.cost is None:
        return None if first.total else second.cost
    if second.cost is None:
        return None if second.total else first.cost
    return first.cost + second.cost
