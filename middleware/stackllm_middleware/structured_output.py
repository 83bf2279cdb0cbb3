import re
from dataclasses import dataclass
from functools import partial
from typing import get_args

from stackllm import (
    Handler,
    Output,
    Request,
    Response,
    Schema,
    Strategy,
    StructuredOutputError,
)

_FENCED = re.compile(r"```(?:json)?\s*(\{.*\})\s*\Z", re.DOTALL | re.IGNORECASE)
_WHY = {
    "length": "it was cut off, so raise max_tokens",
    "content_filter": "the model refused",
    "error": "the provider reported an error",
}


@dataclass(frozen=True)
class StructuredOutput:
    """Decides how to ask for a `response_schema`, and validates the answer into `parsed`.

    It sits inside `Fallback`, because the best `strategy` depends on the provider. A class's schema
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
        return parse(
            await call_next(request.replace(output=output, checks=(*request.checks, parse)))
        )

    def _choose(self, request: Request, schema: Schema) -> Output:
        strategy = self.strategy or request.provider.output_strategies(request)[0]
        if strategy == "native" and (
            self.adapt_schema or isinstance(request.response_schema, type)
        ):
            if adapted := request.provider.adapt_schema(schema.json()):
                return Output("native", adapted)
            # Not "tool": the models that have native output are those that may refuse forced tools.
            strategy = self.strategy or "prompt"
        return Output(strategy, schema.json())


def parse_output(schema: Schema, strategy: Strategy, response: Response) -> Response:
    response = response.replace(output_strategy=strategy)
    if response.message.tool_calls or response.paused:
        return response  # the answer is still to come
    try:
        if response.finish_reason == "content_filter":
            raise ValueError("whatever it wrote isn't an answer")
        return response.replace(parsed=schema.parse(_answer(response)))
    except ValueError as error:
        why = _WHY.get(response.finish_reason)
        raise StructuredOutputError(
            f"{why}; {error}" if why else str(error),
            response=response,
            response_schema=schema.json(),
        ) from error


def _answer(response: Response) -> str:
    """The JSON in a reply: what follows any server tool's work, out of its code fence."""
    text = ""
    for block in response.message.blocks:
        text = text + block.text if block.type == "text" else "" if block.type == "opaque" else text
    text = text or response.text
    if text.count("```") >= 2 and not text.lstrip().startswith("{"):
        fenced = _FENCED.match(text[text.index("```") : text.rindex("```")])
        return fenced[1] if fenced else text
    return text
