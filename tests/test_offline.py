"""The suite's own guard, tried by raising the audit events: nothing here opens a socket."""

import os
import subprocess
import sys

import pytest
from loopback import LeftTheMachine


@pytest.mark.parametrize(
    "event",
    [("socket.connect", None, ("192.0.2.1", 443)), ("socket.getaddrinfo", b"api.invalid", 443)],
)
def test_only_loopback_is_allowed(event):
    sys.audit("socket.connect", None, ("127.0.0.1", 80))
    with pytest.raises(LeftTheMachine):
        sys.audit(*event)


def test_child_processes_are_guarded_too():
    program = "import sys; sys.audit('socket.getaddrinfo', 'api.invalid', 443)"
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "only loopback is allowed" in child.stderr


def test_no_vendor_variable_is_set():
    assert not [n for n in os.environ if n.startswith(("ANTHROPIC", "OPENAI", "GEMINI", "GOOGLE"))]
