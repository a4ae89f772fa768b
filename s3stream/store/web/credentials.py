"""Keeping a service's credentials fresh. Its library blocks, so it runs on a thread."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from s3stream.errors import CredentialsError
from s3stream.store.failure import AttemptFailure
from s3stream.store.threads import DaemonThreadPool

_RETRY_INTERVAL, _MIN_REFRESH_INTERVAL, _MAX_REFRESH_INTERVAL = 0.1, 2.0, 1800.0
_HUNG_SECONDS, _POLL_SECONDS = 60.0, 0.005


@dataclass(repr=False)
class Authorization:
    """What proves to a service who is asking: headers, or else a signature in the query."""

    headers: Mapping[str, str] = field(default_factory=dict)
    query: str = ""
    expires_at: float = math.inf
    """A value of `time.time`."""

    def __post_init__(self) -> None:
        if not "".join([*self.headers.values(), self.query]).isprintable():
            raise AttemptFailure(
                "the credentials hold a line break", "Remove it", CredentialsError, max_attempts=1
            )
        self.header_lines = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())

    def sign(self, target: str) -> str:
        return f"{target}{'&' if '?' in target else '?'}{self.query}" if self.query else target

    def redact(self, text: str) -> str:
        """Return `text` without the token, in case a server has echoed it."""
        token = self.headers.get("authorization", "").rpartition(" ")[2]
        return text.replace(token, "...") if token else text


class CredentialCache:
    """The current credentials for one account. They are renewed halfway through their life.

    Requests go on with the old ones meanwhile. All of a process's stores share it, and forked workers
    inherit what it holds, because a look-up can take seconds.
    """

    def __init__(self, authorize: Callable[[], Authorization], how_to_sign_in: str) -> None:
        self._authorize, self._how_to_sign_in = authorize, how_to_sign_in
        self._authorization: Authorization | None = None
        self._refresh_at = self._started_at = self._found_at = -math.inf
        self._lookup: Future[Authorization] | None = None

    @property
    def is_blocking_requests(self) -> bool:
        return self._authorization is None and self._lookup is not None and not self._lookup.done()

    def current(self) -> Authorization | None:
        """Return the credentials if there are valid ones. Start to renew them if that is due."""
        authorization = self._authorization
        if (now := time.time()) >= self._refresh_at:
            if authorization and now >= authorization.expires_at:
                authorization = self._authorization = None
            self._look_up(_MIN_REFRESH_INTERVAL if authorization else _RETRY_INTERVAL)
        return authorization

    def future(self) -> Future[Authorization]:
        """Return a future of valid credentials. Other requests share it, so it must not be cancelled."""
        if authorization := self.current():
            done: Future[Authorization] = Future()
            done.set_result(authorization)
            return done
        return self._look_up(_RETRY_INTERVAL)

    async def load(self) -> Authorization:
        lookup = self.future()
        while not lookup.done():  # noqa: ASYNC110 (a callback could outlive the event loop)
            await asyncio.sleep(_POLL_SECONDS)
        if error := lookup.exception():
            raise error.with_traceback(None)
        return lookup.result()

    def invalidate(self, rejected: Authorization) -> None:
        """Make the next request wait for new credentials, unless `rejected` was already replaced."""
        if rejected is self._authorization:
            self._authorization, self._refresh_at = None, -math.inf
            if self._lookup and self._lookup.done() and time.monotonic() > self._found_at + _RETRY_INTERVAL:
                self._lookup = None

    def forget_lookup(self) -> None:
        self._lookup = None

    def _look_up(self, interval: float) -> Future[Authorization]:
        """Return the latest look-up. Start another if that one is older than `interval`, or hangs."""
        with _lock:
            lookup, now = self._lookup, time.monotonic()
            if lookup is None or now > self._started_at + (interval if lookup.done() else _HUNG_SECONDS):
                lookup = self._lookup = DaemonThreadPool().submit(self._ask_library)
                self._started_at = now
            return lookup

    def _ask_library(self) -> Authorization:
        try:
            authorization = self._authorize()
        except AttemptFailure:
            raise
        except Exception as error:  # Its text can be a token server's raw answer, which may hold a secret.
            cause = f"the credentials could not be loaded ({type(error).__name__})"
            raise self.unavailable(cause) from None
        now = time.time()
        self._authorization, self._found_at = authorization, time.monotonic()
        self._refresh_at = now + min((authorization.expires_at - now) / 2, _MAX_REFRESH_INTERVAL)
        return authorization

    def unavailable(self, cause: str) -> AttemptFailure:
        return AttemptFailure(cause, self._how_to_sign_in, CredentialsError, first_contact_seconds=2)


_lock = threading.Lock()
_caches: dict[object, CredentialCache] = {}


def credentials_for(
    account: object, authorize: Callable[[], Authorization], how_to_sign_in: str
) -> CredentialCache:
    """Return this process's cache for an account. Another environment gives another cache."""
    key = account, hash(frozenset(os.environ.items()))
    return _caches.setdefault(key, CredentialCache(authorize, how_to_sign_in))


def _reset_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    for cache in _caches.values():
        cache.forget_lookup()  # Its thread exists only in the parent.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
