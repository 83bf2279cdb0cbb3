"""Past a limit comes a quick, clear refusal. The limits are the defaults, and memory is capped."""

import asyncio
import gzip
import re
import subprocess
import sys
from itertools import takewhile
from subprocess import PIPE

import pytest

from stackllm import InvalidResponseError
from tests.amounts import slow
from tests.transports.calls import failure
from tests.transports.server import chunk, chunked, repeat, streamed, whole
from tests.transports.vendors import TEXT, VENDORS

MIB = 1 << 20
# Each line of input names a call, which is made in a forked child: an interpreter costs a second.
CAPPED = """
import asyncio, os, resource, sys, stackllm

def make_call(url, transport, mode):
    schema = {"type": "string"}
    for _ in range(100_000 if mode == "schema" else 0):
        schema = {"type": "object", "properties": {"next": schema}}
    provider = stackllm.Anthropic("m", base_url=url, transport=getattr(stackllm, transport)())
    call = stackllm.Client(provider).complete(
        "Hi",
        max_tokens=9,
        on_event=(lambda event: None) if mode == "streamed" else None,
        response_schema=schema if mode == "schema" else None,
    )
    resource.setrlimit(resource.RLIMIT_DATA, (320 << 20, 320 << 20))
    try:
        asyncio.run(call)
    except stackllm.StackLLMError as error:
        print(f"{type(error).__name__}: {error}", flush=True)

for transport in stackllm.pooled_transport, stackllm.fast_transport:  # for what they import
    stackllm.Client(stackllm.Anthropic("m", transport=transport()))
for line in sys.stdin:
    if os.fork() == 0:
        make_call(*line.split())
        os._exit(0)
    os.wait()
    print("ended", flush=True)
"""


@pytest.fixture(scope="module")
def capped_call():
    """A function that makes a call with its memory capped, and returns the error's text."""
    command = [sys.executable, "-c", CAPPED]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as parent:

        def capped_call(*arguments):
            print(*arguments, file=parent.stdin, flush=True)
            return "".join(takewhile(lambda line: line != "ended\n", parent.stdout))

        yield capped_call


def bomb(filler):
    """A gigabyte in a megabyte."""
    return whole(gzip.compress(filler * (16 * MIB // len(filler))) * 64, content_encoding="gzip")


def endless(start, filler):
    return [chunked(), chunk(start), repeat(chunk(filler * (MIB // len(filler))))]


COMMENT = b":" + b"x" * 65536 + b"\n\n"
DEEP = b'{"a":' * 100_000
TOO_DEEP = r"nested more than \d+ levels deep|recursion limit exceeded"
RUNAWAYS = {
    "gzip bomb": (lambda: bomb(b" "), "buffered", "Limits.max_reply_bytes"),
    "streamed gzip bomb": (lambda: bomb(COMMENT), "streamed", "Limits.max_reply_bytes"),
    "endless reply": (lambda: endless(b'{"a": "', b"x"), "buffered", "Limits.max_reply_bytes"),
    "endless stream": (lambda: endless(b"", COMMENT), "streamed", "Limits.max_reply_bytes"),
    "endless line": (lambda: endless(b"data: ", b"x"), "streamed", "Limits.max_event_bytes"),
    "endless event": (lambda: endless(b"", b"data: x\n"), "streamed", "Limits.max_event_bytes"),
    "deep reply": (lambda: whole(DEEP), "buffered", TOO_DEEP),
    "deep event": (lambda: streamed([b"data: %s\n\n" % DEEP]), "streamed", TOO_DEEP),
    "deep schema": (list, "schema", TOO_DEEP),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("runaway", RUNAWAYS)
@slow
async def test_a_runaway_is_refused_within_320_mib(serve, make_transport, capped_call, runaway):
    reply, mode, limit = RUNAWAYS[runaway]
    server = await serve(reply())
    said = await asyncio.to_thread(capped_call, server.url, make_transport.__name__, mode)
    assert said.startswith("InvalidRequestError" if mode == "schema" else "InvalidResponseError")
    assert re.search(limit, said)
    assert len(server.requests) == (0 if mode == "schema" else 1)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_a_reply_may_fill_its_limit_but_not_pass_it(serve, connect, vendor, encoding):
    body = vendor.body + b" " * 500
    data = gzip.compress(body) if encoding == "gzip" else body
    server = await serve(whole(data, content_encoding=encoding))
    fits = connect(server.url, vendor, limits={"max_reply_bytes": len(body)})
    assert (await fits.complete("Hi")).text == TEXT
    error = await failure(connect(server.url, vendor, limits={"max_reply_bytes": len(body) - 1}))
    assert f"over {len(body) - 1} bytes (Limits.max_reply_bytes)" in str(error)


async def test_compressed_bytes_that_inflate_to_nothing_count_too(serve, connect):
    nothing = chunk(gzip.compress(b"") * 100)
    server = await serve([chunked(content_encoding="gzip"), repeat(nothing, MIB)])
    error = await failure(connect(server.url, limits={"max_reply_bytes": 10_000}))
    assert "Limits.max_reply_bytes" in str(error)


@pytest.mark.parametrize("limit", [{"max_event_bytes": 50}, {"max_json_depth": 2}], ids=str)
async def test_the_limits_on_events_can_be_lowered(serve, connect, vendor, limit):
    server = await serve(streamed(vendor.events))
    error = await failure(connect(server.url, vendor, limits=limit), stream=True)
    assert type(error) is InvalidResponseError
    assert f"Limits.{next(iter(limit))}" in str(error)


async def test_an_endless_error_page_still_gives_its_status(serve, connect):
    page = [b"HTTP/1.1 503 Busy\r\n\r\n", repeat(b"<p>" * 999, MIB)]
    server = await serve(page)
    client = connect(server.url, VENDORS["openai"], limits={"max_reply_bytes": 10_000})
    assert (await failure(client)).status == 503
