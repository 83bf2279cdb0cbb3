"""Random conversations on random stacks, whose streams are steered, stopped, failed and left.

Whatever happens, `new_messages` can be appended and sent to the strict simulator in every format.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from stackllm import (
    Anthropic,
    Bedrock,
    Client,
    Converse,
    Defer,
    Finish,
    Gemini,
    InvalidRequestError,
    OpenAI,
    OpenAIResponses,
    StackLLMError,
    ToolCall,
    UserMessage,
)
from stackllm.middleware import Budget, Cache, Compact, Fallback, RateLimit, Reask, Retry, ToolLoop
from stackllm.testing import Simulator, call, fail, forever, say, think
from tests.amounts import amount
from tests.calls import stack_with

BEDROCK = {"host": Bedrock(region="us-east-1"), "api_key": "placeholder"}
FORMATS = [
    partial(Anthropic, "claude-opus-5-6"),
    partial(OpenAI, "gpt-5"),
    partial(OpenAIResponses, "gpt-5.2"),
    partial(Gemini, "gemini-3-pro"),
    partial(Converse, "us.anthropic.claude-opus-5-6", **BEDROCK),
]
CONFIG = {"max_tokens": 4000, "reasoning": "high"}
CONVERSATIONS = int(os.environ.get("STACKLLM_RANDOM_STACKS", "0")) or amount(in_ci=40, otherwise=8)


class Conversation:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.history, self.saves, self.runs, self.sent = [], [], Counter(), []
        self.model = Simulator(forever(self.reply))
        first, backup = (kind(transport=self.model) for kind in chance.sample(FORMATS, 2))
        helper = Client(backup, layers=stack_with(Retry(1)), config=CONFIG)
        self.optional = [self.submit, helper.as_tool("delegate", "")]
        loop = ToolLoop(
            [self.work], 5, approve=self.approve, tools_for=self.tools_for, on_turn=self.save
        )
        optional = [
            *(Compact(1500), Fallback(backup), Reask(), Cache()),
            *(Budget(tokens=10**9), RateLimit(max_concurrency=1), self.rewrite),
        ]
        layers = [layer for layer in optional if chance.random() < 0.4]
        retry = Retry(2, backoff=lambda attempt: 0)
        self.client = Client(first, layers=stack_with(loop, retry, *layers), config=CONFIG)

    async def work(self, size: int, made: ToolCall) -> str:
        self.runs[made.id] += 1
        await self.pause()
        if not size:
            raise RuntimeError("the tool crashed")
        return "word " * size

    async def submit(self):
        return Finish("submitted")

    async def approve(self, call, request):
        return self.chance.choice([True] * 6 + [False, Defer()])

    async def tools_for(self, request):
        # A tool with a deferred call must still be there when the call is resumed.
        return [tool for tool in self.optional if request.approvals or self.chance.random() < 0.6]

    async def save(self, new_messages, request):
        self.saves.append(new_messages)
        await self.pause()

    async def rewrite(self, request, call_next):
        rule = {"role": "system", "content": f"Rule {self.chance.randrange(2)}."}
        return await call_next(request.replace(messages=[rule, *request.messages]))

    async def pause(self):
        for _ in range(self.chance.randrange(4)):
            await asyncio.sleep(0)

    def reply(self, received):
        chance = self.chance
        text = say(f"Answer {len(self.model.calls)}, in a few words.")
        if not received.tools:
            return text
        calls = [call("work", size=chance.choice([0, 5, 5, 2000])) for _ in range(3)]
        calls += [call("submit"), call("delegate", task="Help."), call("invented")]
        turn = sum(chance.sample(calls, chance.randint(1, 3)), think("Hm."))
        botched = say('<tool_call>{"name": "work"}</tool_call>')
        faults = [fail(503, retry_after=None), fail(401), turn.cut(3), turn.truncated(), botched]
        return chance.choice([*[turn, turn + text, think("So.") + text] * 4, *faults])

    async def talk(self):
        """One streamed call. Its reader steers, stops and leaves at random."""
        approvals = {digest: self.chance.random() < 0.5 for digest in undecided(self.history)}
        if not approvals or self.chance.random() < 0.5:
            self.history.append(UserMessage(content=f"Question {len(self.history)}"))
        self.saves.clear()
        stream = self.client.stream(self.history, approvals=approvals)
        try:
            async with stream:
                async for _ in stream:
                    if (action := self.chance.random()) < 0.02:
                        break
                    if action < 0.04:
                        stream.stop()
                    elif action < 0.08:
                        with suppress(RuntimeError):  # the call has ended
                            stream.send(text := f"Steering {len(self.sent)}")
                            self.sent.append(text)
        except InvalidRequestError:
            raise
        except StackLLMError:
            pass
        return stream.new_messages


def results_in(messages):
    return [message for message in messages if message.role == "tool"]


def undecided(history):
    answered = {result.tool_call_id for result in results_in(history)}
    turns = [message for message in history if message.role == "assistant"]
    return [c.digest for turn in turns for c in turn.tool_calls if c.id not in answered]


async def send_again(history, kind, tools):
    model = Simulator(forever("Accepted."))
    client = Client(kind(transport=model), layers=stack_with(ToolLoop(tools)), config=CONFIG)
    approvals = dict.fromkeys(undecided(history), False)
    response = await client.complete([*history, UserMessage(content="Go on.")], approvals=approvals)
    assert response.text == "Accepted."


@pytest.mark.parametrize("seed", range(CONVERSATIONS))
async def test_new_messages_can_always_be_appended_and_sent_in_every_format(seed):
    it = Conversation(seed)
    tools = [it.work, *it.optional]
    for _ in range(3):
        new_messages = await it.talk()
        if it.saves:
            saved = [*it.history, *it.chance.choice(it.saves)]
            await send_again(saved, it.chance.choice(FORMATS), tools)
            assert results_in(it.saves[-1]) == results_in(new_messages)
        it.history += new_messages
    for kind in FORMATS:
        await send_again(it.history, kind, tools)
    assert [m.text for m in it.history if m.text.startswith("Steering")] == it.sent
    assert set(it.runs.values()) <= {1}
    assert it.runs.keys() <= {result.tool_call_id for result in results_in(it.history)}
    assert asyncio.all_tasks() == {asyncio.current_task()}
