"""The inward half of a wire format: reading a caller's request, and writing the reply to it.

`Codec` is the outward half. Like it, this one maps values and does no I/O.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

from .._records import errors
from .._records.config import Effort, RuntimeConfig
from .._records.errors import InvalidRequestError
from .._records.messages import Message
from .._records.request import Request
from .._records.response import Response
from .._records.schema import _with_object_root
from .._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from .._util.json import Json
from ._fields import MALFORMED, Declared, unreadable, value_at
from ._portable import portable
from ._splice import TOKEN_LIMITS, Edit, spliced
from ._writer import StreamWriter

INWARD_FORMATS = ("anthropic", "openai", "responses", "gemini")
EFFORTS = get_args(Effort)

_T = TypeVar("_T")
_NO_CONFIG = RuntimeConfig()
_JUDGED = TOKEN_LIMITS | {"model", "models", "messages", "input", "system", "tools", "n", "stream"}
# The first class that matches gives the status.
_STATUSES: Mapping[type[Exception], int] = {
    errors.BudgetExceededError: 402,
    errors.InvalidModelError: 404,
    errors.RateLimitError: 429,
    errors.InvalidRequestError: 400,
    errors.UnsupportedContentBlockError: 400,
    errors.ModelNotLoadedError: 503,
    errors.UnavailableError: 503,
    errors.CircuitOpenError: 503,
    errors.StoreUnavailableError: 503,
    errors.DeadlineExceededError: 504,
    errors.ProviderError: 502,
    errors.ToolLoopError: 502,
    errors.StackLLMError: 400,  # a layer refused the call
}
# Fields that hold a schema or the caller's own data, where no key means anything to the service.
_CALLERS_DATA = frozenset(
    {"parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema", "schema"}
    | {"responseSchema", "response_schema", "responseJsonSchema", "response_json_schema"}
    | {"arguments", "args", "input", "input_examples", "response", "metadata", "labels"}
)


class Route(NamedTuple):
    """What a path asks for. Only Gemini's paths name the model, and say whether it streams."""

    action: Literal["generate", "count", "embed", "models"]
    model: str | None = None
    stream: bool = False


class Reference(NamedTuple):
    """Something that is kept at the vendor, such as a file or an earlier response."""

    kind: str
    id: str


class Source(NamedTuple):
    """Some of a body's turns, and the messages that they were read as."""

    turns: Sequence[Any]
    messages: Sequence[Message]


@dataclass(slots=True, eq=False)
class Asked:
    """A caller's request, as records."""

    inward: Inward
    body: Json
    """As it came. Nothing here changes it."""
    model: str
    stream: bool = False
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool | ServerTool, ...] = ()
    tool_choice: ToolChoice | None = None
    config: RuntimeConfig = field(default_factory=lambda: _NO_CONFIG)
    """Its extras hold every field that we don't model. `max_tokens` is the largest spelling's."""
    response_schema: Json | None = None
    choices: int = 1
    """How many replies the service is to generate, and bill."""
    verbatim: bool = True
    """False if `body` holds reasoning that we wrote, which the format's service would refuse."""

    system: list[Source] = field(default_factory=list, repr=False)
    """The pieces of the system prompt, in a format that has a field for it."""
    turns: list[Source] = field(default_factory=list, repr=False)
    definitions: list[Any] = field(default_factory=list, repr=False)
    """Each of `tools` as the caller wrote it."""
    declared: dict[str, Declared] = field(default_factory=dict, repr=False)
    """The caller's form of each tool that other formats get as a function of this name."""
    allowed_tools: frozenset[str] | None = None
    """The only tools that may be called, if the tool choice lists some."""
    one_call: bool = False
    """The model is to make at most one tool call in a turn."""
    no_counterpart: set[str] = field(default_factory=set)
    """The extras that other formats lack, and whose loss would change what the request means."""

    @property
    def wants_object(self) -> bool:
        """Whether there is a `response_schema` for an object. Gemini also takes other roots."""
        return _with_object_root(self.response_schema or {}).get("type") == "object"

    @property
    def wants_usage(self) -> bool:
        """Whether a Chat Completions stream is to end with a chunk of usage."""
        options = self.body.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    def body_for(self, request: Request) -> Json:
        """The body for a provider of the caller's format, which is `body` if nothing differs.

        Whatever `request` still has as it was read stays exactly as the caller wrote it.
        """
        return spliced(self, request)

    def portable(self, request: Request) -> Request:
        """`request` for a provider of another format, without the caller's hints and extras.

        Raises InvalidRequestError for what it still holds that has no counterpart there.
        """
        return portable(self, request)


class Inward(ABC):
    """A subclass describes its format in tables, and reads and writes the parts that need code.

    Its readers may index a body freely: `read` reports what a malformed one causes.
    """

    wire_format: ClassVar[str]
    passed_headers: ClassVar[tuple[str, ...]] = ()
    """The format's version and beta headers."""
    routes: ClassVar[Mapping[str, Route]] = {}
    model_in_path: ClassVar[bool] = False
    turns_key: ClassVar[str] = "messages"
    system_key: ClassVar[str | None] = None
    system_among_turns: ClassVar[bool] = False
    """Whether a system message that a layer adds after the first turn stays in its place."""
    least_output: ClassVar[int] = 1
    """The lowest token limit. Some servers take a lower one for no limit at all."""
    settings: ClassVar[Mapping[str, tuple[str, ...]]]
    """The dotted paths that may hold each of `RuntimeConfig`'s numbers and its stop sequences."""
    other_settings: ClassVar[Mapping[str, tuple[str, ...]]]
    """The same for the settings that `read_setting` reads, with the tool choice and the output."""
    hints: ClassVar[frozenset[str]]
    """Extras that another format can do without, or that `read_setting` has translated."""
    defaults: ClassVar[Mapping[str, object]] = {}
    """The values at which other extras ask for nothing."""
    state_fields: ClassVar[Mapping[str, str]]
    """The fields that name something kept at the vendor, with its kind."""
    overflow: ClassVar[str]
    """The vendor's words for a prompt that is too long, which its clients look for."""

    def route(self, path: str) -> Route | None:
        """What a percent-decoded path, without its query, asks for in this format."""
        return self.routes.get(path)

    def read(self, body: object, route: Route | None = None) -> Asked:
        """Read a parsed body. Bad input raises InvalidRequestError, and nothing else."""
        if not isinstance(body, dict):
            raise InvalidRequestError("the request's body must be a JSON object")
        in_path = self.model_in_path
        model = route.model if route and in_path else body.get("model")
        stream = route.stream if route and in_path else body.get("stream")
        if not isinstance(model, str) or not model.strip() or not model.isprintable():
            raise InvalidRequestError("model must be a model's name, on one line")
        if not isinstance(stream, bool | None):
            raise InvalidRequestError("stream must be true or false")
        asked, fields = Asked(self, body, model, bool(stream)), self.normalised(body)
        for name in fields:  # servers written in Go match a field's name in any case
            if name not in _JUDGED and name.casefold() in _JUDGED:
                raise InvalidRequestError(f"{name} must be written in lower case")
        asked.tools = tuple(self.read_tools(asked, fields.get("tools") or []))
        self.read_messages(asked, fields)
        asked.messages = tuple([m for s in asked.system + asked.turns for m in s.messages])
        self._read_config(asked, fields)
        return asked

    def _read_config(self, asked: Asked, fields: Json) -> None:
        declared: Json = {}
        paths = {}
        for name, spellings in self.settings.items():
            for path in spellings:
                if (value := value_at(fields, path)) is None:
                    continue
                if name == "max_tokens":
                    value = max(self._limit(path, value), declared.get(name, 1))
                elif name == "stop_sequences" and isinstance(value, str):
                    value = [value]
                declared[name], paths[name] = value, path
        extras = self.extras_in(fields)
        # A server may ignore a foreign spelling, so one can raise the limit but never set it.
        others = [self._limit(name, extras[name]) for name in TOKEN_LIMITS & extras.keys()]
        if others and "max_tokens" in declared:
            declared["max_tokens"] = max(declared["max_tokens"], *others)
        asked.one_call = extras.get("parallel_tool_calls") is False
        asked.no_counterpart = {
            name
            for name, value in extras.items()
            if (value or value == {})
            and name not in self.hints
            and value != self.defaults.get(name)
        }
        for name in ("n", "best_of", "candidateCount"):
            if type(count := extras.get(name, 1)) is not int or count < 1:
                raise InvalidRequestError(f"{name} must be a whole number, 1 or more")
            asked.choices = max(asked.choices, count)
        if (choice := fields.get("tool_choice")) is not None:
            asked.tool_choice = reading("tool_choice", self.read_tool_choice, asked, choice)
            if asked.tool_choice is None:  # such as a vendor-run tool
                extras["tool_choice"] = choice
                asked.no_counterpart.add("tool_choice")
        for name, value in extras.items():
            declared |= reading(name, self.read_setting, asked, name, value)
        try:
            asked.config = RuntimeConfig.parse(declared | {"extras": extras}, "config")
        except InvalidRequestError as error:
            message = str(error)
            for name, path in paths.items():
                message = message.replace(f"config.{name}", path)
            raise InvalidRequestError(message.removeprefix("config.")) from None

    def _limit(self, path: str, value: object) -> int:
        if type(value) is not int or value < self.least_output:
            raise InvalidRequestError(f"{path} must be a whole number, {self.least_output} or more")
        return value

    def normalised(self, body: Json) -> Json:
        """`body` with one spelling for each field that this class's tables name."""
        return body

    def extras_in(self, fields: Json) -> Json:
        """The fields other than the conversation, the tools and those in `settings`."""
        read = {path for spellings in self.settings.values() for path in spellings}
        read |= {"model", "stream", "stream_options", "tools", "tool_choice", self.turns_key}
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in read and name != self.system_key
        }

    def extra_path(self, name: str) -> tuple[str, ...]:
        """Where in a body an extra goes."""
        return (name,)

    @abstractmethod
    def read_tools(self, asked: Asked, given: Any) -> Iterator[Tool | ServerTool]:
        """The tools, each of which also gets an entry in `asked.definitions`."""

    @abstractmethod
    def read_messages(self, asked: Asked, fields: Json) -> None:
        """Fill in `asked.system` and `asked.turns`."""

    def read_tool_choice(self, asked: Asked, given: Any) -> ToolChoice | None:
        """None for a choice that only this format has."""
        return None

    @abstractmethod
    def read_setting(self, asked: Asked, name: str, value: Any) -> Json:
        """The config fields that an extra stands for. An output schema is set on `asked`."""

    @abstractmethod
    def write_turns(self, edit: Edit, run: list[Message]) -> list[Json]:
        """Messages that a layer added or changed, as a body's turns."""

    def write_system(self, asked: Asked, pieces: list[Any]) -> object:
        """The system field, from the caller's own pieces and the messages that layers wrote."""
        raise NotImplementedError

    def write_tools(self, asked: Asked, tools: list[tuple[Tool | ServerTool, Json]]) -> list[Json]:
        """The body's `tools`, from each tool and its definition."""
        return [definition for _, definition in tools]

    def mend_reasoning(self, body: Json, request: Request) -> None:  # noqa: B027
        """Make `body` acceptable, though its reasoning is stale or has been taken out."""

    def encoded_tool(self, body: Json) -> Json:
        """The definition in a body that the codec wrote for one tool."""
        definition: Json = body["tools"][0]
        return definition

    def references(self, body: Json) -> Iterator[Reference]:
        """The state at the vendor that a body refers to. It must be one that `read` takes."""
        return self._state_in(body.get(self.turns_key), body | {self.turns_key: None})

    def other_models(self, body: Json) -> list[str]:
        """The models that a body names beside `model`, as in a tool or a list of backups."""
        lists = [given for n in ("models", "fallbacks") if isinstance(given := body.get(n), list)]
        turns = body.get(self.turns_key)
        later = [turn.get("tools") for turn in turns] if isinstance(turns, list) else []
        tools = [t for each in (body.get("tools"), *later) if isinstance(each, list) for t in each]
        # A function's fields are the caller's data, but a vendor-run tool's `parameters` aren't.
        built_in = [t for t in tools if type(t) is dict and _is_built_in(t.get("type"))]
        names = [name for given in lists for name in given]
        names += (name for _, name in _find([lists, built_in], {"model"}, skip=frozenset()))
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))

    def introduced(self, reply: Mapping[str, Any]) -> list[Reference]:
        """The state at the vendor that a buffered body of this format tells its caller about."""
        return list(self._state_in(reply))

    def _state_in(self, *values: object) -> Iterator[Reference]:
        for name, value in _find(list(values), self.state_fields.keys()):
            for each in value if isinstance(value, list) else [value]:
                if isinstance(found := each.get("id") if isinstance(each, dict) else each, str):
                    yield Reference(self.state_fields[name], found)

    def write(self, asked: Asked, response: Response) -> Json:
        """The buffered reply. Raises InvalidResponseError for a turn that ended in an error."""
        return self.writer(asked).whole(response)

    @abstractmethod
    def writer(self, asked: Asked) -> StreamWriter: ...

    @abstractmethod
    def error_body(self, status: int, message: str) -> Json:
        """The body of an error, with the type and code that the vendor gives that status."""

    def write_error(self, error: Exception) -> tuple[int, Json]:
        """The status and body for a failed call.

        A spent budget is a 402, and an overflow has the vendor's wording. A failure of our own
        credential is a 502, and an exception that isn't ours a 500. Neither quotes the error.
        """
        status, message = _status_and_message(error)
        if isinstance(error, errors.ContextOverflowError):
            message = f"{self.overflow} ({message})"
        return status, self.error_body(status, message)

    def write_count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    def write_model(self, name: str) -> Json:
        entry: Json = self.write_models([name])["data"][0]
        return entry

    @abstractmethod
    def write_models(self, names: Sequence[str]) -> Json: ...


def inward_for(wire_format: str) -> Inward:
    """The inward half of one of `INWARD_FORMATS`."""
    inward: Inward = importlib.import_module(f".{wire_format}._inward", __package__).INWARD
    return inward


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, errors.AuthenticationError):
        return 502, "the service refused the gateway's own account; see the gateway's log"
    if isinstance(error, errors.UnknownPriceError):
        return 400, "the gateway has no price for this model, so its budget can't pay for a call"
    if isinstance(error, errors.AllProvidersFailedError):
        each = [_status_and_message(cause) for cause in error.errors]
        statuses = {status for status, _ in each}
        status = statuses.pop() if len(statuses) == 1 else 503
        return status, "every provider failed: " + "; ".join(message for _, message in each)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            is_too_large = status == 400 and getattr(error, "status", None) == 413
            is_overflow = isinstance(error, errors.ContextOverflowError)
            return 413 if is_too_large and not is_overflow else status, str(error)
    return 500, "the gateway failed; see its log"


def _is_built_in(kind: object) -> bool:
    return kind not in (None, "function", "custom", "namespace")


def reading(where: str, read: Callable[..., _T], *arguments: object) -> _T:
    """What `read` returns. If its input is malformed, an InvalidRequestError that says `where`."""
    try:
        return read(*arguments)
    except MALFORMED as error:
        if isinstance(error, InvalidRequestError) and str(error).startswith(where):
            raise
        raise unreadable(where, error) from None


def objects(given: object, where: str) -> list[Json]:
    """One of a body's lists, which must hold only objects."""
    if not isinstance(given, list):
        raise InvalidRequestError(f"{where} must be a list")
    for position, item in enumerate(given):
        if not isinstance(item, dict):
            raise InvalidRequestError(f"{where}[{position}] must be an object")
    return given


def objects_in(given: object, where: str) -> Iterator[tuple[str, Json]]:
    """The same objects, each with its path."""
    return ((f"{where}[{i}]", item) for i, item in enumerate(objects(given, where)))


def limited_choice(asked: Asked, names: Sequence[str], *, required: bool) -> ToolChoice:
    """The tool choice that lets the model call only `names`."""
    if required and len(names) == 1:
        return NamedTool(name=names[0])
    asked.allowed_tools = frozenset(names)
    return "required" if required else "auto"


def output_schema(asked: Asked, schema: object) -> None:
    """Ask for JSON: any object, unless a `schema` is given."""
    if not isinstance(schema, dict | None):
        raise TypeError("its schema must be an object")
    asked.response_schema = schema or {"type": "object"}


def _find(
    value: list[Any], names: Any, skip: frozenset[str] = _CALLERS_DATA
) -> Iterator[tuple[str, Any]]:
    """The fields at any depth in `value` whose name is in `names`, outside those in `skip`."""
    pending: list[Any] = [value]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending += node
        elif type(node) is dict:
            for name, item in node.items():
                if name in names:
                    yield name, item
                if type(item) is not str and name not in skip:
                    pending.append(item)
