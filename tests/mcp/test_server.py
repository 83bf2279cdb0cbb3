import asyncio
import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback

import pytest
import uvicorn
from mcp import types
from mcp.server import Server

from stackllm import Capabilities, InvalidRequestError, SyncClient, ToolLoopError
from stackllm.mcp import MCPServer, _server, _session
from stackllm.mcp._server import content_of
from stackllm.middleware import ToolLoop
from stackllm.testing import Simulator, call
from tests.amounts import slow
from tests.calls import client_for, each_vendor
from tests.mcp import server as servers


@contextlib.asynccontextmanager
async def serving(app, port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0.1)
        server = uvicorn.Server(config)
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            await running


def with_sessions(app):
    """`app` as a server from before the protocol became stateless: it knows no discovery."""

    async def older(scope, receive, send):
        if (b"mcp-method", b"server/discover") not in scope.get("headers", ()):
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 404})
        return await send({"type": "http.response.body"})

    return older


async def results_of(client, model, step):
    model.add(step, "Done.")
    return (await client.complete("Hi")).new_messages[1:-1]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@each_vendor
async def test_results_of_every_kind_reach_the_model(vendor):
    turn = call("orders_get", id=7) + call("sizes") + call("echo", request="hi") + call("refund")
    model = Simulator()
    async with (
        serving(servers.shop().streamable_http_app()) as url,
        client_for(model, ToolLoop([MCPServer.http(url)]), vendor=vendor) as client,
    ):
        order, sizes, echo, refund, photo = await results_of(client, model, turn + call("photo"))
    assert (order.text, sizes.text, echo.text) == ('{"id":7,"state":"paid"}', "[1,2]", "hi")
    assert refund.is_error
    assert "It was refunded already." in refund.text
    assert [block.type for block in photo.blocks] == ["text", "image"]
    assert model.calls[0].tools[0].description == "Look an order up."


async def test_every_page_is_listed_under_names_that_any_vendor_takes():
    names, model = ["a.b", "a_b", "a/b", "9lives", "x" * 100, "x" * 101], Simulator()
    async with (
        serving(servers.paged(names).streamable_http_app()) as url,
        client_for(model, ToolLoop([server := MCPServer.http(url)])) as client,
    ):
        offered = [tool.name for tool in await server.get_tools()]
        results = await results_of(client, model, sum(map(call, offered[1:]), call(offered[0])))
    assert [result.text for result in results] == names
    assert (offered[1], offered[3], max(map(len, offered))) == ("a_b", "_9lives", 64)


async def test_a_clash_is_refused_and_prefix_and_only_settle_it():
    async def offered(*sources):
        model = Simulator("Done.")
        async with client_for(model, ToolLoop(sources)) as client:
            await client.complete("Hi")
        return model.calls[0].tool_names

    async with serving(servers.paged(["a", "b"]).streamable_http_app()) as url:
        plain = MCPServer.http(url)
        with pytest.raises(InvalidRequestError, match=r"two tools named 'a'.*prefix="):
            await offered(plain, MCPServer.http(url))
        other = pickle.loads(pickle.dumps(MCPServer.http(url, prefix="eu", only=["b"])))
        assert await offered(plain, other) == ["a", "b", "eu_b"]
        with pytest.raises(InvalidRequestError, match=r"only= names 'c'.*\['a', 'b'\]"):
            await offered(MCPServer.http(url, only=["c"]))


async def test_a_slow_tool_times_out_and_the_model_is_told():
    model = Simulator()
    async with (
        serving(servers.shop().streamable_http_app()) as url,
        client_for(model, ToolLoop([MCPServer.http(url, timeout=0.05)])) as client,
    ):
        (result,) = await results_of(client, model, call("hang"))
    assert result.is_error
    assert "didn't answer in time; the call may have run" in result.text


@pytest.mark.parametrize("wrap", [lambda app: app, with_sessions], ids=["stateless", "sessions"])
async def test_an_http_server_can_go_down_and_come_back_with_other_tools(wrap):
    model = Simulator()
    async with serving(wrap(servers.paged(["a"]).streamable_http_app())) as url:
        client = client_for(model, ToolLoop([MCPServer.http(url)]))
        await results_of(client, model, call("a"))
    port = int(url.split(":")[2].removesuffix("/mcp"))
    async with serving(wrap(servers.paged(["b"]).streamable_http_app()), port):
        assert (await results_of(client, model, call("b")))[0].text == "b"
    async with client:
        assert (await results_of(client, model, call("b")))[0].is_error


async def test_headers_are_sent_and_appear_in_no_error():
    app = servers.paged(["a"]).streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"right") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        return await send({"type": "http.response.body"})

    secret = "hunter" + "2"
    async with serving(guarded) as url:
        good = MCPServer.http(url, headers={"authorization": "right"})
        bad = MCPServer.http(f"{url}?key={secret}", headers={"authorization": secret})
        async with client_for(Simulator(), ToolLoop([good, bad])) as client:
            with pytest.raises(ToolLoopError, match="HTTP 401") as caught:
                await client.complete("Hi")
            assert len(await good.get_tools()) == 1
    assert secret not in "".join([*traceback.format_exception(caught.value), client.explain()])


async def test_a_child_process_that_dies_is_started_again():
    model = Simulator()

    async def kill_and_ask(received):
        os.kill(first, signal.SIGKILL)
        while is_running(first):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)  # for its closed pipe to be read
        return call("process")

    server = MCPServer.stdio(sys.executable, servers.__file__)
    async with client_for(model, ToolLoop([server])) as client:
        first = json.loads((await results_of(client, model, call("process")))[0].text)["pid"]
        second = json.loads((await results_of(client, model, kill_and_ask))[0].text)["pid"]
        (lost,) = await results_of(client, model, call("die"))
    assert first != second
    assert lost.is_error
    assert "may have run" in lost.text


@slow
async def test_a_child_that_hangs_or_floods_is_replaced_and_one_slow_tool_isnt(monkeypatch, caplog):
    monkeypatch.setattr(_session, "_PROBE_SECONDS", 1)
    monkeypatch.setattr(_session, "MAX_REPLY_BYTES", 2**20)
    model, pids = Simulator(), []
    server = MCPServer.stdio(sys.executable, servers.__file__, timeout=1)
    async with client_for(model, ToolLoop([server])) as client:
        for step in (
            call("echo", request="Hi"),
            call("hang"),
            call("flood", size=2**21),
            call("block"),
        ):
            await results_of(client, model, step)
            pids.append(
                json.loads((await results_of(client, model, call("process")))[0].text)["pid"]
            )
    assert [pids.index(pid) for pid in pids] == [0, 0, 2, 3]
    assert "over the limit of 1 MiB" in caplog.text
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("as_json", [False, True])
async def test_an_http_reply_over_the_limit_is_refused(monkeypatch, as_json):
    monkeypatch.setattr(_server, "MAX_REPLY_BYTES", 50_000)
    model = Simulator()
    async with (
        serving(with_sessions(servers.shop().streamable_http_app(json_response=as_json))) as url,
        client_for(model, ToolLoop([MCPServer.http(url, timeout=5)])) as client,
    ):
        (large,) = await results_of(client, model, call("flood", size=100_000))
        (small,) = await results_of(client, model, call("flood", size=3))
    assert (large.is_error, small.text) == (True, "xxx")


async def test_the_server_describes_itself_and_a_new_tool_is_offered_in_the_next_turn():
    model = Simulator(call("unlock"), call("secret"), "Done.")
    async with serving(servers.shop().streamable_http_app()) as url:
        server = MCPServer.http(url)
        async with client_for(model, ToolLoop([server])) as client:
            assert await server.instructions() == "Prices are in euros."
            hints = {tool.name: tool.annotations for tool in await server.get_tools()}
            response = await client.complete("Hi")
    assert (hints["sizes"], hints["echo"]) == ({"readOnlyHint": True}, {})
    assert response.new_messages[3].text == "found"
    assert b"readOnlyHint" not in model.requests[0].content


async def test_a_bad_schema_or_an_optional_server_that_is_down_leaves_the_rest(caplog):
    async def list_tools(context, params):
        dangling = {"type": "object", "properties": {"a": {"$ref": "#/$defs/Missing"}}}
        if params is None or params.cursor is None:
            bad = types.Tool(name="export", input_schema=dangling)
            return types.ListToolsResult(tools=[bad], next_cursor="")
        return types.ListToolsResult(tools=[types.Tool(name="ok", input_schema={"type": "object"})])

    model, down = Simulator("Hi."), MCPServer.stdio(sys.executable, "-c", "", optional=True)
    async with (
        serving(Server("two", on_list_tools=list_tools).streamable_http_app()) as url,
        client_for(model, ToolLoop([MCPServer.http(url), down])) as client,
    ):
        await client.complete("Hi")
        assert await down.instructions() is None
    assert [tool.name for tool in model.calls[0].tools] == ["ok"]
    assert "the tool 'export' of MCPServer.http" in caplog.text
    assert "going on without the tools of MCPServer.stdio" in caplog.text


def test_a_child_process_gets_no_key_and_ends_with_a_sync_client(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-a-real-key")
    server = MCPServer.stdio(sys.executable, servers.__file__, env={"SHOP": "1"})
    model = Simulator(call("process"), "Done.")
    with client_for(model, ToolLoop([server]), kind=SyncClient) as client:
        child = json.loads(client.complete("Hi").new_messages[1].text)
        assert is_running(child["pid"])
    assert not is_running(child["pid"])
    assert {"SHOP", "ANTHROPIC_API_KEY"} & set(child["variables"]) == {"SHOP"}


@slow
def test_a_close_that_is_cancelled_still_ends_a_child_that_ignores_the_end_of_its_input():
    async def use_and_close():
        lingering = f'"{sys.executable}" "{servers.__file__}"; sleep 20'
        model = Simulator(call("process"), "Done.")
        client = client_for(model, ToolLoop([MCPServer.stdio("sh", "-c", lingering)]))
        child = json.loads((await client.complete("Hi")).new_messages[1].text)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.aclose(), 0.05)
        return child["parent"]

    assert not is_running(asyncio.run(use_and_close()))


@slow
def test_a_client_that_is_never_closed_exits_quietly_and_leaves_no_child():
    program = f"""
import sys
from stackllm import OpenAI, SyncClient
from stackllm.mcp import MCPServer
from stackllm.middleware import ToolLoop
from stackllm.testing import Simulator, call
loop = ToolLoop([MCPServer.stdio(sys.executable, {servers.__file__!r})])
client = SyncClient(OpenAI("m", transport=Simulator(call("process"), "Done.")), layers=[loop])
print(client.complete("Hi").new_messages[1].text)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == ""
    assert not is_running(json.loads(done.stdout)["pid"])


@pytest.mark.parametrize(
    ("command", "connect_timeout", "why"),
    [
        (["no-such-mcp-server"], 30, "FileNotFoundError"),
        (["true"], 30, "closed"),
        (["sh", "-c", "cat >/dev/null; true"], 0.05, "didn't answer within 0.05 s"),
    ],
)
async def test_a_server_that_doesnt_start_is_named(command, connect_timeout, why):
    server = MCPServer.stdio(*command, connect_timeout=connect_timeout)
    async with client_for(Simulator(), ToolLoop([server])) as client:
        with pytest.raises(ToolLoopError, match=f"{command[0]}.*{why}"):
            await client.complete("Hi")


def test_what_a_model_cant_take_becomes_a_note():
    page = types.TextResourceContents(uri="file:///a", text="A page.")
    content = [
        types.ImageContent(data="AAAA", mime_type="image/png"),
        types.AudioContent(data="AAAA", mime_type="audio/wav"),
        types.EmbeddedResource(resource=page),
        types.ResourceLink(name="b", uri="file:///b"),
        types.TextContent(text="Found one."),
    ]
    result = types.CallToolResult(content=content, structured_content={"id": 7})
    assert content_of(result, Capabilities(images=False, audio=False)).splitlines() == [
        "[image/png content, which can't be shown to this model]",
        "[audio/wav content, which can't be shown to this model]",
        "A page.",
        "[resource b: file:///b]",
        "Found one.",
        '{"id":7}',
    ]
