"""One process's client for one bucket. It runs on the event loop."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from s3stream.errors import MissingObjectError
from s3stream.stats import SharedCounters
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.pool import ConnectionPool
from s3stream.store.http.response import HttpResponse, NotHttpError
from s3stream.store.options import S3Options
from s3stream.store.request import RequestAttempt, StoreRequest
from s3stream.store.retry import FIRST_CONTACT_SECONDS
from s3stream.store.s3 import responses
from s3stream.store.s3.credentials import CredentialChain, credentials_timeout
from s3stream.store.s3.region import RegionLookup
from s3stream.store.s3.route import BucketEndpoint, find_route
from s3stream.store.s3.signers import FastSigV4Signer, SdkSigner, SignedRequest
from s3stream.store.s3.status import BucketReachability

T = TypeVar("T")


class S3AttemptSender:
    """Signs and sends attempts, and corrects the region, the clock and the credentials from S3's errors."""

    first_contact_timeout = FIRST_CONTACT_SECONDS

    def __init__(self, status: BucketReachability, options: S3Options, counters: SharedCounters) -> None:
        self._status, self.options, self.counters = status, options, counters
        self.route = status.route()
        self._credentials = CredentialChain(options.profile, self.route.region)
        needs_sdk = self.route.needs_sdk_signing and not options.anonymous
        self._signer = (SdkSigner if needs_sdk else FastSigV4Signer)(options, self._credentials)
        self._pools: dict[str, ConnectionPool] = {}
        self._clock_offset = 0.0
        self._has_answered = False
        self._recorded_route: BucketEndpoint | None = None
        self.region_lookup = RegionLookup()
        self.accept_encoding = "identity"
        """The encoding in which the server last seemed to send objects as they are stored."""
        self.asks_restore_status = False
        """It is set once a listing has shown archived objects, because other servers refuse the header."""
        self.probe: RequestAttempt | None = None
        """A request outside the retrier, which finds out whether a silent server is alive."""

    def send(self, request: "S3Request[Any]", attempt: RequestAttempt) -> None:
        if signed := self._signer.try_sign(request, self.route, self._clock_offset):
            self._send_signed(request, attempt, self.route, signed)
        else:
            attempt.run(self._sign_and_send(request, attempt, self.route))

    def record_answer(self) -> None:
        """Record for the job's other processes that the bucket has answered, and at which endpoint."""
        if self._recorded_route is not self.route:
            self._has_answered, self._recorded_route = True, self.route
            self._status.record_answer(self.route)

    def has_answered(self) -> bool:
        self._has_answered = self._has_answered or self._status.has_answered()
        return self._has_answered

    def adjust_to(self, failure: AttemptFailure) -> None:
        if failure.kind == "credentials":
            self._credentials.invalidate()
        elif failure.kind == "clock":
            with contextlib.suppress(ValueError):  # Without a usable date, the retries simply run out.
                self._clock_offset = parsedate_to_datetime(failure.detail).timestamp() - time.time()
        elif failure.kind == "region" and failure.detail != self.route.region:
            self.route = find_route(self.route.bucket, self.options, failure.detail)
        elif failure.error_type is MissingObjectError:
            self.record_answer()

    def timeout_failure(self) -> AttemptFailure:
        if self._credentials.is_blocking_requests:
            return credentials_timeout()
        return AttemptFailure(f"{self.route.origin} did not answer in time", kind="timeout")

    async def close(self) -> None:
        self._credentials.close()
        if self.probe:
            self.probe.cancel()
        while self._pools:
            self._pools.popitem()[1].release()
        await self._signer.close()

    async def _sign_and_send(
        self, request: "S3Request[Any]", attempt: RequestAttempt, route: BucketEndpoint
    ) -> None:
        signed = await self._signer.sign(request, route, self._clock_offset)
        if not attempt.is_done:  # The SDK can swallow a cancellation.
            self._send_signed(request, attempt, route, signed)

    def _send_signed(
        self, request: "S3Request[Any]", attempt: RequestAttempt, route: BucketEndpoint, signed: SignedRequest
    ) -> None:
        if (pool := self._pools.get(signed.origin)) is None:
            pool = self._pools[signed.origin] = ConnectionPool.acquire(signed.origin, route.ca_bundle)
        self.counters.add("requests")
        pool.get(
            signed.target,
            signed.header_lines + request.unsigned_header_lines,
            attempt,
            _S3ResponseHandler(request, attempt, route, signed, pool),
            request.accept_encoding,
        )


class S3Request(StoreRequest[T]):
    """A GET of the object `key`, or of a page of the listing if `key` is empty."""

    query: Mapping[str, str] = {}
    unsigned_header_lines = ""
    accept_encoding = "identity"
    asks_restore_status = False
    read_timeout_factor = 1

    def __init__(self, client: S3AttemptSender, key: str, size: int = 0) -> None:
        super().__init__(size)
        self.client, self.key, self.max_body_bytes = client, key, size

    def describe(self) -> str:
        return f"read s3://{self.client.route.bucket}/{self.key}"

    def send(self, attempt: RequestAttempt) -> None:
        self.client.send(self, attempt)

    def check_headers(self, headers: Mapping[str, str]) -> None:
        """Check the headers of a successful response, before the rest of its body is read."""

    def on_refusal(self, failure: AttemptFailure) -> AttemptFailure:
        """Return the failure to report for an error response. A request may change itself for the retry."""
        return failure

    @abstractmethod
    def parse(self, headers: Mapping[str, str], body: bytes) -> T:
        """Return the request's result from a successful response, or raise an `AttemptFailure`."""


class _S3ResponseHandler:
    """Turns the HTTP response to one attempt into its result or its `AttemptFailure`."""

    def __init__(
        self,
        request: S3Request[Any],
        attempt: RequestAttempt,
        route: BucketEndpoint,
        signed: SignedRequest,
        pool: ConnectionPool,
    ) -> None:
        self._request, self._attempt = request, attempt
        self._route, self._signed, self._pool = route, signed, pool
        self.read_timeout = request.policy.read_timeout * request.read_timeout_factor
        self.max_body_bytes: int | None = request.max_body_bytes

    def on_headers(self, headers: Mapping[str, str]) -> None:
        self._request.check_headers(headers)

    def on_response(self, response: HttpResponse) -> None:
        request = self._request
        if response.is_success:
            self._attempt.succeed(request.parse(response.headers, response.body()))
            return
        fields = responses.error_fields(response.body())
        if "Message" in fields:
            fields["Message"] = self._signed.redact(fields["Message"])
        if responses.is_redirect_without_region(response.headers, fields):
            self._attempt.run(self._find_region_and_fail(response, fields))
        else:
            self._fail(response, fields)

    async def _find_region_and_fail(self, response: HttpResponse, fields: Mapping[str, str]) -> None:
        region = await self._request.client.region_lookup.find(self._route)
        self._fail(response, {**fields, "Region": region})

    def _fail(self, response: HttpResponse, fields: Mapping[str, str]) -> None:
        request = self._request
        failure = responses.failure_for(
            response.status, response.headers, fields, self._route, bool(request.key)
        )
        if request.client.options.anonymous and fields.get("Code") == "AccessDenied":
            failure.remedy = "Unless it is public, drop --no-sign-request or anonymous=True"
        self._attempt.fail(request.on_refusal(failure))

    def on_error(self, error: Exception) -> None:
        if isinstance(error, NotHttpError):
            error = responses.not_s3(self._route, "its reply is not HTTP")
        elif isinstance(error, OSError):
            error = self._pool.failure_for(error)
        self._attempt.fail(error)
