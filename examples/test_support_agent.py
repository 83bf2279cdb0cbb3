"""The support agent with a simulated model and its real MCP server.

Run it with: pytest examples/test_support_agent.py
"""

import asyncio
import json
import runpy
from contextlib import asynccontextmanager
from pathlib import Path

import httpx

from stackllm import Anthropic
from stackllm.testing import Simulator, call, fail, think

create_app = runpy.run_path(str(Path(__file__).with_name("support_agent.py")))["create_app"]


@asynccontextmanager
async def service(model, data):
    app = create_app(Anthropic("claude-opus-4-6", transport=model), data)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://app/chats/1"
        ) as http,
    ):
        yield http


def events(reply):
    return [json.loads(line.removeprefix("data: ")) for line in reply.text.split("\n\n") if line]


async def test_a_refund_waits_through_a_restart_and_is_paid_once(tmp_path):
    model = Simulator(
        call("order_status", order_id="A-17"),
        think("It is lost.") + call("refund", order_id="A-17"),
    )
    async with service(model, tmp_path) as http:
        pending = events(await http.post("messages", json={"text": "Where is A-17?"}))[-1]
        assert (await http.post("messages", json={"text": "Hello?"})).status_code == 400
    assert pending["call"]["arguments"] == {"order_id": "A-17"}
    assert not (tmp_path / "ledger.txt").exists()

    model, decision = Simulator("Refunded."), {"approvals": {pending["digest"]: True}}
    async with service(model, tmp_path) as http:
        clicks = await asyncio.gather(*[http.post("approvals", json=decision) for _ in range(2)])
        late = await http.post("approvals", json=decision)
    assert [reply.status_code for reply in (*clicks, late)] == [200, 409, 400]
    assert events(clicks[0])[0]["text"] == "Refunded."
    assert (tmp_path / "ledger.txt").read_text("utf-8") == "refunded 'A-17'\n"


async def test_a_failure_loses_no_finished_turn(tmp_path):
    model = Simulator(call("order_status", order_id="A-17"), fail(401), "It was lost.")
    async with service(model, tmp_path) as http:
        failed = await http.post("messages", json={"text": "Where is A-17?"})
        await http.post("messages", json={"text": "Well?"})
    assert events(failed)[-1] == {"type": "error", "category": "provider_authentication"}
    assert [m.text for m in model.calls[-1].messages[-2:]] == ["lost in transit", "Well?"]
