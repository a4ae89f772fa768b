"""The AWS credential chain, read through aiobotocore, which also refreshes what expires."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiobotocore.session import AioSession
from botocore.exceptions import CredentialRetrievalError

from s3stream.errors import AccessError
from s3stream.store.failure import Failure
from s3stream.store.sigv4 import Keys

_HOW_TO_SIGN_IN = (
    "Run `aws configure` or `aws sso login`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
    "For a public bucket, use --no-sign-request or S3Options(anonymous=True)"
)
_SECONDS_BETWEEN_READS = 0.1
_SECONDS_BETWEEN_REFRESH_CHECKS = 1.0
_LONGEST_READ_SECONDS = 25.0
_EARLY_SECONDS = 2.0


class Identity(NamedTuple):
    session: Any
    credentials: Any


class CredentialChain:
    """All requests share one reading of the chain, so a batch does not flood the metadata service."""

    def __init__(self, profile: str | None, region: str) -> None:
        self._profile, self._region = profile, region
        self._reading: asyncio.Task[Identity] | None = None
        self._read_at = 0.0
        self._keys: Keys | None = None
        self._keys_until = 0.0
        self.waiting = 0
        """How many requests are held up here."""

    async def identity(self) -> Identity:
        if self._reading is None:
            self._reading = asyncio.ensure_future(self._read())
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        with self._translating():
            return self._reading.result() if self._reading.done() else await asyncio.shield(self._reading)

    async def keys(self) -> Keys:
        if self._keys and time.monotonic() < self._keys_until:
            return self._keys
        identity = await self.identity()
        with self._translating():
            keys: Keys = await identity.credentials.get_frozen_credentials()
        if not f"{keys.access_key}{keys.token}".isprintable():
            raise Failure("the AWS credentials hold a line break", "Remove it", AccessError, tries=1)
        self._keys, self._keys_until = keys, time.monotonic() + _SECONDS_BETWEEN_REFRESH_CHECKS
        return keys

    def distrust(self) -> None:
        """Have the next request read the chain from its start: files and variables may have changed."""
        if (
            self._reading
            and self._reading.done()
            and time.monotonic() > self._read_at + _SECONDS_BETWEEN_READS
        ):
            self._reading = self._keys = None

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def _read(self) -> Identity:
        try:
            session = AioSession(profile=self._profile)
            session.set_config_variable("region", self._region)
            credentials = await asyncio.wait_for(session.get_credentials(), _LONGEST_READ_SECONDS)
        except asyncio.TimeoutError:
            raise no_answer() from None
        finally:
            self._read_at = time.monotonic()
        if credentials is None:
            # Also what a throttled instance looks like, so it is retried, and never taken for "anonymous".
            raise _unavailable("no AWS credentials were found")
        return Identity(session, credentials)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        except Failure as failure:
            raise _unavailable(failure.cause) from None
        except CredentialRetrievalError as error:
            # Its text is a helper program's or a service's raw output, which may hold a secret.
            raise _unavailable(f"the AWS credential source '{error.kwargs['provider']}' failed") from None
        except Exception as error:  # Each provider fails in its own way.
            raise _unavailable(f"AWS credentials could not be loaded ({error})") from None
        finally:
            self.waiting -= 1


def no_answer() -> Failure:
    return _unavailable("the source of the AWS credentials did not answer")


def _unavailable(cause: str) -> Failure:
    return Failure(cause, _HOW_TO_SIGN_IN, AccessError, early_seconds=_EARLY_SECONDS, signal="credentials")
