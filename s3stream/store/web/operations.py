"""The requests that we send to a web service."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from s3stream.errors import ChangedObjectError, RefusedError
from s3stream.store.checks import INDEX_AGAIN, MAX_OBJECT_BYTES, check_complete, check_size_limit, clean_etag
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.response import HttpResponse
from s3stream.store.protocol import ObjectRef, TimedDownload
from s3stream.store.request import RequestAttempt
from s3stream.store.s3.responses import decompress, is_gzipped, range_text
from s3stream.store.web import responses
from s3stream.store.web.client import WebRequest, WebServiceClient

T = TypeVar("T")

_MAX_PAGE_BYTES = 32 << 20


class GetFileRequest(WebRequest[Any]):
    """Reads a file or a byte range of it, and checks that the file is the version in the index."""

    may_hedge = True
    _is_gzipped = False

    def __init__(self, client: WebServiceClient, ref: ObjectRef) -> None:
        super().__init__(client, ref.key, client.service.object_target(ref.key), ref.length)
        self._ref = ref
        if ref.byte_range:
            self.header_lines = f"range: bytes={range_text(ref.byte_range)}\r\n"

    def send(self, attempt: RequestAttempt) -> None:
        check_size_limit(self._ref)
        self.client.send(self, attempt)

    def check_headers(self, headers: Mapping[str, str], linked_etag: str) -> None:
        responses.check_extent(self._ref, headers)
        service, indexed = self.client.service, self._ref.etag
        if indexed and (found := linked_etag or service.etag_of(headers)) != indexed:
            old, new = service.version_in(clean_etag(indexed)), service.version_in(found)
            if old and new and old != new:
                cause = f"the object changed after indexing (its version was {old} and now is {new})"
                raise AttemptFailure(cause, INDEX_AGAIN, ChangedObjectError, max_attempts=1)

    def parse(self, response: HttpResponse, linked_etag: str) -> Any:
        body, headers = response.body(), response.headers
        check_complete(self._ref, body, responses.CHECK_NETWORK)
        self.client.counters.add("bytes", self.size)
        is_whole = self._ref.byte_range is None
        self._is_gzipped = is_whole and "content-encoding" in headers and is_gzipped(body, headers)
        return body

    def result(self, timeout: float | None = None) -> Any:
        result = super().result(timeout)
        if not self._is_gzipped:  # The reader's thread unpacks it, so that the event loop does no such work.
            return result
        is_timed = isinstance(result, TimedDownload)
        return result._replace(body=decompress(result.body)) if is_timed else decompress(result)


class TimedGetFileRequest(GetFileRequest):
    """A GET that is timed and never hedged. Its result is a `TimedDownload`."""

    may_hedge = False

    def send(self, attempt: RequestAttempt) -> None:
        self._sent_at = time.perf_counter()
        super().send(attempt)

    def check_headers(self, headers: Mapping[str, str], linked_etag: str) -> None:
        self._headers_at = time.perf_counter()
        super().check_headers(headers, linked_etag)

    def parse(self, response: HttpResponse, linked_etag: str) -> TimedDownload:
        seconds = (self._headers_at - self._sent_at, time.perf_counter() - self._sent_at)
        return TimedDownload(super().parse(response, linked_etag), *seconds)


class WebFileStatus(NamedTuple):
    """A file's current version. Its size is 0 if the server does not say."""

    ref: ObjectRef
    can_read_in_parts: bool


class WebFileStatusRequest(WebRequest[WebFileStatus]):
    """Finds a file's size and ETag with a GET that stops after the headers."""

    def __init__(self, client: WebServiceClient, key: str) -> None:
        super().__init__(client, key, client.service.object_target(key))
        self._key = key

    def parse(self, response: HttpResponse, linked_etag: str) -> WebFileStatus:
        headers = response.headers
        size, etag = responses.total_size(headers) or 0, linked_etag or self.client.service.etag_of(headers)
        has_ranges = self.client.service.has_ranges or headers.get("accept-ranges") == "bytes"
        return WebFileStatus(
            ObjectRef(self._key, size, etag), has_ranges and "content-encoding" not in headers
        )


class WholeFileRequest(WebRequest[tuple[bytes, Mapping[str, str]]]):
    """Reads the current version of a file whose size need not be known. It gives the body and the headers."""

    def __init__(self, client: WebServiceClient, key: str) -> None:
        super().__init__(client, key, client.service.object_target(key))
        self.max_body_bytes = MAX_OBJECT_BYTES

    def parse(self, response: HttpResponse, linked_etag: str) -> tuple[bytes, Mapping[str, str]]:
        if response.body_bytes > MAX_OBJECT_BYTES:
            cause = "it has more than 1 GiB, and the server does not send it in parts"
            raise AttemptFailure(cause, "Download it first", RefusedError, max_attempts=1)
        return response.body(), response.headers


class ApiRequest(WebRequest[T]):
    """Reads a page of a listing, or another answer of the service's API, and gives it to `parse_body`."""

    is_file, verb = False, "list"
    read_timeout_factor = 3  # A server needs far longer for a page than for an object.

    def __init__(
        self,
        client: WebServiceClient,
        folder: str,
        target: str,
        parse_body: Callable[[Mapping[str, str], bytes], T],
    ) -> None:
        super().__init__(client, folder, target)
        self._parse_body, self.max_body_bytes = parse_body, _MAX_PAGE_BYTES

    def parse(self, response: HttpResponse, linked_etag: str) -> T:
        body, headers = response.body(), response.headers
        try:
            return self._parse_body(headers, decompress(body) if is_gzipped(body, headers) else body)
        except (ValueError, LookupError, TypeError, AttributeError, SyntaxError):  # XML's is a SyntaxError.
            raise responses.unexpected("a reply that is not this service's") from None
