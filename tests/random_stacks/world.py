"""Three simulated providers, a tool, a store, and a record of every request that was sent."""

import zlib
from collections import Counter, deque
from dataclasses import dataclass

import httpx
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON

from stackllm import (
    Anthropic,
    ContextOverflowError,
    Defer,
    Gemini,
    OpenAI,
    ProviderError,
    StoreUnavailableError,
    Tokens,
)
from stackllm.middleware import MemoryStore, Price
from stackllm.testing import Simulator, answer, call, disconnect, fail, forever, say
from tests.middleware.telemetry import Telemetry
from tests.random_stacks.virtual_time import LoopClock

USAGE = (30, 10)
ESTIMATE = Tokens(40, 20)
PRICES = {"model-0": Price(3, 15), "model-1": Price(1, 8), "model-2": Price(0.3, 2.5)}
STORE_SECONDS = 0.02
OLD_TURNS = [
    {"role": role, "content": f"Earlier {n}. " + "word " * 300}
    for n in range(3)
    for role in ("user", "assistant")
]
"""A history that `Compact` has to cut."""

# Each turns the reply that the model would have given into what is sent instead.
FAULTS = {
    "outage": lambda reply: fail(503, retry_after=None),
    "long outage": lambda reply: fail(503, retry_after=30),
    "429": lambda reply: fail(429, retry_after=30),
    "long 429": lambda reply: fail(429, retry_after=1800),
    "bad key": lambda reply: fail(401),
    "bad request": lambda reply: fail(400),
    "overflow": lambda reply: fail(ContextOverflowError),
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
    """Seconds since the start, on the wall clock, which is the one that a budget's periods use."""
    provider: str
    own_key: bool
    """It carried a key of the caller's, and not the provider's."""
    tenant: str
    caller: int
    prompt: str
    open: bool = True
    answered: bool = False
    status: int | None = None
    charge: tuple[int, int] = (ESTIMATE.total, ESTIMATE.total)
    """The least and the most tokens that the docs say it is charged."""


class World:
    def __init__(self, traced):
        self.clock = LoopClock()
        self._start = self.clock.time()
        self.telemetry = Telemetry(sampler=ALWAYS_ON if traced else ALWAYS_OFF)
        self.sent = []
        self.runs = Counter()
        self.store_faults = deque()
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
        return f"did {job}"

    async def approve(self, call, request):
        if call.arguments["job"].startswith("unapprovable"):
            raise ConnectionError("the approval service is down")
        return Defer() if call.arguments["job"].startswith("deferred") else True

    async def record(self, request, call_next):
        """The innermost layer."""
        own_key = "x-api-key" in request.headers
        at = self.clock.time() - self._start
        sent = Sent(at, request.provider.model, own_key, **request.context)
        self.sent.append(sent)
        try:
            response = await call_next(request)
        except ProviderError as error:
            sent.status = error.status
            if (error.status or 0) >= 400:
                sent.charge = (0, 0)
            elif isinstance(error.__cause__, httpx.ConnectError):
                self.sent.remove(sent)  # it reached no server, so no limit counts it
            else:  # a cut reply may have reported its input
                sent.charge = (USAGE[0] + ESTIMATE.output, ESTIMATE.total)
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


class RemoteStore:
    """A shared store whose commands take time, and may be lost on the way there or back."""

    def __init__(self, world):
        self._world, self._contents, self._counted = world, MemoryStore(), set()

    async def reserve(self, *arguments):
        return await self._command(self._contents.reserve, *arguments)

    async def write(self, entries, now):
        await self._command(self._write_once, entries, now)

    async def get(self, *arguments):
        return await self._command(self._contents.get, *arguments)

    async def put(self, *arguments):
        await self._command(self._contents.put, *arguments)

    async def aclose(self):
        pass

    async def _write_once(self, entries, now):
        new = [entry for entry in entries if entry[:2] not in self._counted]
        self._counted |= {entry[:2] for entry in new if entry.kind == "spent"}
        await self._contents.write(new, now)

    async def _command(self, method, *arguments):
        faults = self._world.store_faults
        lost = faults.popleft() if faults else None
        await self._world.clock.sleep(STORE_SECONDS)
        result = None if lost == "command" else await method(*arguments)
        if lost:
            raise StoreUnavailableError(f"the {lost} was lost")
        return result


def _reply(received):
    messages = received.messages
    asked = [m.text for m in messages if m.role == "user"]
    if "<conversation>" in asked[0]:
        return say("A summary.")
    prompt, *corrections = (text for text in asked if not text.startswith(("Earlier", "Summary")))
    if received.schema:
        is_sloppy = "sloppy" in prompt and not corrections
        return say("Not JSON.") if is_sloppy else answer({"echo": prompt})
    results = [m.text for m in messages if m.role == "tool"]
    is_over = any("RuntimeError" in text or text.startswith(f"did {prompt}") for text in results)
    if "work" in received.tool_names and "#" in prompt and not is_over:
        # Named after the history, so that only a repeat of the same turn gives the same job.
        history = zlib.crc32(repr([(m.role, m.text) for m in messages]).encode())
        is_second = any(text.startswith("did first") for text in results)
        return call("work", job=f"{'' if is_second else 'first '}{prompt} after {history}")
    return say(f"Echo of {prompt}")
