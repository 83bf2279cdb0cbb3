"""Refuses every connection and name look-up in this process that isn't for loopback."""

import ipaddress
import sys


class LeftTheMachine(BaseException):
    """Not an Exception, so that no retry loop or exporter can swallow it."""


def check(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    name = host.decode() if isinstance(host, bytes) else host
    try:
        allowed = name in (None, "localhost") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        allowed = False
    if not allowed:
        raise LeftTheMachine(f"a test tried to reach {name}; only loopback is allowed")


def install():
    sys.addaudithook(check)
