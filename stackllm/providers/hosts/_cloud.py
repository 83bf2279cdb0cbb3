"""What the clouds' hosts share: settings from the environment, and the import of extras."""

import importlib
import os
import re
from typing import Any

from ..._records.errors import InvalidRequestError
from .._arguments import RemembersArguments
from .._http.connection import Connection
from ._host import Host

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]*")


class Cloud(RemembersArguments, Host):
    """A cloud's host. It pickles as its arguments, without the tokens that it has cached."""

    official = True

    def __repr__(self) -> str:
        given = [repr(value) for value in self._positional if isinstance(value, str)]
        given += [f"{k}={v!r}" for k, v in self._keywords.items() if isinstance(v, str | bool)]
        return f"{type(self).__name__}({', '.join(given)})"


def from_environment(*variables: str) -> str | None:
    """The value of the first of `variables` that is set."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), None)


def is_simulated() -> bool:
    """Whether `Simulator.patch()` is answering for every provider."""
    return Connection.stand_in is not None


def required(value: str | None, message: str, dummy: str = "simulated") -> str:
    """Return `value`, or raise with `message`. Under `Simulator.patch()`, `dummy` fills the gap."""
    if not value and not is_simulated():
        raise InvalidRequestError(message)
    return value or dummy


def require_strings(**settings: object) -> None:
    """Raise for a setting that is neither a string nor None, such as a date read from YAML."""
    for name, value in settings.items():
        if not isinstance(value, str | None):
            raise InvalidRequestError(f"{name} must be a string, not {type(value).__name__}")


def dns_label(value: str, what: str) -> str:
    """Return `value` if it is one DNS label. Anything else could send the credential elsewhere."""
    if not _LABEL.fullmatch(value):
        raise InvalidRequestError(f"{what} may hold only letters, digits and hyphens: {value!r}")
    return value


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InvalidRequestError(
            f"{purpose} needs {module}; pip install 'stackllm[{extra}]'"
        ) from error
