"""Uploading a file to a provider's service, from disk and in constant memory."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import IO, Any

from .._records.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    InvalidResponseError,
    ProviderError,
    StackLLMError,
)
from .._records.media import FileSource, MediaBlock, block_class
from .._records.media_types import (
    HEAD_BYTES,
    MIB,
    TEXT,
    file_type,
    in_mib,
    kind_of,
    open_file,
    standard_type,
    type_by_name,
)
from .._records.pages import pages_in
from .._records.wire import Wire, parse_headers
from .._util.json import loads
from .._util.threads import run_in_thread
from ..formats._uploads import Answer, LocalFile, Step, Steps, Stored, UploadFormat
from ._http.reply import MALFORMED, Reply
from ._http.secrets import public_headers
from ._provider import Provider
from .hosts._host import VendorHost

_ATTEMPTS = 3
_DISCARD_SECONDS = 3.0
_LONGEST_PAUSE = 5.0
_LONGEST_RETRY_AFTER = 60.0
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+;= -]+", re.ASCII)


class Uploads:
    """A provider's files. `headers` go with every request, over the provider's own."""

    def __init__(self, provider: Provider, headers: Mapping[str, str] | None) -> None:
        self._provider = provider
        self._format = _format_of(provider)
        self._headers = parse_headers(headers)
        self._account = provider.account_digest(self._headers)

    async def upload(
        self, path: str | os.PathLike[str], media_type: str | None, max_wait: float
    ) -> MediaBlock:
        if not isinstance(path, str | os.PathLike):
            raise InvalidRequestError(f"upload takes a file's path, not {type(path).__name__}")
        if Path(path).expanduser().is_fifo():  # opening it would wait for a writer
            raise InvalidRequestError(f"{path} is a pipe; save it to a file, whose size is known")
        with open_file(path) as content:
            file = self._describe(path, content, media_type)
            pages = await run_in_thread(pages_in, content, file.media_type)
            created: list[str] = []
            steps = self._format.upload(file, self._provider.base_url, created.append)
            try:
                stored = await self._run(steps, file, content, max_wait)
            except (Exception, asyncio.CancelledError) as error:
                for id in created:
                    await self._discard(id, error)
                raise
        source = FileSource(
            id=stored.id, service=self._format.service, account=self._account, size=file.size
        )
        fields: dict[str, Any] = {"source": source, "media_type": file.media_type}
        if kind_of(file.media_type) == "document":
            fields |= {"title": file.name, "pages": pages}
        elif kind_of(file.media_type) != "image":
            fields["seconds"] = stored.seconds or None
        return block_class(file.media_type)(**fields)

    async def delete(self, block: MediaBlock) -> None:
        source = getattr(block, "source", None)
        if not isinstance(source, FileSource):
            raise InvalidRequestError("delete_upload takes a block that upload() returned")
        if source.service != self._format.service or source.account not in (None, self._account):
            raise InvalidRequestError(
                f"the file belongs to another account, at {source.service}; "
                "delete it with the client that uploaded it"
            )
        await self._delete(source.id)

    async def _discard(self, id: str, error: BaseException) -> None:
        """Delete the file of an upload that raised `error`, since the caller gets no block."""
        try:
            async with asyncio.timeout(_DISCARD_SECONDS):
                await self._delete(id)
        except (StackLLMError, TimeoutError) as failure:
            why = type(failure).__name__
            error.add_note(f"{self._provider.name} still holds {id}: deleting it raised {why}")

    async def _delete(self, id: str) -> None:
        try:
            await self._send(self._format.deletion(id), None)
        except ProviderError as error:
            if error.status != 404:  # it has expired, or an attempt whose reply was lost deleted it
                raise

    def _describe(
        self, path: str | os.PathLike[str], content: IO[bytes], given: str | None
    ) -> LocalFile:
        size, limit = os.fstat(content.fileno()).st_size, self._format.max_bytes
        if not size:
            raise InvalidRequestError(f"{path} is empty")
        if size > limit and self._provider.is_official:
            raise InvalidRequestError(
                f"{path} has {in_mib(size)}, and {self._provider.name} takes uploads of up to "
                f"{in_mib(limit)}; split it or make it smaller"
            )
        label = standard_type(given)
        if label and not _MEDIA_TYPE.fullmatch(label):
            raise InvalidRequestError(f"media_type must be like 'audio/wav', not {given!r}")
        found = file_type(content.read(HEAD_BYTES), label or type_by_name(path))
        media_type = (label if found == TEXT else None) or found or "application/octet-stream"
        return LocalFile(Path(path).name.encode(errors="replace").decode(), media_type, size)

    async def _run(
        self, steps: Steps, file: LocalFile, content: IO[bytes], max_wait: float
    ) -> Stored:
        step, pause, deadline = next(steps), 0.0, None
        while True:
            if step.method == "GET":
                deadline = deadline or time.monotonic() + max_wait
                if time.monotonic() + pause > deadline:
                    raise DeadlineExceededError(
                        f"{self._provider.name} was still processing {file.name} after "
                        f"{max_wait:g} s; pass a larger max_wait="
                    )
                await asyncio.sleep(pause)
                pause = min(2 * pause + 0.1, _LONGEST_PAUSE)
            answer = await self._send(step, content)
            try:
                step = steps.send(answer)
            except StopIteration as finished:
                stored: Stored = finished.value
                return stored
            except InvalidRequestError:  # the service couldn't process the file
                raise
            except MALFORMED as error:
                why = f"it has no {error}" if isinstance(error, KeyError) else error
                raise InvalidResponseError(
                    f"{self._provider.name}'s reply to an upload can't be read: {why}"
                ) from None

    async def _send(self, step: Step, content: IO[bytes] | None) -> Answer:
        """No layer sees an upload, so a step that fails transiently is repeated here."""
        connection = self._provider._connection
        headers = {**connection.endpoint.headers, **public_headers(self._headers), **step.headers}
        wire = Wire(step.path, headers, step.head)
        body = _FileBody(step, content) if content and step.span else None
        attempt = 0
        while True:
            attempt += 1
            try:
                return await connection.send(
                    self._provider, wire, self._headers, _answer, method=step.method, body=body
                )
            except ProviderError as error:
                wait = 0.5 * attempt if error.retry_after is None else error.retry_after
                if not error.retryable or attempt == _ATTEMPTS or wait > _LONGEST_RETRY_AFTER:
                    raise
            await asyncio.sleep(wait)


class _FileBody:
    """A step's body, read from disk as it is sent. It can be sent again."""

    def __init__(self, step: Step, content: IO[bytes]) -> None:
        self._step, self._content = step, content

    def __len__(self) -> int:
        return len(self._step.head) + len(self._step.span) + len(self._step.tail)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        head, span, tail = self._step.head, self._step.span, self._step.tail
        if head:
            yield head
        for start in span[::MIB]:
            yield await run_in_thread(self._read, start, min(MIB, span.stop - start))
        if tail:
            yield tail

    def _read(self, start: int, size: int) -> bytes:
        try:
            self._content.seek(start)
            data = self._content.read(size)
        except OSError as error:  # or it would be taken for a network fault
            raise InvalidRequestError(f"can't read the file: {error.strerror}") from None
        if len(data) < size:
            raise InvalidRequestError("the file shrank while it was being uploaded")
        return data


async def _answer(reply: Reply) -> Answer:
    await reply.raise_for_status()
    data = await reply.exchange.read()
    try:
        return Answer(reply.exchange.headers, loads(data) if data.strip() else {})
    except ValueError as error:
        why = error
    raise reply.exchange.unreadable(why, data)  # outside the handler, to carry no context


def _format_of(provider: Provider) -> UploadFormat:
    """Raises unless the provider is at its vendor, or at an address that may be a proxy for it."""
    host, format = provider.host, provider.codec.uploads
    if format is None or not (isinstance(host, VendorHost) or host.name == format.service):
        where = provider.name if isinstance(host, VendorHost) else host.name or type(host).__name__
        raise InvalidRequestError(
            f"{where} takes no uploads: they need the files API of Anthropic, OpenAI or Gemini, at "
            "the vendor's own service; send the file itself, or on a cloud its gs:// or s3:// URL"
        )
    return format
