"""Proxies and certificates."""

import base64
import ssl

import pytest

from stackllm import InvalidRequestError, UnavailableError
from tests.transports.calls import failure
from tests.transports.server import tunnel, whole
from tests.transports.vendors import TEXT, VENDORS

ANSWER = whole(VENDORS["anthropic"].body)


def with_password(url):
    return url.replace("://", "://me:planted%40password@")


async def test_an_unknown_certificate_is_refused_for_good(serve, connect, vendor, tls):
    server = await serve(whole(vendor.body), tls=tls)
    error = await failure(connect(server.url, vendor))
    assert (type(error), error.retryable, server.requests) == (UnavailableError, False, [])
    assert "set SSL_CERT_FILE or give the transport ca_file=" in str(error)


async def test_a_certificate_for_another_host_is_refused(serve, connect, authority, ca_file):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("other.test").configure_cert(tls)
    server = await serve(ANSWER, tls=tls)
    assert "mismatch" in str(await failure(connect(server.url, ca_file=ca_file)))


async def test_ca_file_trusts_a_private_authority(serve, connect, tls, ca_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/no/such/file")
    server = await serve(ANSWER, tls=tls)
    assert (await connect(server.url, ca_file=ca_file).complete("Hi")).text == TEXT


async def test_ssl_cert_file_trusts_a_private_authority(serve, connect, tls, ca_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    server = await serve(ANSWER, tls=tls)
    assert (await connect(server.url).complete("Hi")).text == TEXT


async def test_a_bundle_with_a_bom_and_crlf_is_read(serve, connect, tls, ca_file):
    ca_file.write_bytes(b"\xef\xbb\xbf" + ca_file.read_bytes().replace(b"\n", b"\r\n"))
    server = await serve(ANSWER, tls=tls)
    assert (await connect(server.url, ca_file=ca_file).complete("Hi")).text == TEXT


@pytest.mark.parametrize("content", [None, "not a certificate"])
async def test_a_bad_bundle_is_named(serve, connect, tls, tmp_path, content):
    if content:
        (tmp_path / "ca.pem").write_text(content)
    server = await serve(ANSWER, tls=tls)
    error = await failure(connect(server.url, ca_file=tmp_path / "ca.pem"))
    assert type(error) is InvalidRequestError
    assert f"can't load certificates from {tmp_path}" in str(error)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("prefix", ["http://", ""])
async def test_the_proxy_variables_apply(serve, connect, monkeypatch, variable, prefix):
    server, proxy = await serve(ANSWER), await serve(ANSWER)
    monkeypatch.setenv(variable, f"{prefix}127.0.0.1:{proxy.port}")
    await connect(server.url).complete("Hi")
    assert (proxy.requests[0].target, server.connections) == (f"{server.url}/v1/messages", 0)


@pytest.mark.parametrize("exempt", ["127.0.0.1", "a.test, 127.0.0.1:{port}", "*"])
async def test_no_proxy_exempts_a_host(serve, connect, monkeypatch, exempt):
    server, proxy = await serve(ANSWER), await serve(ANSWER)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", exempt.format(port=server.port))
    await connect(server.url).complete("Hi")
    assert (server.connections, proxy.connections) == (1, 0)


async def test_the_argument_overrides_the_variables(serve, connect, monkeypatch):
    server, chosen, ignored = [await serve(ANSWER) for _ in range(3)]
    monkeypatch.setenv("HTTP_PROXY", ignored.url)
    await connect(server.url, proxy=chosen.url).complete("Hi")
    await connect(server.url, proxy="").complete("Hi")
    assert (server.connections, chosen.connections, ignored.connections) == (1, 1, 0)


@pytest.mark.parametrize("secure", [False, True], ids=["http proxy", "https proxy"])
async def test_a_tunnel_keeps_the_key_and_the_password_apart(
    serve, connect, tls, ca_file, monkeypatch, secure
):
    server = await serve(ANSWER, tls=tls)
    proxy = await serve(tunnel(server), tls=tls if secure else None)
    monkeypatch.setenv("HTTPS_PROXY", with_password(proxy.url))
    assert (await connect(server.url, ca_file=ca_file).complete("Hi")).text == TEXT
    (opening,), (request,) = proxy.requests, server.requests
    assert (opening.method, opening.target) == ("CONNECT", f"127.0.0.1:{server.port}")
    assert base64.b64decode(opening.headers["proxy-authorization"][6:]) == b"me:planted@password"
    assert "x-api-key" not in opening.headers
    assert "proxy-authorization" not in request.headers


async def test_a_refused_tunnel_gives_the_status_but_no_password(serve, connect, tls):
    server, proxy = await serve(ANSWER, tls=tls), await serve(whole(b"", 407))
    error = await failure(connect(server.url, proxy=with_password(proxy.url)), secret="planted")
    assert type(error) is UnavailableError
    assert "ProxyError: 407" in str(error)


@pytest.mark.parametrize("proxy", ["ftp://127.0.0.1", "http://127.0.0.1:port", "http://[::1"])
async def test_a_bad_proxy_is_explained_without_its_password(serve, connect, proxy):
    server = await serve(ANSWER)
    error = await failure(connect(server.url, proxy=with_password(proxy)), secret="planted")
    assert type(error) is InvalidRequestError
    assert "check proxy=, HTTPS_PROXY" in str(error)
