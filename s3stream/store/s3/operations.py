"""The requests that we send to S3."""

import asyncio
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from s3stream.errors import AccessError, MissingObjectError, RefusedError
from s3stream.store.checks import check_complete, check_size_limit, clean_etag
from s3stream.store.failure import CHECK_NETWORK, AttemptFailure
from s3stream.store.protocol import ObjectRef, TimedDownload
from s3stream.store.request import RequestAttempt
from s3stream.store.s3 import responses
from s3stream.store.s3.client import S3AttemptSender, S3Request
from s3stream.store.s3.pages import ListingPage, parse_page

_MAX_PAGE_BYTES = 32 << 20
_PROBE_AFTER_SECONDS, _PROBE_KEY = 3.0, "s3stream-probe"


class GetObjectRequest(S3Request[Any]):
    """Reads an object or a byte range of it, and checks that the object is the version in the index."""

    may_hedge = True
    _is_gzipped = False
    _own_encoding = ""

    def __init__(self, client: S3AttemptSender, prefix: str, ref: ObjectRef) -> None:
        super().__init__(client, prefix + ref.key, ref.length)
        self._ref = ref
        if ref.byte_range:
            self.unsigned_header_lines = f"range: bytes={responses.range_text(ref.byte_range)}\r\n"

    def send(self, attempt: RequestAttempt) -> None:
        check_size_limit(self._ref)
        self.accept_encoding = self._own_encoding or self.client.accept_encoding
        self.client.send(self, attempt)

    def check_headers(self, headers: Mapping[str, str]) -> None:
        try:
            responses.check_version(self._ref, headers, self.client.route)
        except AttemptFailure as failure:
            if not responses.may_be_transcoded(self._ref, headers):
                raise
            self._switch_encoding(headers)
            attempts = max(failure.max_attempts, 2)
            raise dataclasses.replace(failure, max_attempts=attempts, immediate_retries=1) from None
        self.client.record_answer()

    def parse(self, headers: Mapping[str, str], body: bytes) -> Any:
        if len(body) != self.size and "transfer-encoding" in headers:
            self._switch_encoding(headers)
        check_complete(self._ref, body, CHECK_NETWORK)
        is_whole = self._ref.byte_range is None  # An ETag and an encoding both describe the whole object.
        if is_whole and self.client.options.verify_md5:
            responses.check_md5(body, headers, self.client.route)
        self.client.counters.add("bytes", self.size)
        self._is_gzipped = is_whole and "content-encoding" in headers and responses.is_gzipped(body, headers)
        return body

    def result(self, timeout: float | None = None) -> Any:
        # Unpacking is left until the object is read, so that only packed bytes count as being in flight.
        result = super().result(timeout)
        if not self._is_gzipped:
            return result
        if isinstance(result, TimedDownload):
            return result._replace(body=responses.decompress(result.body))
        return responses.decompress(result)

    def _switch_encoding(self, headers: Mapping[str, str]) -> None:
        """Accept the other encoding next time, to get the bytes as they are stored.

        Google and R2 unpack a gzipped object unless gzip is accepted. Proxies may pack a plain one if it is.
        """
        is_packed = "gzip" in headers.get("content-encoding", "").lower()
        self._own_encoding = self.client.accept_encoding = "identity" if is_packed else "gzip"


class TimedGetObjectRequest(GetObjectRequest):
    """A GET that is timed, and never duplicated (hedged) when slow. Its result is a `TimedDownload`."""

    may_hedge = False

    def send(self, attempt: RequestAttempt) -> None:
        self._started = time.perf_counter()
        super().send(attempt)

    def check_headers(self, headers: Mapping[str, str]) -> None:
        super().check_headers(headers)
        self._first_byte = time.perf_counter() - self._started

    def parse(self, headers: Mapping[str, str], body: bytes) -> TimedDownload:
        return TimedDownload(
            super().parse(headers, body), self._first_byte, time.perf_counter() - self._started
        )


class StatObjectRequest(S3Request[tuple[int, str]]):
    """Finds an object's size and ETag with a GET that stops early, since a refused HEAD does not say why."""

    def parse(self, headers: Mapping[str, str], body: bytes) -> tuple[int, str]:
        self.client.record_answer()
        return int(headers.get("content-length", 0)), clean_etag(headers.get("etag", ""))


class ListObjectsRequest(S3Request[ListingPage]):
    """Reads one page of a listing, from a continuation token or else from after a key."""

    read_timeout_factor = 3  # A server needs far longer for a page than for an object.
    _is_restore_status_refused = False

    def __init__(self, client: S3AttemptSender, prefix: str, token: str | None, after: str | None) -> None:
        super().__init__(client, key="")
        self._prefix, self.max_body_bytes = prefix, _MAX_PAGE_BYTES
        self.query = query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
        if token:
            query["continuation-token"] = token
        if after:
            query["start-after"] = prefix + after

    def describe(self) -> str:
        return f"list s3://{self.client.route.bucket}/{self._prefix}"

    def send(self, attempt: RequestAttempt) -> None:
        self.asks_restore_status = self.client.asks_restore_status and not self._is_restore_status_refused
        if not self.client.has_answered():
            asyncio.get_running_loop().call_later(_PROBE_AFTER_SECONDS, self._probe, attempt)
        self.client.send(self, attempt)

    def on_refusal(self, failure: AttemptFailure) -> AttemptFailure:
        if not (self.asks_restore_status and failure.error_type is RefusedError):
            return failure
        self._is_restore_status_refused = True
        return AttemptFailure("the server does not tell which objects are restored", immediate_retries=1)

    def parse(self, headers: Mapping[str, str], body: bytes) -> ListingPage:
        page = parse_page(body, self._prefix, self.client.route)
        self.client.record_answer()
        has_asked = self.asks_restore_status or self._is_restore_status_refused
        if not has_asked and any(listed.archived for listed in page.objects):
            self.client.asks_restore_status = True
            raise AttemptFailure("the page does not tell which objects are restored", immediate_retries=1)
        return page

    def _probe(self, attempt: RequestAttempt) -> None:
        """Ask for an object while the first page is late, to tell a slow listing from a dead endpoint.

        S3 may take minutes for a page, as among many delete markers, but it answers this at once.
        """
        client = self.client
        if attempt.is_done or client.has_answered() or (client.probe and not client.probe.is_done):
            return

        def on_end(_: RequestAttempt, result: object, error: BaseException | None) -> None:
            if isinstance(error, AttemptFailure) and error.error_type in (MissingObjectError, AccessError):
                client.record_answer()

        request = StatObjectRequest(client, self._prefix + _PROBE_KEY)
        request.policy, client.probe = self.policy, RequestAttempt(request, on_end)
        try:
            request.send(client.probe)
        except AttemptFailure as failure:
            client.probe.fail(failure)
