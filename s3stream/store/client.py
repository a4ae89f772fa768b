"""One process's client for one bucket, at any service. It runs on the event loop."""

import asyncio
import dataclasses
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, TypeVar

from s3stream.errors import AccessError, MissingObjectError, RefusedError
from s3stream.stats import SharedCounters
from s3stream.store import statuses
from s3stream.store.credentials import Credentials, Signer, credentials_for, header_lines, redact
from s3stream.store.failure import AttemptFailure, unexpected
from s3stream.store.http.address import Address
from s3stream.store.http.pool import ConnectionPool
from s3stream.store.http.redirects import Hop, RedirectCache
from s3stream.store.http.response import HttpResponse, NotHttpError
from s3stream.store.loop.clock import Clock
from s3stream.store.loop.threads import DaemonThreadPool
from s3stream.store.retry.answers import AnswerRecord
from s3stream.store.retry.request import RequestAttempt, StoreRequest
from s3stream.store.services.service import Service

T = TypeVar("T")

_NO_HEADERS: Mapping[str, str] = {}
_IF_ANONYMOUS = "Check its name. Unless it is public, drop --no-sign-request or anonymous=True"


class Client:
    """Signs and sends attempts, and follows their redirects. Credentials go only to the service's origin.

    From the service's refusals it corrects the region, the clock and the credentials.
    """

    def __init__(
        self, service: Service, answers: AnswerRecord, counters: SharedCounters, clock: Clock
    ) -> None:
        self.answers, self.counters, self.clock = answers, counters, clock
        self.first_contact_timeout = service.first_contact_timeout
        self.credentials = credentials_for(
            service.account, service.look_up_credentials, service.how_to_sign_in
        )
        self.redirects, self.expects_redirects = RedirectCache(), service.may_redirect
        self.accept_encoding = service.accept_encoding
        """The encoding in which the server last seemed to send objects as they are stored."""
        self.listing_headers = _NO_HEADERS
        self.probe: RequestAttempt | None = None
        """A request outside the retrier, which finds out whether a silent server is alive."""
        self.clock_offset = 0.0
        self._pools: dict[str, ConnectionPool] = {}
        self._rate_limits: dict[str, tuple[float, AttemptFailure]] = {}
        """For an origin, the time until which it wants no requests, and the refusal that said so."""
        self._region_lookup: asyncio.Future[str] | None = None
        self._signer: Signer
        self._signed_with: Credentials | None
        self._is_answer_recorded: bool
        self._use(service.with_route(answers.route()))

    def send(self, request: "Request[Any]", attempt: RequestAttempt) -> None:
        if self.expects_redirects and request.key is not None:
            hop = self.redirects.get(request.target)
            if hop and hop is request.last_hop and len(request.policy.failures) > 1:
                # A signed URL may expire with any status, and its host may be gone.
                self.redirects.forget(request.target, hop)
            elif hop:
                request.last_hop = hop
                return self.send_to(hop, request, attempt)
            if not self.redirects.try_to_resolve(request.target, attempt):
                return attempt.run(self._send_when_resolved(request, attempt))
        return self.send_to(None, request, attempt)

    def send_to(
        self,
        hop: Hop | None,
        request: "Request[Any]",
        attempt: RequestAttempt,
        credentials: Credentials | None = None,
    ) -> None:
        """Send the request to `hop`, or with None to the service's endpoint."""
        service, headers = self.service, request.headers
        if hop is None:
            origin, host, target = self._origin, self._host, self._base + request.target
        else:
            origin, host, target = hop.address
        if self._rate_limits:
            self._check_rate_limit(origin)
        may_be_redirected = headers and not (hop and (hop.is_remembered or hop.linked_etag))
        if may_be_redirected and service.signs_redirects_for_range(target):
            headers = _NO_HEADERS
        now = time.time()
        if origin != self._origin:
            credentials, signed_target, lines = None, target, f"host: {host}\r\n{header_lines(headers)}"
        elif credentials := credentials or self.credentials.current(now):
            if credentials is not self._signed_with:
                self._signer, self._signed_with = service.signer(credentials), credentials
            signed_target, lines = self._signer.sign(target, headers, now + self.clock_offset)
        else:
            attempt.run(self._send_when_signed_in(hop, request, attempt))
            return
        if (pool := self._pools.get(origin)) is None:
            pool = self._pools[origin] = ConnectionPool.acquire(origin, service.network, self.clock)
        self.counters.add("requests")
        exchange = _Exchange(request, attempt, pool, hop, credentials, signed_target, lines)
        if headers is not request.headers:
            exchange.lacks_range = True
        pool.get(signed_target, lines, attempt, exchange, request.accept_encoding or self.accept_encoding)

    def record_answer(self) -> None:
        """Record for the job's other processes that the bucket has answered, and by which route."""
        if not self._is_answer_recorded:
            self._is_answer_recorded = True
            self.answers.record(self.service.route_text())

    def obey_rate_limit(self, origin: str, refusal: AttemptFailure) -> None:
        """Send an origin nothing more until the time that it named."""
        self._rate_limits[origin] = self.clock.now() + refusal.retry_after, dataclasses.replace(refusal)

    async def find_region(self, service: Service) -> str:
        """Ask for the bucket's region, once for all the requests that were refused without it."""
        lookup = self._region_lookup or asyncio.wrap_future(DaemonThreadPool().submit(service.find_region))
        self._region_lookup = lookup
        if not (region := await asyncio.shield(lookup)):
            self._region_lookup = None  # It may only have timed out.
        return region

    def adjust_to(self, failure: AttemptFailure) -> None:
        if failure.kind == "clock":
            self.clock_offset = statuses.seconds_until(failure.detail)
        elif failure.kind == "region" and failure.detail != self.service.region:
            self._use(self.service.in_region(failure.detail))
        elif failure.error_type is MissingObjectError or failure.retry_after:
            self.record_answer()

    def timeout_failure(self) -> AttemptFailure:
        if self.credentials.is_blocking_requests:
            return self.credentials.unavailable("the source of the credentials did not answer")
        return AttemptFailure(f"{self._origin} did not answer in time", kind="timeout")

    async def close(self) -> None:
        if self.probe:
            self.probe.cancel()
        while self._pools:
            self._pools.popitem()[1].release()
        DaemonThreadPool().close()

    def _use(self, service: Service) -> None:
        self.service = service
        self._origin, self._host, self._base = service.endpoint
        self._signed_with = None
        self._is_answer_recorded = False

    def _check_rate_limit(self, origin: str) -> None:
        if limit := self._rate_limits.get(origin):
            ends_at, refusal = limit
            if (left := ends_at - self.clock.now()) > 0:
                raise dataclasses.replace(refusal, kind=None, retry_after=left)
            del self._rate_limits[origin]

    async def _send_when_resolved(self, request: "Request[Any]", attempt: RequestAttempt) -> None:
        await self.redirects.wait_for_resolver(request.target)
        self.send(request, attempt)

    async def _send_when_signed_in(
        self, hop: Hop | None, request: "Request[Any]", attempt: RequestAttempt
    ) -> None:
        self.send_to(hop, request, attempt, await self.credentials.load())


class Request(StoreRequest[T]):
    """A GET of the object `key`, or with no key, of the service's API. `target` follows the endpoint's."""

    purpose: statuses.Purpose = "read"
    headers = _NO_HEADERS
    accept_encoding = ""
    read_timeout_factor = 1
    last_hop: Hop | None = None
    """The remembered location that the last attempt was sent to."""

    def __init__(self, client: Client, key: str | None, target: str, size: int = 0) -> None:
        super().__init__(size)
        self.client, self.key, self.target, self.max_body_bytes = client, key, target, size

    def describe(self) -> str:
        return f"read {self.client.service.root}{self.key}"

    def send(self, attempt: RequestAttempt) -> None:
        self.client.send(self, attempt)

    def check_headers(self, headers: Mapping[str, str], linked_etag: str) -> None:
        """Check the headers of a successful response, before the rest of its body is read."""

    def recover(self, status: int) -> AttemptFailure | None:
        """Return a failure to retry with, if the request has changed itself because of this status."""
        return None

    @abstractmethod
    def parse(self, response: HttpResponse, linked_etag: str) -> T:
        """Return the request's result from a successful response, or raise an `AttemptFailure`."""


class _Exchange:
    """Turns one HTTP response into the attempt's result, its `AttemptFailure` or its next request."""

    lacks_range = False

    def __init__(
        self,
        request: Request[Any],
        attempt: RequestAttempt,
        pool: ConnectionPool,
        hop: Hop | None,
        credentials: Credentials | None,
        signed_target: str,
        header_lines: str,
    ) -> None:
        self._request, self._attempt, self._pool, self._hop = request, attempt, pool, hop
        self._credentials, self._signed_target, self._header_lines = credentials, signed_target, header_lines
        self._service = request.client.service
        self.read_timeout = request.policy.read_timeout * request.read_timeout_factor
        self.max_body_bytes: int | None = request.max_body_bytes

    def on_headers(self, headers: Mapping[str, str]) -> None:
        request, hop = self._request, self._hop
        client = request.client
        if not self.lacks_range:
            request.check_headers(headers, hop.linked_etag if hop else "")
        if client.expects_redirects and request.key is not None and not (hop and hop.is_remembered):
            client.redirects.remember(request.target, self._here())
        if self.lacks_range:
            raise AttemptFailure(
                "the server sends this file itself, so we ask for a range", immediate_retries=9
            )

    def on_response(self, response: HttpResponse) -> None:
        if response.is_success:
            result = self._request.parse(response, self._hop.linked_etag if self._hop else "")
            self._attempt.succeed(result)
            return
        is_service = self._service.speaks_at(self._here().address)
        refusal = self._refusal(response, is_service)
        special = self._service.failure_for(refusal) if is_service else None
        if special and special.kind == "region" and not special.detail:
            self._attempt.run(self._find_region_and_fail(refusal, special))
        elif not special and response.status in statuses.REDIRECTS and "location" in response.headers:
            self._follow(response.headers)
        else:
            failure = self._request.recover(response.status)
            self._attempt.fail(failure or self._failure_for(refusal, special, is_service))

    def on_error(self, error: Exception) -> None:
        if isinstance(error, NotHttpError):
            error = unexpected(self._here().address.origin, "its reply is not HTTP", self._service.title)
        elif isinstance(error, OSError):
            error = self._pool.failure_for(error)
        self._attempt.fail(error)

    def _here(self) -> Hop:
        return self._hop or Hop(self._first_address())

    def _first_address(self) -> Address:
        origin, host, base = self._service.endpoint
        return Address(origin, host, base + self._request.target)

    def _follow(self, headers: Mapping[str, str]) -> None:
        signature = self._credentials.query if self._credentials else ""
        hop = self._here().follow(headers["location"], self._service.linked_etag_of(headers), signature)
        client = self._request.client
        client.expects_redirects = True
        self._attempt.transfer = None  # That connection is free for other requests now.
        client.send_to(hop, self._request, self._attempt)

    def _refusal(self, response: HttpResponse, is_service: bool) -> statuses.Refusal:
        sent = f"{self._signed_target}\n{self._header_lines}"
        # Another server's text is not quoted, since it may repeat a signed URL in a form that we miss.
        said = self._service.error_fields(response) if is_service else {}
        fields = {name: redact(text, sent) for name, text in said.items()}
        refusal = self._service.refusal(response.status, response.headers, self._request.purpose, fields)
        clock_error = statuses.seconds_until(response.headers.get("date", ""))
        return refusal._replace(
            origin=self._here().address.origin,
            clock_error=clock_error and clock_error - self._request.client.clock_offset,
        )

    def _failure_for(
        self, refusal: statuses.Refusal, special: AttemptFailure | None, is_service: bool
    ) -> AttemptFailure:
        client, hop = self._request.client, self._here()
        was_redirected = hop.is_remembered and hop.address != self._first_address()
        is_second_hand = was_redirected or (not is_service and refusal.status != 416)
        if not statuses.may_pass(refusal.status):
            client.redirects.forget(self._request.target, hop)
            if is_second_hand:  # Only the service can say that a file is gone. A signed URL may have expired.
                cause = f"{refusal.origin}, to which the request is redirected, answered {refusal.status}"
                return AttemptFailure(cause, "Try later", RefusedError, max_attempts=5, immediate_retries=2)
        failure = special or statuses.failure_for(refusal)
        if self._service.options.anonymous and refusal.status in (401, 403):
            if failure.error_type is not MissingObjectError:
                failure.remedy = _IF_ANONYMOUS
                failure.max_attempts = 1
        elif self._credentials and (failure.kind == "credentials" or refusal.status == 401):
            # The Hub may call a dataset missing or gated when only the token has expired.
            failure.max_attempts, failure.immediate_retries = max(failure.max_attempts, 2), 1
            client.credentials.invalidate(self._credentials)
        elif self._credentials and failure.error_type is AccessError:
            client.credentials.invalidate(self._credentials)  # The user may now sign in as someone else.
        if failure.retry_after:
            client.obey_rate_limit(refusal.origin, failure)
        return failure

    async def _find_region_and_fail(self, refusal: statuses.Refusal, failure: AttemptFailure) -> None:
        region = await self._request.client.find_region(self._service)
        named = self._service.failure_for(refusal._replace(fields={**refusal.fields, "Region": region}))
        self._attempt.fail(named if named and named.detail else dataclasses.replace(failure, kind=None))
