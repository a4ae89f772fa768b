"""The AWS credential chain. aiobotocore reads it, and refreshes credentials that expire."""

import asyncio
import logging
import threading
import time
from typing import Any, NamedTuple, NoReturn

from aiobotocore.session import AioSession
from botocore.exceptions import CredentialRetrievalError

from s3stream import internals
from s3stream.errors import CredentialsError
from s3stream.store.clock import SuspendAwareTimeout
from s3stream.store.event_loop import THREAD_NAME
from s3stream.store.failure import AttemptFailure
from s3stream.store.s3.sigv4 import AccessKeys

_HOW_TO_SIGN_IN = (
    "Run `aws configure` or `aws sso login`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
    "For a public bucket, use --no-sign-request or S3Options(anonymous=True)"
)
_RETRY_INTERVAL, _REFRESH_INTERVAL, _READ_TIMEOUT = 0.1, 1.0, 25.0

# The SDK logs each failed refresh with its source's raw output, which may hold a secret. We report our own.
logging.getLogger("aiobotocore.credentials").addFilter(
    lambda record: not record.exc_info or threading.current_thread().name != THREAD_NAME
)


class KeysAndSdkSession(NamedTuple):
    """Access keys, and the SDK session that found them."""

    session: Any
    keys: AccessKeys


class CredentialChain:
    """Loads and refreshes AWS credentials. During a refresh, requests continue with the old keys.

    One task reads the chain for all requests. So a batch does not flood the metadata service, and
    cancelling a request does not cancel a refresh.
    """

    def __init__(self, profile: str | None, region: str) -> None:
        self._profile, self._region = profile, region
        self._identity: KeysAndSdkSession | None = None
        self._task: asyncio.Task[KeysAndSdkSession | AttemptFailure] | None = None
        self._read_at = self._found_at = 0.0

    @property
    def is_blocking_requests(self) -> bool:
        return self._identity is None and self._task is not None and not self._task.done()

    def current(self) -> KeysAndSdkSession | None:
        """Return the credentials if they are loaded. Start to load or refresh them if that is due."""
        interval = _REFRESH_INTERVAL if self._identity else _RETRY_INTERVAL
        if self._task is None or (time.monotonic() > self._read_at + interval and self._task.done()):
            self._task = asyncio.ensure_future(self._read())
        return self._identity

    async def load(self) -> KeysAndSdkSession:
        """Return the credentials, and wait for them if they are not loaded yet."""
        if identity := self.current():
            return identity
        assert self._task is not None
        outcome = await asyncio.shield(self._task)
        if isinstance(outcome, AttemptFailure):
            raise outcome.with_traceback(None)
        return outcome

    def invalidate(self) -> None:
        """Make the next request look up the AWS credentials again, unless they were found only just now."""
        if self._identity and time.monotonic() > self._found_at + _RETRY_INTERVAL:
            self.close()

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._identity = self._task = None

    async def _read(self) -> KeysAndSdkSession | AttemptFailure:
        asking = asyncio.ensure_future(self._ask_sdk())
        timeout = SuspendAwareTimeout(_READ_TIMEOUT, asking.cancel)
        try:
            identity = await asking
        except AttemptFailure as failure:
            return failure
        except asyncio.CancelledError:
            if not timeout.has_expired:
                raise
            return credentials_timeout()
        except asyncio.TimeoutError:
            return credentials_timeout()
        except CredentialRetrievalError as error:
            # Its text is the raw output of a program or a service, which may hold a secret.
            return _unavailable(f"the AWS credential source '{error.kwargs['provider']}' failed")
        except Exception as error:  # Each provider fails in its own way.
            return _unavailable(f"AWS credentials could not be loaded ({error})")
        finally:
            timeout.cancel()
            self._read_at = time.monotonic()
        if self._identity is None:
            self._found_at = self._read_at
        self._identity = identity
        return identity

    async def _ask_sdk(self) -> KeysAndSdkSession:
        session = self._identity.session if self._identity else self._new_session()
        credentials = await session.get_credentials()
        if credentials is None:
            # A throttled metadata service looks the same. So this is retried, and never means "anonymous".
            raise _unavailable("no AWS credentials were found")
        keys = await credentials.get_frozen_credentials()
        if not f"{keys.access_key}{keys.token}".isprintable():
            raise AttemptFailure(
                "the AWS credentials hold a line break", "Remove it", CredentialsError, max_attempts=1
            )
        return KeysAndSdkSession(session, keys)

    def _new_session(self) -> Any:
        session = AioSession(profile=self._profile)
        session.set_config_variable("region", self._region)
        # The SDK would otherwise block the event loop of every worker until someone types a code.
        internals.set_mfa_prompt(session, _refuse_to_prompt)
        return session


def credentials_timeout() -> AttemptFailure:
    return _unavailable("the source of the AWS credentials did not answer")


def _refuse_to_prompt(_: str) -> NoReturn:
    cause = "the AWS profile asks for an MFA code, which workers cannot type"
    remedy = "Sign in first, and export the keys that `aws configure export-credentials --format env` prints"
    raise AttemptFailure(cause, remedy, CredentialsError, max_attempts=1)


def _unavailable(cause: str) -> AttemptFailure:
    return AttemptFailure(cause, _HOW_TO_SIGN_IN, CredentialsError, first_contact_seconds=2)
