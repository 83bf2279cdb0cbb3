"""A fallback layer with a timeout and a bound on waits, written from public names alone.

It works with the built-in layers as `Fallback` does, because all that they tell each other is on
the request, the response or the error.
"""

import asyncio
from dataclasses import dataclass

from stackllm import (
    Anthropic,
    Client,
    Event,
    Handler,
    OpenAI,
    Provider,
    Request,
    Response,
    StackLLMError,
    Tap,
    Tokens,
    UnavailableError,
    keep_progress,
)
from stackllm.middleware import CircuitBreaker, default_layers
from stackllm.testing import Simulator, check_layer, fail, forever, say


@dataclass
class MyFallback:
    backup: Provider
    timeout: float
    max_wait: float = 5

    place = "Fallback"
    max_calls = 2

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        tap, spent = Tap(request.on_event), Tokens()
        request = tap.on(request)
        # Inner layers raise rather than wait for long, since there is a backup.
        tries = [request.replace(max_wait=self.max_wait), request.route(self.backup)]
        while True:
            attempt = tries.pop(0)
            try:
                response = await self.timed(attempt, call_next)
                return response.replace(earlier_tokens=spent + response.earlier_tokens)
            except StackLLMError as error:
                if error.skipped_wait and attempt.max_wait == self.max_wait:
                    tries.append(request.replace(resumes=error))  # wait after all, as a last resort
                moves_on = error.transient or attempt.provider is self.backup
                if tap.emitted or tap.failed or not (tries and moves_on):
                    keep_progress(error, tokens=spent)
                    raise
                spent += error.total_tokens
                name = tries[0].provider.name
                request.observer.note("fallback", provider=name, category=error.category)
            except BaseException as error:
                keep_progress(error, tokens=spent)
                raise

    async def timed(self, request: Request, call_next: Handler) -> Response:
        """Limit the time to the first event, or to the reply if the call isn't streamed."""
        sink, scope = request.on_event, asyncio.timeout(self.timeout)

        async def stop_timeout(event: Event) -> None:
            assert sink is not None
            if not scope.expired():
                scope.reschedule(None)
            await sink(event)

        # With the scope on the request, CircuitBreaker counts its expiry against the provider.
        request = request.replace(on_event=sink and stop_timeout, provider_timeout=scope)
        try:
            async with scope:
                return await call_next(request)
        except TimeoutError:
            if not scope.expired():
                raise
            raise UnavailableError(f"{request.provider.name} timed out") from None


async def main() -> None:
    hung = Simulator(forever(say("Too late.").delayed(60)))
    backup = OpenAI("gpt-6-sol", transport=Simulator(forever("From the backup.")))
    layers = default_layers().add(MyFallback(backup, timeout=0.5)).add(CircuitBreaker(failures=1))
    async with Client(Anthropic("claude-opus-4-6", transport=hung), layers=layers) as client:
        for _ in range(3):
            response = await client.complete("Hello", max_tokens=100)
            print(response.text)
            assert response.provider == "openai"
    assert len(hung.calls) == 1  # the timeout opened the circuit

    # A wait that was skipped for a backup that is down is waited out after all.
    limited = Anthropic("claude-opus-4-6", transport=Simulator(fail(429, retry_after=0.2), "Hi."))
    down = OpenAI("gpt-6-sol", transport=Simulator(forever(fail(503))))
    layers = default_layers().add(MyFallback(down, timeout=600, max_wait=0.1))
    async with Client(limited, layers=layers) as client:
        assert (await client.complete("Hello", max_tokens=100)).provider == "anthropic"

    await check_layer(lambda: MyFallback(backup, timeout=600))


if __name__ == "__main__":
    asyncio.run(main())
