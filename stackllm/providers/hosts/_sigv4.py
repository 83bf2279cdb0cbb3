"""Signing each attempt with AWS Signature Version 4, by botocore."""

from __future__ import annotations

import contextlib
import os
import threading
import uuid
import weakref
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from ..._util.threads import run_in_thread
from ._cloud import from_environment, import_extra, is_simulated

if TYPE_CHECKING:
    import httpx

_MACHINE_ROLES = ("iam-role", "container-role", "assume-role-with-web-identity")
_session_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Identity:
    """The credentials of a botocore or boto3 session, or of the default one."""

    def __init__(self, session: Any) -> None:
        self._given = session
        self._default: Any = None
        self._locks: dict[int, threading.Lock] = {}  # by pid, since a fork may copy a held lock

    def region(self) -> str | None:
        """The region that the session or the AWS config file names."""
        session = self._session()
        if hasattr(session, "region_name"):  # boto3
            return session.region_name  # type: ignore[no-any-return]
        return session.get_config_variable("region")  # type: ignore[no-any-return]

    def name(self) -> str:
        """A name for this identity in `Provider.key`. Refreshed keys don't change it."""
        session = self._given
        if session is None:
            return from_environment("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_ROLE_ARN") or "default"
        profile = getattr(session, "profile_name", None) or getattr(session, "profile", None)
        if profile not in (None, "default"):
            return str(profile)
        if not is_simulated():  # asking the session may run AWS's credential chain
            with contextlib.suppress(Exception):  # the first call reports what is wrong
                credentials = session.get_credentials()
                if not hasattr(credentials, "refresh_needed"):
                    return str(credentials.access_key)
                if credentials.method in _MACHINE_ROLES:
                    return str(credentials.method)
        # The role is unknown. A random name per session keeps tenants from sharing a cache.
        return _session_ids.setdefault(session, uuid.uuid4().hex)

    def current(self) -> Any:
        """Return frozen credentials. This blocks while botocore finds or refreshes them."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):  # a session isn't thread-safe
            credentials = self._session().get_credentials()
        if credentials is None:
            raise LookupError(
                "AWS has no credentials; set AWS_PROFILE, AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_BEARER_TOKEN_BEDROCK, or pass Bedrock(session=...)"
            )
        return credentials.get_frozen_credentials()

    def _session(self) -> Any:
        if self._given is None and self._default is None:
            self._default = import_extra("botocore.session", "aws", "signing for Bedrock").Session()
        return self._given or self._default


class SigV4:
    """An auth flow, as `httpx.Auth` defines it. Subclassing that would load httpx at import."""

    requires_response_body = False

    def __init__(self, identity: Identity, service: str, region: Callable[[], str]) -> None:
        self._identity, self._service, self._region = identity, service, region

    async def async_auth_flow(self, request: httpx.Request) -> AsyncIterator[httpx.Request]:
        request.headers.update(await run_in_thread(self._signature_headers, request))
        yield request

    def _signature_headers(self, request: httpx.Request) -> dict[str, str]:
        auth = import_extra("botocore.auth", "aws", "signing for Bedrock")
        requests = import_extra("botocore.awsrequest", "aws", "signing for Bedrock")
        # A proxy may change any other header, which would break the signature.
        signed = {
            name: value
            for name, value in request.headers.items()
            if name in ("host", "content-type") or name.startswith(("x-amz-", "x-amzn-bedrock-"))
        }
        aws = requests.AWSRequest(request.method, str(request.url), signed, request.content)
        auth.SigV4Auth(self._identity.current(), self._service, self._region()).add_auth(aws)
        return dict(aws.headers.items())
