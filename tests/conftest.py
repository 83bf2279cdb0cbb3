"""No test can reach a hosted API: vendor variables are cleared, and only loopback connects."""

import ipaddress
import os
import socket

import pytest
from hypothesis import HealthCheck, settings

for name in list(os.environ):
    vendors = name.startswith(("ANTHROPIC_", "OPENAI_", "GEMINI_", "GOOGLE_", "OTEL_"))
    if vendors or name.lower().endswith("_proxy"):
        del os.environ[name]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def require_loopback(host):
    name = host.decode() if isinstance(host, bytes) else host
    try:
        allowed = name in (None, "localhost") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        allowed = False
    if not allowed:
        pytest.fail(f"a test tried to reach {name}; only loopback is allowed")


@pytest.fixture(autouse=True, scope="session")
def loopback_only():
    def guarded(connect):
        def guard(sock, address):
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                require_loopback(address[0])
            return connect(sock, address)

        return guard

    def getaddrinfo(host, *arguments, resolve=socket.getaddrinfo, **options):
        require_loopback(host)
        return resolve(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", guarded(socket.socket.connect))
        patch.setattr(socket.socket, "connect_ex", guarded(socket.socket.connect_ex))
        patch.setattr(socket, "getaddrinfo", getaddrinfo)
        yield
