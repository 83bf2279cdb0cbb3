"""Copying an object by calling its class again."""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

from .._records.wire import parse_headers
from ._http.secrets import secret_headers

_R = TypeVar("_R", bound="RemembersArguments")


class RemembersArguments:
    """Notes a constructor's arguments, so that a subclass with its own needs no code for copies."""

    _positional: tuple[Any, ...]
    _keywords: dict[str, Any]
    _pinned: dict[str, Any]

    def __new__(cls, /, *positional: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self._positional = positional
        self._keywords = {k: dict(v) if isinstance(v, Mapping) else v for k, v in keywords.items()}
        self._pinned = {}
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The arguments alone: a key that came from the environment is read anew on arrival.
        return _rebuild, (type(self), self._positional, self._keywords | self._pinned, self._pinned)

    def _pin(self, keyword: str, value: Any) -> None:
        """Give copies a value that was read from the environment, as if it had been an argument."""
        self._pinned[keyword] = value


def with_changes(provider: _R, changes: dict[str, Any]) -> _R:
    """Build `provider` again, without the arguments that `changes` make wrong."""
    positional, old = provider._positional, provider._keywords
    if positional and "model" in changes:
        positional = (changes.pop("model"), *positional[1:])
    changed = {name for name, value in changes.items() if name not in old or value != old[name]}
    # An address from one host's variable is no address for another host.
    pinned = {} if changed & {"host", "base_url"} else provider._pinned
    stale = set()
    for one, other in (("api_key", "auth"), ("auth", "api_key")):
        if changes.get(one) is not None:
            stale.add(other)
    if changed & {"api_key", "auth"} or ("headers" in changed and _other_secrets(old, changes)):
        stale.add("account")
    if "host" in changed and old.get("api_key") is None and old.get("auth") is None:
        stale.add("account")
    kept = {name: value for name, value in old.items() if name not in stale}
    copy: _R = _rebuild(type(provider), positional, kept | pinned | changes, pinned)
    return copy


def _other_secrets(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    before, after = (secret_headers(parse_headers(given.get("headers"))) for given in (old, new))
    return before != after


def _rebuild(
    cls: type[Any],
    positional: tuple[Any, ...],
    keywords: dict[str, Any],
    pinned: Mapping[str, Any] | None = None,
) -> Any:
    built = cls(*positional, **keywords)
    for name, value in (pinned or {}).items():
        built._keywords.pop(name, None)
        built._pin(name, value)
    return built
