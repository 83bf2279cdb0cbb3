"""The settings of a call."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict

from pydantic import Field, model_validator

from .record import CacheHint, Items, Record

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Count = Annotated[int, Field(strict=True, gt=0)]


class Reasoning(Record):
    """How hard the model should think. A bare effort or number of tokens is accepted for one."""

    effort: Effort | None = None
    budget_tokens: _Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"effort": given}
        return {"budget_tokens": given} if isinstance(given, int) else given

    @model_validator(mode="after")
    def _one_of_the_two(self) -> Self:
        if (self.effort is None) == (self.budget_tokens is None):
            raise ValueError("give either effort or budget_tokens")
        return self


class ConfigFields(TypedDict, total=False):
    """`RuntimeConfig`'s declared fields, as keywords of a call."""

    temperature: float | None
    max_tokens: int | None
    top_p: float | None
    seed: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    stop_sequences: Sequence[str] | None
    reasoning: Reasoning | Effort | int | None
    prompt_cache: CacheHint | None


DECLARED = tuple(ConfigFields.__annotations__)
_UNSET: dict[str, Any] = {**dict.fromkeys(DECLARED), "extras": {}}


class RuntimeConfig(Record):
    """A call's settings. Unset fields aren't sent. Any other keyword is an extra, sent as given."""

    temperature: _Number | None = None
    max_tokens: _Count | None = None
    top_p: _Number | None = None
    seed: Annotated[int, Field(strict=True)] | None = None
    frequency_penalty: _Number | None = None
    presence_penalty: _Number | None = None
    stop_sequences: Items[str] | None = None
    reasoning: Reasoning | None = None
    prompt_cache: CacheHint | None = None
    """Asks the vendor to cache the whole conversation so far, with no hints on its messages."""
    extras: dict[str, Any] = Field(default_factory=dict)

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            temperature: float | None = None,
            max_tokens: int | None = None,
            top_p: float | None = None,
            seed: int | None = None,
            frequency_penalty: float | None = None,
            presence_penalty: float | None = None,
            stop_sequences: Sequence[str] | None = None,
            reasoning: Reasoning | Effort | int | None = None,
            prompt_cache: CacheHint | None = None,
            extras: Mapping[str, Any] = ...,
            **more_extras: Any,
        ) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _gather_extras(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields = {name: value for name, value in given.items() if name in DECLARED}
        more = {name: value for name, value in given.items() if name not in DECLARED}
        extras = more.pop("extras", None) or {}
        return {**fields, "extras": {**extras, **more} if isinstance(extras, Mapping) else extras}

    def declared(self) -> dict[str, Any]:
        """The declared fields that are set."""
        return {k: v for k, v in self.__dict__.items() if v is not None and k != "extras"}

    def merge(self, later: "RuntimeConfig") -> "RuntimeConfig":
        """These settings overlaid, key by key, with those that `later` sets."""
        if vars(self) == _UNSET:
            return later
        declared = self.declared() | later.declared()
        return RuntimeConfig(**declared, extras=self.extras | later.extras)


ConfigLike = RuntimeConfig | Mapping[str, Any]


def parse_config(config: ConfigLike | None) -> RuntimeConfig:
    if type(config) is RuntimeConfig:
        return config
    return RuntimeConfig.parse({} if config is None else config, "config")
