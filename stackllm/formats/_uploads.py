"""A files API, as the requests that upload and delete a file. `providers/_uploads` sends them."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .._util.json import Json
from ._mapping.listing import path_segment

_NOT_IN_A_FORM = re.compile(r'["\\\x00-\x1f]')


class LocalFile(NamedTuple):
    name: str
    media_type: str
    size: int


@dataclass(frozen=True)
class Step:
    """One request. Its body is `head`, then the bytes of the file in `span`, then `tail`."""

    method: str
    path: str
    headers: Mapping[str, str] = field(default_factory=dict)
    head: bytes = b""
    span: range = range(0)
    tail: bytes = b""


class Answer(NamedTuple):
    headers: Mapping[str, str]
    body: Json
    """Empty if the reply had none."""


class Stored(NamedTuple):
    id: str
    """What a request calls the file."""
    seconds: float | None = None
    """A video's length, if the service measured it."""


Steps = Generator[Step, Answer, Stored]
"""Yields each request, and is sent its answer. A GET asks whether the file is ready yet."""


class UploadFormat(ABC):
    service: str
    max_bytes: int

    @abstractmethod
    def upload(self, file: LocalFile, base_url: str, created: Callable[[str], None]) -> Steps:
        """Calls `created` with the file's id, if the service holds it before it is ready."""

    @abstractmethod
    def deletion(self, id: str) -> Step: ...


@dataclass(frozen=True)
class FormUploads(UploadFormat):
    """The whole file in one multipart form, as Anthropic and OpenAI take it."""

    service: str
    max_bytes: int
    path: str
    fields: Callable[[LocalFile], Mapping[str, str]] = lambda file: {}
    """The form's other fields."""

    def upload(self, file: LocalFile, base_url: str, created: Callable[[str], None]) -> Steps:
        boundary = os.urandom(16).hex()
        opening = f"--{boundary}\r\nContent-Disposition: form-data; name="
        name = _NOT_IN_A_FORM.sub(lambda found: f"%{ord(found[0]):02X}", file.name)
        head = "".join(f'{opening}"{k}"\r\n\r\n{v}\r\n' for k, v in self.fields(file).items())
        head += f'{opening}"file"; filename="{name}"\r\nContent-Type: {file.media_type}\r\n\r\n'
        answer = yield Step(
            "POST",
            self.path,
            {"content-type": f"multipart/form-data; boundary={boundary}"},
            head.encode(),
            range(file.size),
            f"\r\n--{boundary}--\r\n".encode(),
        )
        return Stored(answer.body["id"])

    def deletion(self, id: str) -> Step:
        return Step("DELETE", f"{self.path}/{path_segment(id)}")


OPENAI_UPLOADS = FormUploads(
    "openai",
    512 * 2**20,
    "/files",
    lambda file: {"purpose": "vision" if file.media_type.startswith("image/") else "user_data"},
)
"""Chat Completions and Responses share it."""
