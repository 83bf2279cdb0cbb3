"""A support agent as a web service: MCP tools, stored conversations, and refunds that wait.

To serve it, set ANTHROPIC_API_KEY and run this from its folder:

    uvicorn --factory support_agent:create_app

test_support_agent.py runs it with no key. It has no authentication: a real service must tie each
conversation to its customer, and let only staff reach /approvals.
"""

import json
import sqlite3
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from stackllm import (
    Client,
    Defer,
    InvalidRequestError,
    Provider,
    Request,
    StackLLMError,
    Stream,
    SystemMessage,
    ToolCall,
    UserMessage,
    dump_messages,
    load_messages,
)
from stackllm.mcp import MCPServer
from stackllm.middleware import Compact, Timeout, ToolLoop, default_layers

SHOP = Path(__file__).parent / "support_agent_mcp" / "shop.py"
RULES = SystemMessage(content="You help a shop's customers. Refund orders that were lost.")


class Question(BaseModel):
    text: str


class Decisions(BaseModel):
    approvals: dict[str, bool]
    """By the digests that the `deferred` event gave."""


class Conversations:
    """One request at a time holds a conversation, so two clicks on Approve make one refund."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._run("CREATE TABLE IF NOT EXISTS chats (id TEXT PRIMARY KEY, messages TEXT, held INT)")

    def claim(self, chat: str) -> list[Any]:
        rows = self._run(
            "INSERT INTO chats VALUES (?, ?, 1) "
            "ON CONFLICT DO UPDATE SET held = 1 WHERE NOT held RETURNING messages",
            chat,
            dump_messages([RULES]),
        )
        if not rows:  # also after a crash, when a person should check what had been done
            raise HTTPException(409, "This conversation is busy.")
        return load_messages(rows[0][0])

    def release(self, chat: str, messages: list[Any]) -> None:
        self._run(
            "UPDATE chats SET messages = ?, held = 0 WHERE id = ?", dump_messages(messages), chat
        )

    def _run(self, statement: str, *values: str) -> list[Any]:
        with closing(sqlite3.connect(self._path)) as db, db:
            return db.execute(statement, values).fetchall()


def approve(call: ToolCall, request: Request) -> bool | Defer:
    return Defer() if call.name == "refund" else True


def create_app(
    provider: Provider | str = "anthropic:claude-opus-4-6", data: Path = Path()
) -> FastAPI:
    shop = MCPServer.stdio(sys.executable, SHOP, data / "ledger.txt")
    layers = (
        default_layers()
        .add(Timeout(300))
        .add(ToolLoop([shop], approve=approve, on_error=lambda call, error: "The tool failed."))
        .add(Compact(50_000, summarizer=provider, store=f"sqlite:///{data / 'summaries.db'}"))
    )
    client = Client(provider, layers=layers, config={"max_tokens": 2048})
    conversations = Conversations(data / "conversations.db")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    @asynccontextmanager
    async def turn(chat: str, said: list[UserMessage], **options: Any) -> AsyncIterator[Stream]:
        """Stores the finished turns however the request ends, a closed browser tab included."""
        history = conversations.claim(chat)
        stream = client.stream([*history, *said], **options)
        try:
            async with stream:
                yield stream
        except InvalidRequestError as error:  # such as an approval that was used already
            raise HTTPException(400, error.category) from error
        except StackLLMError as error:
            raise HTTPException(502, error.category) from error
        finally:
            added = [*said, *stream.new_messages] if stream.new_messages else []
            conversations.release(chat, history + added)

    async def answer(chat: str, question: Question) -> AsyncIterator[Stream]:
        async with turn(chat, [UserMessage(content=question.text)]) as stream:
            yield stream

    async def resume(chat: str, decisions: Decisions) -> AsyncIterator[Stream]:
        async with turn(chat, [], approvals=decisions.approvals) as stream:
            yield stream

    app = FastAPI(lifespan=lifespan)

    @app.post("/chats/{chat}/messages")
    async def messages(stream: Annotated[Stream, Depends(answer)]) -> StreamingResponse:
        return StreamingResponse(as_events(stream), media_type="text/event-stream")

    @app.post("/chats/{chat}/approvals")
    async def approvals(stream: Annotated[Stream, Depends(resume)]) -> StreamingResponse:
        return StreamingResponse(as_events(stream), media_type="text/event-stream")

    return app


async def as_events(stream: Stream) -> AsyncIterator[str]:
    def line(event: dict[str, Any]) -> str:
        return f"data: {json.dumps(event)}\n\n"

    try:
        async for event in stream:
            if event.type in ("text_delta", "tool_call_start", "turn_discarded"):
                yield line(event.to_dict())
        for call in (await stream.response()).deferred:
            yield line({"type": "deferred", "digest": call.digest, "call": call.to_dict()})
    except StackLLMError as error:
        yield line({"type": "error", "category": error.category})
