"""Every network fault gives its category, on both transports and for every vendor."""

import asyncio
import gzip
import socket
import zlib

import httpx
import pytest

from stackllm import (
    AuthenticationError,
    IncompleteStreamError,
    InvalidModelError,
    InvalidResponseError,
    ProviderError,
    RateLimitError,
    UnavailableError,
)
from stackllm.middleware import Retry
from tests.amounts import amount
from tests.transports.calls import failure
from tests.transports.server import (
    END,
    chunk,
    chunked,
    close,
    head,
    reset,
    stall,
    streamed,
    whole,
)
from tests.transports.vendors import KEY, PIECES, TEXT, VENDORS

PAGE = b"<html><title>Gateway</title>The model is loading</html>"
both_modes = pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])


async def streamed_text(client):
    """The text of a streamed call, which its events and its response must agree on."""
    async with client.stream("Hi") as stream:
        text = "".join([piece async for piece in stream.text()])
        assert (await stream.response()).text == text
    return text


async def test_a_refused_connection_is_unavailable(connect, vendor):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        error = await failure(connect(f"http://127.0.0.1:{unheard.getsockname()[1]}", vendor))
    assert (type(error), error.status, error.retryable) == (UnavailableError, None, True)
    assert type(error.__cause__) is httpx.ConnectError


@both_modes
@pytest.mark.parametrize(
    "reply",
    [[reset], [close], [b"HTTP/1.1 200 OK\r\ncontent-", close], [b"SSH-2.0-OpenSSH\r\n\r\n"]],
    ids=["reset", "closed", "cut in the headers", "not HTTP"],
)
async def test_a_fault_before_the_headers_is_unavailable(serve, connect, vendor, reply, stream):
    server = await serve(reply)
    error = await failure(connect(server.url, vendor), stream=stream)
    assert (type(error), error.status, len(server.requests)) == (UnavailableError, None, 1)


@pytest.mark.parametrize("ending", [close, reset])
async def test_a_body_cut_short_is_unavailable(serve, connect, vendor, ending):
    server = await serve([whole(vendor.body)[0][:-9], 0.02, ending])
    assert type(await failure(connect(server.url, vendor))) is UnavailableError


@both_modes
async def test_silence_before_the_headers_times_out(serve, connect, vendor, stream):
    server = await serve([stall])
    timeout = httpx.Timeout(30, read=0.05)
    error = await failure(connect(server.url, vendor, timeout=timeout), stream=stream)
    assert (type(error), type(error.__cause__)) == (UnavailableError, httpx.ReadTimeout)
    assert "timeout=" in str(error)
    await server.hung_up_on()


async def test_silence_in_a_body_times_out(serve, connect, vendor):
    server = await serve([whole(vendor.body)[0][:-9], stall])
    error = await failure(connect(server.url, vendor, timeout=httpx.Timeout(30, read=0.2)))
    assert (type(error), type(error.__cause__)) == (UnavailableError, httpx.ReadTimeout)
    await server.hung_up_on()


async def test_silence_in_a_stream_times_out_with_what_had_come(serve, connect, vendor):
    server = await serve([*streamed(vendor.events[: vendor.first_text + 1])[:-1], stall])
    client = connect(server.url, vendor, timeout=httpx.Timeout(30, read=0.3))
    error = await failure(client, stream=True)
    assert (type(error), type(error.__cause__)) == (IncompleteStreamError, httpx.ReadTimeout)
    assert error.response.text == PIECES[0]
    await server.hung_up_on()


async def test_pings_reset_the_timeout(serve, connect, vendor):
    start, first, *rest = streamed(vendor.events)
    server = await serve([start, first, *[0.03, chunk(vendor.ping)] * 20, *rest])
    assert await streamed_text(connect(server.url, vendor, timeout=0.5)) == TEXT


@pytest.mark.parametrize("ending", [[END], [close]], ids=["cleanly", "dropped"])
async def test_a_stream_cut_at_any_byte_is_incomplete_or_whole(serve, connect, vendor, ending):
    server = await serve()
    client = connect(server.url, vendor)
    data = b"".join(vendor.events)
    # An event counts once its JSON has closed, even without the blank line.
    ends = [len(b"".join(vendor.events[: n + 1]).rstrip()) for n in range(len(vendor.events))]
    offsets, stride = amount(in_ci=(range(-2, 9), 7), otherwise=(range(-1, 3), 61))
    near_an_edge = {end + offset for end in [0, *ends] for offset in offsets}
    for cut in range(len(data) + 1):
        if cut % stride and cut not in near_an_edge:
            continue
        server.replies = [[chunked() + chunk(data[:cut]), *ending]]
        arrived = sum(end <= cut for end in ends)
        if arrived >= vendor.whole_after:
            assert await streamed_text(client) == TEXT
            continue
        error = await failure(client, stream=True)
        assert type(error) is IncompleteStreamError, data[:cut]
        expected = "".join(PIECES[: max(0, arrived - vendor.first_text)])
        assert (error.response.text if error.response else "") == expected


async def test_what_came_before_a_cut_reaches_a_slow_reader(serve, connect, vendor):
    start, *events, _ = streamed(vendor.events)
    shown = vendor.first_text + 1
    reading = asyncio.Event()
    server = await serve(
        [start, *events[:shown], lambda *_: reading.wait(), *events[shown:], close]
    )

    async def slow(event):
        reading.set()
        await asyncio.sleep(0.03)

    assert (await connect(server.url, vendor).complete("Hi", on_event=slow)).text == TEXT


@pytest.mark.parametrize("ending", [reset, b"not a chunk size\r\n"], ids=["reset", "bad framing"])
async def test_a_broken_stream_is_incomplete_at_once(serve, connect, vendor, ending):
    server = await serve([chunked() + chunk(vendor.events[0]), 0.05, ending, stall])
    async with asyncio.timeout(10):
        error = await failure(connect(server.url, vendor), stream=True)
    assert isinstance(error, UnavailableError)


async def test_a_stream_that_arrives_a_byte_at_a_time_is_intact(serve, connect, vendor):
    server = await serve(streamed(bytes([byte]) for byte in b"".join(vendor.events)))
    server.replies = [[step for piece in server.replies[0] for step in (piece, 0)]]
    assert await streamed_text(connect(server.url, vendor)) == TEXT


async def test_an_idle_connection_that_the_server_closed_is_replaced(serve, connect, vendor):
    server = await serve([*whole(vendor.body), close])
    client = connect(server.url, vendor)
    for _ in range(3):
        assert (await client.complete("Hi")).text == TEXT
        await asyncio.sleep(0.02)
    assert server.connections == 3


async def test_a_connection_closed_as_it_is_reused_is_retried(serve, connect, vendor):
    server = await serve(whole(vendor.body), [close], whole(vendor.body))
    client = connect(server.url, vendor, layers=[Retry(backoff=lambda attempt: 0)])
    assert [(await client.complete("Hi")).text for _ in range(2)] == [TEXT, TEXT]
    assert [request.connection for request in server.requests] == [1, 1, 2]


@both_modes
@pytest.mark.parametrize(
    ("status", "kind"),
    [(200, InvalidResponseError), (407, AuthenticationError), (503, UnavailableError)],
)
async def test_a_proxys_page_is_quoted(serve, connect, vendor, status, kind, stream):
    server = await serve(whole(PAGE, status, "text/html"))
    error = await failure(connect(server.url, vendor), stream=stream)
    assert (type(error), error.status) == (kind, status)
    assert "<title>Gateway" in str(error)


async def test_an_error_whose_body_is_cut_keeps_its_status(serve, connect, vendor):
    server = await serve([head(401, content_length=99) + b'{"err', close])
    assert type(await failure(connect(server.url, vendor))) is AuthenticationError


@pytest.mark.parametrize("status", [301, 303, 307, 308])
async def test_a_redirect_is_not_followed(serve, connect, vendor, status):
    elsewhere = await serve(whole(vendor.body))
    server = await serve(whole(b"", status, location=f"{elsewhere.url}/v2?key={KEY}"))
    error = await failure(connect(server.url, vendor))
    assert (type(error), error.status, elsewhere.connections) == (InvalidResponseError, status, 0)
    assert f"{elsewhere.url}/v2" in str(error)


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:20]) + gzip.compress(data[20:])),
        ("deflate", zlib.compress),
        ("identity", bytes),
    ],
    ids=["gzip", "two members", "deflate", "identity"],
)
async def test_a_compressed_reply_is_read(serve, connect, vendor, encoding, compress):
    data = compress(b"".join(vendor.events))
    server = await serve(
        whole(compress(vendor.body), content_encoding=encoding),
        streamed([data[:5], data[5:40], data[40:]], content_encoding=encoding),
    )
    client = connect(server.url, vendor)
    assert ((await client.complete("Hi")).text, await streamed_text(client)) == (TEXT, TEXT)


@both_modes
@pytest.mark.parametrize("encoding", ["gzip", "br"])
async def test_bad_compression_is_an_invalid_response(serve, connect, vendor, encoding, stream):
    server = await serve(whole(vendor.body, content_encoding=encoding))
    error = await failure(connect(server.url, vendor), stream=stream)
    assert type(error) is InvalidResponseError
    assert f"encoded as '{encoding}'" in str(error)


async def test_gzip_without_its_checksum_is_unavailable(serve, connect, vendor):
    server = await serve(whole(gzip.compress(vendor.body)[:-8], content_encoding="gzip"))
    assert type(await failure(connect(server.url, vendor))) is UnavailableError


@both_modes
async def test_bad_utf8_is_an_invalid_response(serve, connect, vendor, stream):
    data = b"".join(vendor.events) if stream else vendor.body
    server = await serve(streamed([data.replace("ö".encode(), b"\xf6")]))
    error = await failure(connect(server.url, vendor), stream=stream)
    assert type(error) is InvalidResponseError


async def test_json_in_reply_to_a_stream_request_is_replayed(serve, connect, vendor):
    server = await serve(whole(b"\xef\xbb\xbf" + vendor.body.replace(b", ", b",\r\n\r\n  ")))
    assert await streamed_text(connect(server.url, vendor)) == TEXT


async def test_a_json_error_in_reply_to_a_stream_request_is_that_error(serve, connect, vendor):
    server = await serve(whole(b'{"error": {"code": 401, "message": "Bad key"}}'))
    assert type(await failure(connect(server.url, vendor), stream=True)) is AuthenticationError


@both_modes
async def test_an_empty_reply_is_an_error(serve, connect, vendor, stream):
    server = await serve(whole(b""))
    error = await failure(connect(server.url, vendor), stream=stream)
    assert type(error) is (IncompleteStreamError if stream else InvalidResponseError)


@both_modes
@pytest.mark.parametrize(
    "reply",
    [
        whole(b'{"error": {"message": "No such key: %s"}}' % KEY.encode(), 401),
        whole(b"x" * 8180 + KEY.encode()),
        streamed([b"data: %s\n\n" % KEY.encode()]),
        [b"%s\r\n\r\n" % KEY.encode()],
    ],
    ids=["error", "page", "event", "status line"],
)
async def test_a_key_that_the_server_echoes_is_not_quoted(serve, connect, vendor, reply, stream):
    server = await serve(reply)
    error = await failure(connect(server.url, vendor), stream=stream, secret=KEY[:10])
    assert isinstance(error, ProviderError)


async def test_a_key_in_the_urls_query_is_not_quoted(serve, connect):
    server = await serve([b"nonsense\r\n\r\n"])
    error = await failure(connect(f"{server.url}?sig=planted-query"), secret="planted-query")
    assert type(error) is UnavailableError


@pytest.mark.parametrize("shown", [0, 1])
@pytest.mark.parametrize(
    "words",
    [
        b'data: {"error": {"code": 429, "message": "Slow down"}}',
        b'error: {"code": 429, "message": "Slow down"}',
        b'{\n "error": {"code": 429, "message": "Slow down"}\n}',
    ],
    ids=["as data", "as a field", "bare"],
)
async def test_an_error_in_a_stream_is_raised_whatever_follows(
    serve, connect, vendor, words, shown
):
    before = vendor.events[: vendor.first_text + 1] if shown else []
    server = await serve(streamed([*before, words + b"\n\n", b"data: [DONE]\n\n"]))
    error = await failure(connect(server.url, vendor), stream=True)
    assert type(error) is RateLimitError
    assert (error.response.text if error.response else "") == "".join(PIECES[:shown])


async def test_models_may_be_listed_in_a_bare_array(serve, connect):
    server = await serve(whole(b'[{"id": "other"}, {"id": "another"}]'))
    with pytest.raises(InvalidModelError, match="another"):
        await connect(server.url, VENDORS["openai"]).ready()
