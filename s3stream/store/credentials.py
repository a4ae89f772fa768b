"""The AWS credential chain, read through aiobotocore, which also refreshes what expires."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from typing import Any, NamedTuple, NoReturn

from aiobotocore.session import AioSession
from botocore.exceptions import CredentialRetrievalError

from s3stream.errors import CredentialsError
from s3stream.store.failure import Failure
from s3stream.store.pool import THREAD_NAME
from s3stream.store.sigv4 import Keys

_HOW_TO_SIGN_IN = (
    "Run `aws configure` or `aws sso login`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
    "For a public bucket, use --no-sign-request or S3Options(anonymous=True)"
)
_SECONDS_BETWEEN_READS = 0.1
_SECONDS_BETWEEN_REFRESH_CHECKS = 1.0
_LONGEST_READ_SECONDS = 25.0
_EARLY_SECONDS = 2.0

# The SDK logs each failed refresh with its source's raw output, which may hold a secret. We report our own.
logging.getLogger("aiobotocore.credentials").addFilter(
    lambda record: not record.exc_info or threading.current_thread().name != THREAD_NAME
)


class Identity(NamedTuple):
    session: Any
    keys: Keys


class CredentialChain:
    """One task reads for all requests, so that a batch does not flood the metadata service, and a
    cancelled request does not take a refresh along. During a refresh, requests go on with the old keys."""

    def __init__(self, profile: str | None, region: str) -> None:
        self._profile, self._region = profile, region
        self._identity: Identity | None = None
        self._reading: asyncio.Task[Identity | Failure] | None = None
        self._read_at = self._found_at = 0.0

    @property
    def is_holding_up(self) -> bool:
        return self._identity is None and self._reading is not None and not self._reading.done()

    async def identity(self) -> Identity:
        rest = _SECONDS_BETWEEN_REFRESH_CHECKS if self._identity else _SECONDS_BETWEEN_READS
        if self._reading is None or (self._reading.done() and time.monotonic() > self._read_at + rest):
            self._reading = asyncio.ensure_future(self._read())
        if self._identity:
            return self._identity
        found = await asyncio.shield(self._reading)
        if isinstance(found, Failure):
            raise found.with_traceback(None)
        return found

    def distrust(self) -> None:
        """Have the next request read the chain from its start: files and variables may have changed."""
        if self._identity and time.monotonic() > self._found_at + _SECONDS_BETWEEN_READS:
            self.close()

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()
        self._identity = self._reading = None

    async def _read(self) -> Identity | Failure:
        try:
            identity = await asyncio.wait_for(self._ask(), _LONGEST_READ_SECONDS)
        except Failure as failure:
            return failure
        except asyncio.TimeoutError:
            return no_answer()
        except CredentialRetrievalError as error:
            # Its text is a helper program's or a service's raw output, which may hold a secret.
            return _unavailable(f"the AWS credential source '{error.kwargs['provider']}' failed")
        except Exception as error:  # Each provider fails in its own way.
            return _unavailable(f"AWS credentials could not be loaded ({error})")
        finally:
            self._read_at = time.monotonic()
        if self._identity is None:
            self._found_at = self._read_at
        self._identity = identity
        return identity

    async def _ask(self) -> Identity:
        session = self._identity.session if self._identity else self._new_session()
        credentials = await session.get_credentials()
        if credentials is None:
            # Also what a throttled instance looks like, so it is retried, and never taken for "anonymous".
            raise _unavailable("no AWS credentials were found")
        keys = await credentials.get_frozen_credentials()
        if not f"{keys.access_key}{keys.token}".isprintable():
            raise Failure("the AWS credentials hold a line break", "Remove it", CredentialsError, tries=1)
        return Identity(session, keys)

    def _new_session(self) -> Any:
        session = AioSession(profile=self._profile)
        session.set_config_variable("region", self._region)
        # The SDK would wait for a typed code on the event loop, in every worker. It has no setting for this.
        session.get_component("credential_provider").get_provider("assume-role")._prompter = _refuse_to_prompt
        return session


def _refuse_to_prompt(_: str) -> NoReturn:
    remedy = "Sign in first, and export the keys that `aws configure export-credentials --format env` prints"
    raise Failure(
        "the AWS profile asks for an MFA code, which workers cannot type", remedy, CredentialsError, tries=1
    )


def no_answer() -> Failure:
    return _unavailable("the source of the AWS credentials did not answer")


def _unavailable(cause: str) -> Failure:
    return Failure(cause, _HOW_TO_SIGN_IN, CredentialsError, early_seconds=_EARLY_SECONDS)
