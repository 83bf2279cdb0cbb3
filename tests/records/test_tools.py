import datetime
import enum
import functools
import pickle
from typing import Annotated, Literal, NotRequired, TypedDict, Unpack

import pytest
from pydantic import BaseModel, Field

from stackllm import Anthropic, InvalidRequestError, NamedTool, Request, ServerTool, Tool, ToolCall

REQUEST = Request(Anthropic("m"), "Hi")


def forecast(city: str, days: int = 3, unit: Literal["C", "F"] = "C") -> str:
    """Get the forecast.

    Args:
        city: The city's name,
            in English.
        days (int): How far ahead.

    Returns:
        city: Not a parameter.
    """
    return f"{city} {days} {unit}"


def sphinx(city: str, days: int):
    """Get the forecast.

    :param city: The city's name,
        in English.
    :param int days: How far ahead.
    :returns: Text.
    """


def numpy(city: str, days: int):
    """Get the forecast.

    Parameters
    ----------
    city : str
        The city's name,
        in English.
    days
        How far ahead.
    """


def test_types_become_the_schema_in_the_parameters_order():
    tool = Tool.from_function(forecast)
    assert tool.name == "forecast"
    assert tool.parameters["required"] == ["city"]
    assert tool.parameters["additionalProperties"] is False
    assert list(tool.parameters["properties"]) == ["city", "days", "unit"]
    unit = {"default": "C", "enum": ["C", "F"], "type": "string"}
    assert tool.parameters["properties"]["unit"] == unit


@pytest.mark.parametrize(
    ("function", "rest"),
    [
        (forecast, "\n\nReturns:\n    city: Not a parameter."),
        (sphinx, "\n\n:returns: Text."),
        (numpy, ""),
    ],
)
def test_the_docstring_becomes_the_descriptions(function, rest):
    tool = Tool.from_function(function)
    assert tool.description == "Get the forecast." + rest
    properties = tool.parameters["properties"]
    assert properties["city"]["description"] == "The city's name, in English."
    assert properties["days"]["description"] == "How far ahead."


def test_arguments_arrive_as_the_functions_own_types():
    class Colour(enum.Enum):
        RED = "red"

    class Point(BaseModel):
        x: int

    def draw(at: Point, /, colour: Colour, *, on: datetime.date, asker: Request):
        return at, colour, on, asker

    tool = Tool.from_function(draw)
    assert "asker" not in tool.parameters["properties"]
    result = tool.bind({"at": {"x": 1}, "colour": "red", "on": "2026-01-02"}, REQUEST)()
    assert result == (Point(x=1), Colour.RED, datetime.date(2026, 1, 2), REQUEST)


def test_pydantic_fields_and_names_that_pydantic_reserves_work():
    def query(schema: Annotated[str, Field(max_length=3)], _id: int = Field(7, description="Id.")):
        return schema, _id

    tool = Tool.from_function(query)
    assert tool.parameters["properties"]["_id"]["description"] == "Id."
    assert tool.bind({"schema": "abc"}, REQUEST)() == ("abc", 7)
    with pytest.raises(ValueError, match=r"\$\.schema: String should have at most 3"):
        tool.bind({"schema": "abcd"}, REQUEST)


def test_methods_partials_and_callable_objects_are_functions_too():
    class Shop:
        """Look a price up."""

        def price(self, item: str):
            return item

        def __call__(self, item: str):
            return item

    for function in (Shop().price, Shop()):
        assert Tool.from_function(function).bind({"item": "tea"}, REQUEST)() == "tea"
    in_oslo = Tool.from_function(functools.partial(forecast, city="Oslo"))
    assert (in_oslo.name, list(in_oslo.parameters["properties"])) == ("forecast", ["days", "unit"])
    assert in_oslo.bind({}, REQUEST)() == "Oslo 3 C"


def test_a_function_that_a_model_cant_call_is_refused_by_name():
    def loose(*args, **kwargs): ...
    def odd(lock: type(REQUEST.provider)): ...
    def unknown(x: "Missing"): ...  # noqa: F821

    for function in (loose, odd, unknown):
        with pytest.raises(InvalidRequestError, match=f"can't make a tool of {function.__name__}"):
            Tool.from_function(function)


def test_a_function_tool_takes_overrides_and_pickles():
    tool = Tool.from_function(forecast, name="weather", extras={"strict": True})
    copy = pickle.loads(pickle.dumps(tool))
    assert copy == tool
    assert (copy.name, copy.extras, copy.function) == ("weather", {"strict": True}, forecast)


def test_a_models_fields_become_the_parameters():
    class Search(BaseModel):
        """Search the notes."""

        query: str

    tool = Tool.from_model(Search)
    assert (tool.name, tool.description) == ("Search", "Search the notes.")
    assert tool.parameters["required"] == ["query"]


def test_a_call_takes_tools_in_every_form():
    search = {"type": "web_search_20260209", "name": "web_search"}
    request = REQUEST.replace(
        tools=[forecast, {"name": "now"}, search], tool_choice={"type": "tool", "name": "now"}
    )
    assert request.tools == (
        Tool.from_function(forecast),
        Tool(name="now"),
        ServerTool(definition=search),
    )
    assert request.tool_choice == NamedTool(name="now")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tools": forecast}, "tools must be a list"),
        ({"tools": [{"description": "x"}]}, r"tools\[0\]\.name: Field required"),
        ({"tools": [{"type": "function", "function": {}}]}, r"tools\[0\]\.name: Field required"),
        ({"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}, "config="),
        ({"tool_choice": "any"}, "use 'auto', 'required', 'none'"),
        ({"tool_choice": {"type": "tool"}}, r"tool_choice\.name: Field required"),
    ],
)
def test_malformed_tools_are_named(change, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        REQUEST.replace(**change)


def test_decorators_and_wrapped_partials_keep_the_types():
    class Logged:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __call__(self, *given, **named):
            return self.__wrapped__(*given, **named)

    def double(tenant: str, n: int, request: Request | None = None):
        return tenant, 2 * n, request

    tool = Tool.from_function(Logged(double))
    assert tool.bind({"tenant": "a", "n": "21"}, REQUEST)() == ("a", 42, REQUEST)
    tool = Tool.from_function(functools.update_wrapper(functools.partial(double, "a"), double))
    assert list(tool.parameters["properties"]) == ["n"]


def test_a_default_is_the_functions_own_object():
    notes = []

    def remember(note: str, into: list = notes):
        into.append(note)

    Tool.from_function(remember).bind({"note": "a"}, REQUEST)()
    assert notes == ["a"]


def test_a_function_may_take_its_call():
    def refund(order: str, call: ToolCall, request: Request):
        return order, call, request

    tool, call = Tool.from_function(refund), ToolCall(id="c1", name="refund")
    assert list(tool.parameters["properties"]) == ["order"]
    assert tool.bind({"order": "A"}, REQUEST, call)() == ("A", call, REQUEST)


def test_a_ready_made_schema_checks_the_arguments_and_passes_a_copy():
    def run(call: "ToolCall", /, *, request: Request, note: "Unknown" = None, **given):  # noqa: F821
        given["tags"].append("seen")
        return call, request, given

    schema = {"type": "object", "properties": {"tags": {"type": "array"}}}
    tool, call = Tool.from_schema(run, name="tag", parameters=schema), ToolCall(id="c", name="tag")
    arguments = {"tags": [], "call": 1, "max-age": 2, "request": "forged"}
    expected = {"tags": ["seen"], "call": 1, "max-age": 2}
    assert tool.bind(arguments, REQUEST, call)() == (call, REQUEST, expected)
    assert (tool.parameters, arguments["tags"]) == (schema, [])
    with pytest.raises(ValueError, match=r"\$\.tags: 1 is not of type 'array'"):
        tool.bind({"tags": 1}, REQUEST)


def test_a_tool_with_a_ready_made_schema_pickles():
    tool = Tool.from_schema(dict, name="echo", parameters={"type": "object"})
    copy = pickle.loads(pickle.dumps(tool))
    assert copy == tool
    assert copy.bind({"a": 1}, REQUEST)() == {"a": 1}


def test_a_calls_digest_covers_what_an_approver_sees():
    call = ToolCall(id="c1", name="refund", arguments={"order": "é", "cents": 5})
    assert call.digest == "097194a640f5710d451cab0cc70fdde6ab6d2f13cce7a9f44728a2041d5fa722"
    assert call.replace(arguments={"cents": 5, "order": "é"}, cache=True).digest == call.digest
    changes = [{"id": "c2"}, {"name": "pay"}, {"arguments": {"order": "é", "cents": "5"}}]
    assert call.digest not in [call.replace(**change).digest for change in changes]


def test_every_description_reaches_the_model():
    def ship(day: Annotated[str, "ISO"] | None, kg: Annotated[int, Field(description="Whole")]):
        """Ship it.

        Args:
            kg: The weight.

                Rounded up.

        Warning:
            Ask first.
        """

    tool = Tool.from_function(ship)
    assert tool.description == "Ship it.\n\nWarning:\n    Ask first."
    described = [p["description"] for p in tool.parameters["properties"].values()]
    assert described == ["ISO", "The weight. Rounded up.\nWhole"]


def test_a_tool_takes_what_its_function_takes_unless_given_a_schema_of_its_own():
    def page(number: int, size: int = None) -> "Unimported":  # noqa: F821, RUF013
        return number, size

    tool, arguments = Tool.from_function(page), {"number": "3", "size": None}
    tool.check(arguments)
    assert tool.bind(arguments, REQUEST)() == (3, None)
    with pytest.raises(ValueError, match="not of type 'integer'"):
        tool.check({"number": "three"})
    narrowed = tool.replace(parameters={"properties": {"number": {"maximum": 2}}})
    with pytest.raises(ValueError, match="maximum"):
        narrowed.check({"number": 3})


def run(function, **arguments):
    tool = Tool.from_function(function)
    tool.check(arguments)
    return tool.bind(arguments, REQUEST)()


def test_a_parameter_that_json_cant_describe_is_named():
    def query(sql: str, provider: Anthropic): ...

    with pytest.raises(InvalidRequestError, match=r"parameter provider: .*functools\.partial"):
        Tool.from_function(query)


def test_variable_positional_arguments_are_an_array():
    def total(start: int, *dates: datetime.date, unit: str = "d"):
        return start, dates, unit

    assert Tool.from_function(total).parameters["properties"]["dates"]["type"] == "array"
    assert run(total, start=1, dates=["2026-01-02"]) == (1, (datetime.date(2026, 1, 2),), "d")
    assert run(total, start=1) == (1, (), "d")


def test_variable_keywords_are_further_properties_of_their_type():
    def find(table: str, **filters: int):
        """Find rows.

        Args:
            **filters: Column values.
        """
        return table, filters

    schema = Tool.from_function(find).parameters
    assert schema["additionalProperties"] == {"type": "integer"}
    assert schema["description"] == "Column values."
    assert run(find, table="t", year="2026") == ("t", {"year": 2026})
    with pytest.raises(ValueError, match="year"):
        run(find, table="t", year="soon")


def test_unpacked_keywords_are_properties_and_absent_ones_stay_absent():
    class Options(TypedDict):
        depth: int
        since: NotRequired[datetime.date]

    def crawl(**options: Unpack[Options]):
        return options

    schema = Tool.from_function(crawl).parameters
    assert (list(schema["properties"]), schema["required"]) == (["depth", "since"], ["depth"])
    assert run(crawl, depth=1) == {"depth": 1}
    assert run(crawl, depth=1, since="2026-01-02")["since"] == datetime.date(2026, 1, 2)


@pytest.mark.parametrize("name", ["user", "token", "request"])
def test_variable_keywords_cant_replace_what_the_program_supplies(name):
    def act(user: str, request: Request, **more):
        return user, more

    bound = functools.partial(act, user="ann", token="t")
    assert run(bound, note=1) == ("ann", {"token": "t", "note": 1})
    with pytest.raises(ValueError, match=f"{name}: this argument can't be given"):
        run(bound, **{name: "x"})


def test_an_infinite_default_stays_out_of_the_schema():
    def search(max_price: float = float("inf")):
        return max_price

    assert Tool.from_function(search).parameters["properties"] == {"max_price": {"type": "number"}}
    assert run(search) == float("inf")
