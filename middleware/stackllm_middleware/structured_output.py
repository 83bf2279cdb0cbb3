from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import get_args

from stackllm import Handler, Output, Request, Response, Schema, Strategy

from ._shared.large_checks import run_check


@dataclass(frozen=True)
class StructuredOutput:
    """Decides how to ask for a `response_schema`, and validates the answer into `parsed`.

    It sits inside `Fallback`, because the best `strategy` depends on the provider. A type's schema
    is always fitted to what the vendor takes, and a dict only with `adapt_schema`. Either way, the
    answer is validated against the original.
    """

    strategy: Strategy | None = None
    adapt_schema: bool = False

    place = "StructuredOutput"

    def __post_init__(self) -> None:
        if self.strategy not in (None, *get_args(Strategy)):
            raise ValueError(f"strategy is one of {get_args(Strategy)}, not {self.strategy!r}")

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        if request.response_schema is None:
            return await call_next(request)
        schema = Schema(request.response_schema, "response_schema", request.provider.limits)
        output = self._choose(request, schema)
        request.observer.note("output_strategy", strategy=output.strategy)
        parse = partial(parse_output, schema, output.strategy)
        async with schema.unwrapping(request.on_event) as sink:
            response = await call_next(
                request.replace(output=output, on_event=sink, checks=(*request.checks, parse))
            )
        if not isinstance(request.response_schema, Mapping):
            # Not in a thread: pydantic is fast, and a class's validators may need the event loop.
            return parse(response)
        return await run_check(parse, response, size=len(response.text))

    def _choose(self, request: Request, schema: Schema) -> Output:
        strategy = self.strategy or request.provider.output_strategies(request)[0]
        if strategy == "native" and (
            self.adapt_schema or not isinstance(request.response_schema, Mapping)
        ):
            if adapted := request.provider.adapt_schema(schema.as_object()):
                return Output("native", adapted)
            # The next choice isn't "tool", since models with native output may refuse forced tools.
            strategy = self.strategy or "prompt"
        return Output(strategy, schema.as_object())


def parse_output(schema: Schema, strategy: Strategy, response: Response) -> Response:
    return schema.read(response.replace(output_strategy=strategy))
