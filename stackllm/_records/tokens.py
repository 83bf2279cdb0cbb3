"""Token counts that mean the same for every vendor."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tokens:
    """`input` includes cache reads and writes, and `output` includes reasoning.

    Either is None when the server didn't report it, which is not the same as zero.
    """

    input: int | None = None
    output: int | None = None
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    @property
    def total(self) -> int:
        """Input plus output, as far as they are known."""
        return (self.input or 0) + (self.output or 0)

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            _sum_known(self.input, other.input),
            _sum_known(self.output, other.output),
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.reasoning + other.reasoning,
        )


def _sum_known(first: int | None, second: int | None) -> int | None:
    return None if first is None and second is None else (first or 0) + (second or 0)
