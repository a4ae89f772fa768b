"""One process's client for one source at a web service. It runs on the event loop."""

import dataclasses
import functools
import math
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, TypeVar

import xxhash

from s3stream.errors import MissingObjectError, RefusedError
from s3stream.stats import SharedCounters
from s3stream.store.failure import CHECK_NETWORK, AttemptFailure
from s3stream.store.http.pool import ConnectionPool
from s3stream.store.http.response import HttpResponse, NotHttpError
from s3stream.store.request import RequestAttempt, StoreRequest
from s3stream.store.threads import DaemonThreadPool
from s3stream.store.web import responses
from s3stream.store.web.credentials import Authorization, credentials_for
from s3stream.store.web.redirects import RedirectCache, RedirectTarget
from s3stream.store.web.service import WebService
from s3stream.store.web.web_address import WebAddress, ca_bundle

T = TypeVar("T")

_REDIRECTS, _MAX_REDIRECTS = (301, 302, 303, 307, 308), 8
_ANONYMOUS = Authorization()
_shared_by_job = functools.cache(SharedCounters)


class WebServiceClient:
    """Sends attempts and follows their redirects. Credentials go only to the service's own origin.

    Failures are retried for long only if that origin has answered some process after the time `since`.
    """

    # A first look-up of credentials can take longer than any limit here. Connections have their own.
    first_contact_timeout = math.inf

    def __init__(self, service: WebService, counters: SharedCounters, since: float) -> None:
        self.service, self.counters, self._since = service, counters, since
        self.credentials = credentials_for(service.account, service.authorize, service.how_to_sign_in)
        self.redirects, self.expects_redirects = RedirectCache(), service.may_redirect
        self._origin, self._host, _ = service.endpoint
        self._ca_bundle = ca_bundle()
        self._pools: dict[str, ConnectionPool] = {}
        self._shared, self._name = _shared_by_job(), xxhash.xxh3_64_hexdigest(self._origin.encode())
        self._has_answered = self._is_answer_recorded = False
        self._rate_limit: tuple[float, AttemptFailure] | None = None
        """The time until which the service wants no requests, and the refusal that said so."""

    def send(self, request: "WebRequest[Any]", attempt: RequestAttempt) -> None:
        target = request.target
        if request.is_file and self.service.may_redirect:
            if location := self.redirects.get(target):
                return self.send_to(location, request, attempt, redirects=0, is_remembered=True)
            if not self.redirects.try_to_resolve(target, attempt):
                return attempt.run(self._send_when_resolved(request, attempt))
        return self.send_to(RedirectTarget(WebAddress(self._origin, self._host, target)), request, attempt)

    def send_to(
        self,
        location: RedirectTarget,
        request: "WebRequest[Any]",
        attempt: RequestAttempt,
        redirects: int = 0,
        is_remembered: bool = False,
        authorization: Authorization | None = None,
    ) -> None:
        origin, host, target = location.address
        header_lines = f"host: {host}\r\n{'' if self.withholds_range(location) else request.header_lines}"
        if origin != self._origin:
            authorization = _ANONYMOUS
        elif authorization := authorization or self.credentials.current():
            if self._rate_limit:
                self._check_rate_limit(*self._rate_limit)
            header_lines += self.service.header_lines + authorization.header_lines
            target = authorization.sign(target)
        else:
            send = functools.partial(self.send_to, location, request, attempt, redirects, is_remembered)
            attempt.run(self._send_when_authorized(send))
            return
        if (pool := self._pools.get(origin)) is None:
            pool = self._pools[origin] = ConnectionPool.acquire(origin, self._ca_bundle)
        self.counters.add("requests")
        handler = _WebResponseHandler(
            request, attempt, pool, location, authorization, redirects, is_remembered
        )
        pool.get(target, header_lines, attempt, handler, self.service.accept_encoding)

    def withholds_range(self, location: RedirectTarget) -> bool:
        """Return whether to ask without a range. The Hub may sign its redirect for that range alone."""
        origin, _, target = location.address
        return self.expects_redirects and origin == self._origin and "/resolve/" in target

    def record_answer(self) -> None:
        if not self._is_answer_recorded:
            self._has_answered = self._is_answer_recorded = True
            self._shared.write_text(self._name, repr(time.time()))

    def has_answered(self) -> bool:
        if not self._has_answered:
            self._has_answered = float(self._shared.read_text(self._name) or "-inf") >= self._since
        return self._has_answered

    def obey_rate_limit(self, refusal: AttemptFailure) -> None:
        """Send the service nothing more until the time that it named."""
        self._rate_limit = time.monotonic() + refusal.retry_after, dataclasses.replace(refusal)

    def adjust_to(self, failure: AttemptFailure) -> None:
        # The connections' own remedies name S3's settings.
        remedy = failure.remedy.replace(CHECK_NETWORK, responses.CHECK_NETWORK)
        failure.remedy = remedy.replace("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
        if failure.error_type is MissingObjectError or failure.retry_after:
            self.record_answer()

    def timeout_failure(self) -> AttemptFailure:
        if self.credentials.is_blocking_requests:
            return self.credentials.unavailable("the source of the credentials did not answer")
        return AttemptFailure(f"{self._origin} did not answer in time", kind="timeout")

    async def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].release()
        DaemonThreadPool().close()

    def _check_rate_limit(self, ends_at: float, refusal: AttemptFailure) -> None:
        if (left := ends_at - time.monotonic()) > 0:
            raise dataclasses.replace(refusal, kind=None, retry_after=left)
        self._rate_limit = None

    async def _send_when_resolved(self, request: "WebRequest[Any]", attempt: RequestAttempt) -> None:
        await self.redirects.wait_for_resolver(request.target)
        self.send(request, attempt)

    async def _send_when_authorized(self, send: "functools.partial[None]") -> None:
        send(await self.credentials.load())


class WebRequest(StoreRequest[T]):
    """A GET of a file or of the service's API. `name` is the URL by which the user knows it."""

    is_file, verb = True, "read"
    header_lines = ""
    read_timeout_factor = 1

    def __init__(self, client: WebServiceClient, name: str, target: str, size: int = 0) -> None:
        super().__init__(size)
        self.client, self._name, self.target, self.max_body_bytes = client, name, target, size

    def describe(self) -> str:
        return f"{self.verb} {self.client.service.source}{self._name}"

    def send(self, attempt: RequestAttempt) -> None:
        self.client.send(self, attempt)

    def check_headers(self, headers: Mapping[str, str], linked_etag: str) -> None:
        """Check the headers of a successful response, before the rest of its body is read."""

    @abstractmethod
    def parse(self, response: HttpResponse, linked_etag: str) -> T:
        """Return the request's result from a successful response, or raise an `AttemptFailure`."""


class _WebResponseHandler:
    """Turns one HTTP response into the attempt's result, its `AttemptFailure` or its next request."""

    def __init__(
        self,
        request: WebRequest[Any],
        attempt: RequestAttempt,
        pool: ConnectionPool,
        location: RedirectTarget,
        authorization: Authorization,
        redirects: int,
        is_remembered: bool,
    ) -> None:
        self._request, self._attempt, self._pool, self._client = request, attempt, pool, request.client
        self._location, self._authorization = location, authorization
        self._redirects, self._is_remembered = redirects, is_remembered
        self._lacks_range = bool(request.header_lines) and self._client.withholds_range(location)
        self.read_timeout = request.policy.read_timeout * request.read_timeout_factor
        self.max_body_bytes: int | None = request.max_body_bytes

    def on_headers(self, headers: Mapping[str, str]) -> None:
        request, client = self._request, self._client
        if self._lacks_range:
            client.expects_redirects = False
            raise AttemptFailure(
                "the server sends this file itself, so we ask for a range", immediate_retries=9
            )
        request.check_headers(headers, self._location.linked_etag)
        if not self._is_remembered and request.is_file and client.service.may_redirect:
            client.redirects.remember(request.target, self._location)

    def on_response(self, response: HttpResponse) -> None:
        if response.is_success:
            result = self._request.parse(response, self._location.linked_etag)
            self._client.record_answer()
            self._attempt.succeed(result)
        elif response.status in _REDIRECTS and "location" in response.headers:
            self._follow(response.headers)
        else:
            self._attempt.fail(self._failure_for(response))

    def on_error(self, error: Exception) -> None:
        if isinstance(error, NotHttpError):
            error = responses.unexpected("a reply that is not HTTP")
        elif isinstance(error, OSError):
            error = self._pool.failure_for(error)
        self._attempt.fail(error)

    def _follow(self, headers: Mapping[str, str]) -> None:
        here = self._location.address
        try:
            there = here.join(headers["location"])
        except ValueError:
            raise responses.unexpected("a redirect to something that is not a URL") from None
        is_downgrade = here.origin.startswith("https:") and there.origin.startswith("http:")
        if is_downgrade or self._redirects >= _MAX_REDIRECTS:
            cause = f"{here.origin} redirects {'from HTTPS to plain HTTP' if is_downgrade else 'without end'}"
            raise AttemptFailure(cause, "Check the address", RefusedError, max_attempts=1)
        etag = self._location.linked_etag or self._client.service.linked_etag_of(headers)
        self._attempt.transfer = None  # That connection is free for other requests now.
        self._client.send_to(RedirectTarget(there, etag), self._request, self._attempt, self._redirects + 1)

    def _failure_for(self, response: HttpResponse) -> AttemptFailure:
        client, service, origin = self._client, self._client.service, self._location.address.origin
        status, is_own = response.status, origin == service.endpoint.origin
        if status < 500 and status not in (408, 416, 429):
            client.redirects.forget(self._request.target, self._location)
            # Only the service can say that a file is gone or denied. Here a signed URL may have expired.
            is_redirected = not is_own or self._location.address.target != self._request.target
            if (is_redirected and self._is_remembered) or (not is_own and self._location.linked_etag):
                cause = f"{origin}, to which the file is redirected, answered {status}"
                return AttemptFailure(cause, "Try later", RefusedError, max_attempts=5, immediate_retries=2)
        failure = service.failure_for(response, not self._request.is_file) if is_own else None
        failure = failure or responses.failure_for(status, response.headers, origin, service.how_to_sign_in)
        failure.cause = self._authorization.redact(failure.cause)
        if service.options.anonymous and status in (401, 403):
            failure.remedy = "Check its name. Unless it is public, drop --no-sign-request or anonymous=True"
            failure.max_attempts = 1
        elif failure.kind == "credentials" or (status == 401 and is_own):
            # The Hub may call a dataset missing or gated when only the token has expired.
            failure.max_attempts, failure.immediate_retries = max(failure.max_attempts, 2), 1
            client.credentials.invalidate(self._authorization)
        if failure.retry_after and is_own:
            client.obey_rate_limit(failure)
        return failure
