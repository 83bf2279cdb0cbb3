"""Three simulated providers, a tool, and a record of every request that reached them."""

from collections import Counter, deque
from dataclasses import dataclass

import httpx

from stackllm import Anthropic, Gemini, OpenAI, ProviderError
from stackllm.testing import FakeClock, Simulator, answer, call, disconnect, fail, forever, say
from tests.random_stacks.layers import ESTIMATE

USAGE = (30, 10)

# Each turns the reply that the model would have given into what is sent instead.
FAULTS = {
    "outage": lambda reply: fail(503, retry_after=None),
    "long outage": lambda reply: fail(503, retry_after=30),
    "429": lambda reply: fail(429, retry_after=30),
    "bad key": lambda reply: fail(401),
    "bad request": lambda reply: fail(400),
    "disconnect": lambda reply: disconnect(),
    "cut": lambda reply: reply.cut(),
    "slow": lambda reply: reply.delayed(45),
    "slow stream": lambda reply: reply.delayed(between=10),
    "unknown tool": lambda reply: call("nothing").with_usage(*USAGE),
}


@dataclass(eq=False)
class Sent:
    """One request, as seen from inside every layer."""

    at: float
    provider: str
    tenant: str
    caller: int
    prompt: str
    open: bool = True
    answered: bool = False
    charge: tuple[int, int] = (0, ESTIMATE.total)
    """The least and the most tokens that the docs say it is charged."""


class World:
    def __init__(self):
        self.clock = FakeClock()
        self.sent = []
        self.runs = Counter()
        self.faults = [deque(), deque(), deque()]
        self.providers = [
            vendor(f"model-{n}", transport=self._simulator(self.faults[n]))
            for n, vendor in enumerate((Anthropic, OpenAI, Gemini))
        ]

    async def work(self, job: str) -> str:
        self.runs[job] += 1
        await self.clock.sleep(1)
        if job.startswith("crash"):
            raise RuntimeError("the tool crashed")
        return "worked"

    async def record(self, request, call_next):
        """The innermost layer."""
        who = request.context
        sent = Sent(self.clock.monotonic(), request.provider.model, **who)
        self.sent.append(sent)
        try:
            response = await call_next(request)
        except ProviderError as error:
            if (error.status or 0) >= 400:
                sent.charge = (0, 0)
            elif isinstance(error.__cause__, httpx.ConnectError):
                self.sent.remove(sent)  # it reached no server, so no limit counts it
            raise
        except BaseException:
            sent.charge = (ESTIMATE.total, ESTIMATE.total)
            raise
        finally:
            sent.open = False
        sent.answered, sent.charge = True, (sum(USAGE), sum(USAGE))
        return response

    def _simulator(self, faults):
        def step(received):
            reply = _reply(received).with_usage(*USAGE).delayed(0.5)
            return FAULTS[faults.popleft()](reply) if faults else reply

        return Simulator(forever(step), clock=self.clock)


def _reply(received):
    prompt = next(message.text for message in received.messages if message.role == "user")
    if received.schema:
        first_try = len(received.messages) == 1
        return say("Not JSON.") if first_try and "sloppy" in prompt else answer({"echo": prompt})
    done = sum(m.role == "tool" and m.content == "worked" for m in received.messages)
    crashed = any(m.role == "tool" and "crashed" in m.text for m in received.messages)
    if "work" in received.tool_names and "#" in prompt and not crashed and done < 2:
        return call("work", job=prompt if done else f"first {prompt}")
    return say(f"Echo of {prompt}")
