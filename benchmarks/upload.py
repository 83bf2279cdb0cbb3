"""What an upload adds to a process's peak memory, for each protocol and each transport.

Run it with `python -m benchmarks.upload`. Each upload runs in a new process, and goes over a
loopback socket to a server that counts the bytes and keeps none.
"""

import asyncio
import json
import sys
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import stackllm

from .processes import first_line, peak_mib, running, serving

_SIZE = 2**30
_MOST_MIB = 50


class _Sink(BaseHTTPRequestHandler):
    """Answers as any of the three services. A file's id is the count of bytes so far."""

    protocol_version = "HTTP/1.1"
    received = 0

    def do_POST(self) -> None:
        left = int(self.headers["content-length"])
        while left and (piece := self.rfile.read(min(left, 2**20))):
            left -= len(piece)
            self.received += len(piece)
        id = str(self.received)
        body = json.dumps({"id": id, "file": {"uri": id, "state": "ACTIVE"}}).encode()
        self.send_response(200)
        self.send_header("x-goog-upload-url", "http://127.0.0.1/upload/v1beta/files?upload_id=1")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


async def _upload(vendor: str, transport: str, url: str, path: str) -> None:
    made = getattr(stackllm, transport)()
    provider = getattr(stackllm, vendor)("m", api_key="k", base_url=url, transport=made)
    async with stackllm.Client(provider) as client:
        before, started = peak_mib(), time.process_time()
        block = await client.upload(path)
        assert int(block.source.id) >= _SIZE, "some of the file didn't arrive"
        print(peak_mib() - before, time.process_time() - started)


def _compare() -> None:
    most = 0.0
    with tempfile.TemporaryDirectory() as folder, serving("benchmarks.upload", "serve") as url:
        with (path := Path(folder, "lecture.mp4")).open("wb") as file:
            file.write(b"\0\0\0\x18ftypisom\0\0\0\0isommp41")
            file.truncate(_SIZE)
        for vendor in ("Anthropic", "OpenAI", "Gemini"):
            for transport in ("pooled_transport", "fast_transport"):
                command = (sys.executable, "-m", "benchmarks.upload", vendor, transport, url, path)
                with running(*command) as process:
                    added, seconds = map(float, first_line(process).split())
                print(f"{vendor}, {transport}: {added:.1f} MiB more, {seconds:.1f} s of CPU")
                most = max(most, added)
    if most >= _MOST_MIB:
        sys.exit(f"an upload added {most:.0f} MiB, and should add under {_MOST_MIB}")


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Sink)
        print(server.server_port, flush=True)
        server.serve_forever()
    elif sys.argv[1:]:
        asyncio.run(_upload(*sys.argv[1:]))
    else:
        _compare()
