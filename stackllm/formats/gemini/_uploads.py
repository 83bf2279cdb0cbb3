"""Gemini's files API: a resumable upload, and then a wait while the service processes the file."""

from collections.abc import Callable
from urllib.parse import quote, urlsplit

from ..._records.errors import InvalidRequestError
from ..._records.wire import dumps
from .._billing import member
from .._mapping.listing import path_segment
from .._uploads import LocalFile, Step, Steps, Stored, UploadFormat

_CHUNK_BYTES = 8 * 2**20  # the service's granularity


class GeminiUploads(UploadFormat):
    service = "gemini"
    max_bytes = 2 * 2**30

    def upload(self, file: LocalFile, base_url: str, created: Callable[[str], None]) -> Steps:
        about = {"file": {"mime_type": file.media_type, "size_bytes": file.size}}
        headers = {
            "x-goog-upload-protocol": "resumable",
            "x-goog-upload-command": "start",
            "x-goog-upload-header-content-length": str(file.size),
            "x-goog-upload-header-content-type": file.media_type,
            "x-goog-upload-file-name": quote(file.name),
        }
        answer = yield Step("POST", "/upload/v1beta/files", headers, dumps(about, "file"))
        # The URL's host is ignored, so that neither the key nor the file can go anywhere else.
        session = urlsplit(answer.headers["x-goog-upload-url"])
        path = "/" + session.path.removeprefix(urlsplit(base_url).path + "/").lstrip("/")
        path += f"?{session.query}" if session.query else ""
        for start in range(0, file.size, _CHUNK_BYTES):
            span = range(start, min(start + _CHUNK_BYTES, file.size))
            command = "upload, finalize" if span.stop == file.size else "upload"
            headers = {"x-goog-upload-command": command, "x-goog-upload-offset": str(start)}
            answer = yield Step("POST", path, headers, span=span)
        stored = answer.body["file"]
        created(stored["name"])
        while stored.get("state") == "PROCESSING":
            stored = (yield Step("GET", _path(stored["name"]))).body
        if stored.get("state") == "FAILED":
            why = member(stored, "error", "message") or "it gave no reason"
            raise InvalidRequestError(f"Gemini couldn't process {file.name}: {why}")
        length = member(stored, "videoMetadata", "videoDuration")
        return Stored(stored["uri"], float(length.removesuffix("s")) if length else None)

    def deletion(self, id: str) -> Step:
        return Step("DELETE", _path(id))


def _path(name_or_uri: str) -> str:
    return f"/v1beta/files/{path_segment(name_or_uri.rpartition('/')[2])}"
