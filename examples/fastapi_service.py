"""A streaming chat endpoint with tools, a backup vendor and a budget per tenant.

Run as a script, it calls itself in-process against simulated vendors. To serve it for real, set the
vendors' keys and pass `create_app(Anthropic("claude-opus-4-6"), OpenAI("gpt-6-sol"))` to uvicorn.
With several workers, give `Budget` a `store="redis://..."`.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from stackllm import (
    Anthropic,
    BudgetExceededError,
    Client,
    InvalidRequestError,
    OpenAI,
    Provider,
    Request,
    StackLLMError,
    Stream,
)
from stackllm.middleware import Budget, Fallback, Timeout, ToolLoop, default_layers
from stackllm.testing import Simulator, call, fail, forever, say

ORDERS = {"acme": {"A-17": "shipped on Monday"}}
STATUS = {BudgetExceededError: 402, InvalidRequestError: 400}


class Question(BaseModel):
    text: str


def order_status(order_id: str, request: Request) -> str:
    """Say where an order is."""
    # The tenant comes from the request, so the model can't ask for another tenant's orders.
    return ORDERS.get(request.context["tenant"], {}).get(order_id, "There is no such order.")


def create_app(primary: Provider, backup: Provider) -> FastAPI:
    layers = (
        default_layers()
        .add(Timeout(120))
        .add(ToolLoop([order_status]))
        .add(Fallback(backup, timeout=20))
        .add(Budget(tokens=5_000, period=86_400, key=lambda request: request.context["tenant"]))
    )
    client = Client(primary, layers=layers, config={"max_tokens": 1024})

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    # A header stands in for your authentication here.
    async def reply(question: Question, tenant: Annotated[str, Header()]) -> AsyncIterator[Stream]:
        """Enters the stream before the 200 is sent, and leaves it however the response ends."""
        try:
            async with client.stream(question.text, context={"tenant": tenant}) as stream:
                yield stream
        except StackLLMError as error:
            raise HTTPException(STATUS.get(type(error), 502), error.category) from error

    app = FastAPI(lifespan=lifespan)

    @app.post("/chat")
    async def chat(stream: Annotated[Stream, Depends(reply)]) -> StreamingResponse:
        return StreamingResponse(as_events(stream), media_type="text/event-stream")

    return app


async def as_events(stream: Stream) -> AsyncIterator[str]:
    try:
        async for text in stream.text():
            yield f"data: {json.dumps({'text': text})}\n\n"  # so a newline can't end the event
    except StackLLMError as error:
        yield f"event: error\ndata: {json.dumps({'category': error.category})}\n\n"


async def main() -> None:
    claude = Simulator(call("order_status", order_id="A-17"), forever(fail(529)))
    gpt = Simulator(say("It shipped on Monday.").with_usage(4_000, 500), say("Hello."))
    app = create_app(
        Anthropic("claude-opus-4-6", transport=claude), OpenAI("gpt-6-sol", transport=gpt)
    )
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
        for tenant, text in [("acme", "Where is A-17?"), ("acme", "Thanks!"), ("other", "Hi")]:
            reply = await http.post("/chat", json={"text": text}, headers={"tenant": tenant})
            print(tenant, reply.status_code, " ".join(reply.text.split()))


if __name__ == "__main__":
    asyncio.run(main())
