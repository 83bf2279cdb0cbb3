"""What a caller may not send, because it would get past a layer or reach another tenant's data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .._records.errors import InvalidRequestError
from .._records.messages import Message
from .._records.request import Request
from .._util.json import Json
from ..formats._inward import Asked, Reference, Route
from ..formats.gemini._read import is_stored


@dataclass(slots=True)
class Barred:
    """The features, models and references that a request has, and isn't allowed.

    Each is refused only if it is still there when the request is sent, so a layer can remove it.
    """

    choices: bool = False
    background: bool = False
    models: set[str] = field(default_factory=set)
    references: set[Reference] = field(default_factory=set)

    def check_body(self, asked: Asked, route: Route, body: Json) -> None:
        """Raise if the body for a provider of the caller's format has anything barred."""
        if self.choices and asked.inward.read(body, route).choices > 1:
            raise InvalidRequestError(
                "n or candidateCount asks for several replies, but this model gives one a call"
            )
        if self.background and body.get("background"):
            raise InvalidRequestError("background can't be used here; stream the reply instead")
        for name in self.models.intersection(self.models and asked.inward.other_models(body)):
            raise InvalidRequestError(
                f"the request names a second model, {name[:100]!r}; remove it"
            )
        if self.references:
            self._check_references(asked.inward.references(body))

    def check_media(self, request: Request) -> None:
        """Raise for a barred file or link. Those are translated, so every format needs this."""
        if self.references:
            self._check_references(_stored_media(request.messages))

    def _check_references(self, references: Iterable[Reference]) -> None:
        for kind, id in self.references.intersection(references):
            raise InvalidRequestError(
                f"the request refers to the {kind} {id[:100]!r}, which no reply to you introduced"
            )


def references_in(asked: Asked) -> list[Reference]:
    """The state that a service would look up in our account, in whichever format it is asked."""
    return list({*asked.inward.references(asked.body), *_stored_media(asked.messages)})


def _stored_media(messages: Iterable[Message]) -> Iterator[Reference]:
    for message in messages:
        for block in () if isinstance(message.content, str) else message.content:
            if block.type == "text" or block.type == "tool_use":
                continue  # nearly every block, and getattr is slow for a field that a record lacks
            if (source := getattr(block, "source", None)) is None:
                continue
            if source.type == "file":
                yield Reference("file", source.id)
            elif source.type == "url" and is_stored(source.url):  # such as gs:// or s3://
                yield Reference("file", source.url)
