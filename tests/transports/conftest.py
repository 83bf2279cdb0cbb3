import asyncio
import contextlib
import gc
import ssl
import warnings

import pytest
import trustme

from stackllm import Client, fast_transport, pooled_transport
from tests.transports.server import Server, open_sockets, until
from tests.transports.vendors import KEY, VENDORS


@pytest.fixture(params=[pooled_transport, fast_transport], ids=["default", "fast"])
def make_transport(request):
    return request.param


@pytest.fixture(params=VENDORS)
def vendor(request):
    return VENDORS[request.param]


@pytest.fixture
async def cleanup(caplog):
    """An exit stack. Once it has unwound, no socket or task of the test's may be left.

    The collector is off meanwhile, or it would close what the code forgot to.
    """
    sockets, tasks = open_sockets(), asyncio.all_tasks()
    gc.disable()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ResourceWarning)
            async with contextlib.AsyncExitStack() as stack:
                yield stack
            tasks.add(asyncio.current_task())
            await until(lambda: asyncio.all_tasks() <= tasks, "tasks to end")
            await until(lambda: open_sockets() <= sockets, "sockets to close")
            gc.collect(0)
    finally:
        gc.enable()
    assert [str(w.message) for w in caught if w.category is ResourceWarning] == []
    assert [r.getMessage() for r in caplog.get_records("call") if r.name == "asyncio"] == []


@pytest.fixture
def serve(cleanup):
    return lambda *replies, **options: cleanup.enter_async_context(Server(*replies, **options))


@pytest.fixture
def connect(cleanup, make_transport):
    """Makes a client with no layers, so that each call is one request."""

    def connect(url, vendor=VENDORS["anthropic"], *, ca_file=None, proxy=None, layers=(), **more):
        transport = make_transport(ca_file=ca_file, proxy=proxy)
        provider = vendor.provider("m", api_key=KEY, base_url=url, transport=transport, **more)
        client = Client(provider, layers=layers, config={"max_tokens": 64})
        cleanup.push_async_callback(client.aclose)
        return client

    return connect


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def ca_file(authority, tmp_path):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return tmp_path / "ca.pem"


@pytest.fixture
def tls(authority):
    """A server's context, with a certificate from the private `authority`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context
