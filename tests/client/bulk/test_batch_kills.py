"""A batched job in a process that is really killed, at each moment that matters."""

import json
import subprocess
import sys
from collections import Counter

from stackllm.testing import Simulator, answer, forever, serve
from tests.amounts import slow

# Each run is a forked child, which costs less than an interpreter. It sends itself SIGKILL at its
# run's moment. The service is in the test's process, and so outlives them all.
KILLED_RUNS = """
import asyncio, gc, json, os, signal, sys
import httpx
from stackllm import Anthropic, Client, Gemini, OpenAI
from stackllm._jobs import job, polling, submitter  # job, so that no child has to import it
from stackllm.middleware import Budget, Cost, Price, Reask, default_layers

url, folder = sys.argv[1:]
submitter._TICK_SECONDS = 0.005
polling._FIRST_WAIT_SECONDS, polling._LISTING_DELAY_SECONDS = 0.001, 0
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}}, "required": ["label"]}
SCHEMA["additionalProperties"] = False

def reach(point):
    if point == moment:
        os.kill(os.getpid(), signal.SIGKILL)

class Mortal(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request):
        is_post = request.method == "POST"
        creates = is_post and request.url.path.endswith(("batches", "batchGenerateContent"))
        reach(creates and "before submitting")
        response = await super().handle_async_request(request)
        reach("after submitting" if creates else not is_post and "polling")
        return response

async def first(request, call_next):
    response = await call_next(request)
    reach("charged and not saved")
    return response

async def last(request, call_next):
    reach("reserved")
    return await call_next(request)

async def run(vendor, name):
    prices = {"m": Price(input=1000, output=1000)}
    budget = Budget(usd=10, prices=prices, store=f"sqlite:///{folder}/{name}-budget.db")
    layers = default_layers().add(Reask()).add(budget).add(Cost(prices)).add(first)
    provider = vendor("m", base_url=url + "/v1" * (vendor is OpenAI), transport=network)
    rows, cost = {number: f"{name} {number}" for number in range(6)}, 0
    async with Client(provider, layers=[*layers, last], config={"max_tokens": 16}) as client:
        options = {"checkpoint": f"{folder}/{name}.db", "response_schema": SCHEMA}
        async for _, reply in client.bulk(rows, batch=True, **options):
            reach("yielded")
            cost += reply.total_cost
        print(json.dumps([float(cost), await budget.spent(), await budget.remaining()]), flush=True)

network = Mortal()  # made once, since that is slow. It connects only in the children
gc.freeze()
for vendor in (Anthropic, OpenAI, Gemini):
    for moment in (
        "reserved", "before submitting", "after submitting", "polling", "after submitting",
        "charged and not saved", "yielded", None,
    ):
        if (pid := os.fork()) == 0:
            asyncio.run(run(vendor, vendor.__name__))
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == (signal.SIGKILL if moment else 0), moment
"""


@slow
def test_no_kill_makes_a_request_be_paid_for_or_charged_twice(tmp_path):
    def wrong_at_first(received):
        is_reask = any(message.role == "assistant" for message in received.messages)
        return answer({"label": "ok"} if is_reask else {}).with_usage(10, 10)

    with serve(model := Simulator(forever(wrong_at_first))) as url:
        command = [sys.executable, "-c", KILLED_RUNS, url, tmp_path]
        output = subprocess.check_output(command, text=True, timeout=120)
    assert [*map(json.loads, output.splitlines())] == [[0.12, {"usd": 0.12}, {"usd": 9.88}]] * 3
    asked = Counter(json.dumps(received.body) for received in model.calls)
    assert (len(asked), set(asked.values())) == (3 * 6 * 2, {1})
