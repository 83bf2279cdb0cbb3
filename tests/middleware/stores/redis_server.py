"""A real redis-server on a free loopback port.

For the fixture, put `pytest_plugins = ["tests.middleware.stores.redis_server"]` in a test module.

PYTEST_DONT_REWRITE, since it may be imported before pytest loads it as a plugin.
"""

import os
import shutil
import socket
import subprocess
import time

import pytest


class RedisServer:
    """Use it in a `with` block. It saves nothing, so a restart empties it."""

    def __init__(self, folder, password=None):
        if not shutil.which("redis-server"):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
                "redis-server isn't on PATH"
            )
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.process = None
        self._log = folder / "redis.log"
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--dir", str(folder), "--requirepass", password or ""]

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        deadline = time.monotonic() + 30
        # By its own word: a port that merely answers could be some other server's.
        while "Ready to accept connections" not in self._log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"redis-server didn't start:\n{self._log.read_text()}")
            time.sleep(0.005)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()


@pytest.fixture
def redis_server(tmp_path_factory):
    """An empty server of the test's own, which it may stop and restart."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server
