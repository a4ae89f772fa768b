"""The web store: blocking calls and futures in front of a service's client on the event loop."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

from s3stream.errors import MissingObjectError, UnreachableError, printable
from s3stream.process import ProcessLocal
from s3stream.stats import SharedCounters
from s3stream.store.completion import MAX_LISTERS, CompletedFutureQueue
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.tls import load_certificates
from s3stream.store.protocol import ListedObject, ObjectRef, TimedDownload
from s3stream.store.retrier import Retrier, live_retrier
from s3stream.store.s3.responses import decompress, is_gzipped
from s3stream.store.web.client import WebServiceClient
from s3stream.store.web.operations import (
    ApiRequest,
    GetFileRequest,
    TimedGetFileRequest,
    WebFileStatus,
    WebFileStatusRequest,
    WholeFileRequest,
)
from s3stream.store.web.service import FolderListingPage, WebService
from s3stream.store.web.web_address import ca_bundle

T = TypeVar("T")

_PART_BYTES, _PARTS_IN_FLIGHT = 16 << 20, 8
_UPLOAD_ATTEMPTS = 4


class WebStore:
    """The objects under one source at a web service. Creating the store sends no request.

    Failures are retried for long only if the service has answered after the time `since` (by default, now).
    """

    def __init__(self, service: WebService, counters: SharedCounters, since: float | None = None) -> None:
        self.service, self._counters, self._since = service, counters, since or time.time()
        # An az:// URL need not name its account, and a gs:// URL may mean an emulator.
        self.address = f"{service.endpoint.origin}{service.endpoint.target} {service.source}"
        self._retrier: ProcessLocal[Retrier[WebServiceClient]] = ProcessLocal()
        if service.endpoint.origin.startswith("https:"):
            with contextlib.suppress(OSError):  # The first request reports it.
                load_certificates(ca_bundle())  # Forked workers then inherit them.

    def cache_address(self, etag: str | None) -> str:
        return self.service.cache_address() if etag else self.address

    def get(self, ref: ObjectRef) -> Future[bytes]:
        return self.get_many([ref])[0]

    def get_many(self, refs: Sequence[ObjectRef]) -> list[Future[bytes]]:
        retrier = self._open()
        return retrier.submit_many([GetFileRequest(retrier.client, ref) for ref in refs])

    def timed_get(self, ref: ObjectRef) -> Future[TimedDownload]:
        retrier = self._open()
        return retrier.submit(TimedGetFileRequest(retrier.client, ref))

    def ask(self, target: str, parse: Callable[[Mapping[str, str], bytes], T], folder: str = "") -> Future[T]:
        """Start a request to the service's API. `parse` turns its headers and body into the result."""
        retrier = self._open()
        return retrier.submit(ApiRequest(retrier.client, folder, target, parse))

    def pages(self, enters: Callable[[str], bool] = bool) -> Iterator[list[ListedObject]]:
        """Walk through the folders, several at a time. One folder's pages come one after another."""
        service, seen = self.service, set[str]()
        waiting = deque([("", service.listing_target(""))])
        with contextlib.closing(CompletedFutureQueue[str, FolderListingPage]()) as requests:

            def start_waiting() -> None:
                while waiting and len(requests) < MAX_LISTERS:
                    folder, target = waiting.popleft()
                    requests.add(folder, self.ask(target, partial(service.parse_listing, folder), folder))

            start_waiting()
            for folder, future in requests:
                if not seen and isinstance(future.exception(), MissingObjectError):
                    return  # There is no such folder. On any later page, this would lose objects in silence.
                objects, subfolders, next_target = future.result()
                if next_target:
                    if next_target in seen:
                        problem = f"Cannot list {service.source}: the server repeats a page without end."
                        raise UnreachableError(printable(problem))
                    seen.add(next_target)
                    waiting.appendleft((folder, next_target))
                subfolders = [name for name in subfolders if name not in seen]  # Pages can repeat one.
                seen.update(subfolders)
                waiting.extend((name, service.listing_target(name)) for name in subfolders if enters(name))
                start_waiting()
                yield objects + [ListedObject(name, 0, "", False) for name in subfolders]

    def stat(self, key: str) -> ObjectRef:
        return self._status(key).ref

    def download(self, key: str, path: Path) -> None:
        ref, can_read_in_parts = self._status(key)
        with open(path, "wb") as file:
            if not can_read_in_parts or ref.size <= _PART_BYTES:
                retrier = self._open()
                body, headers = retrier.submit(WholeFileRequest(retrier.client, key)).result()
                file.write(decompress(body) if is_gzipped(body, headers) else body)
                return
            starts = range(0, ref.size, _PART_BYTES)
            parts = [ref._replace(byte_range=(start, min(_PART_BYTES, ref.size - start))) for start in starts]
            for first in range(0, len(parts), _PARTS_IN_FLIGHT):
                for part in self.get_many(parts[first : first + _PARTS_IN_FLIGHT]):
                    file.write(part.result())

    def upload(self, path: Path, key: str) -> None:
        credentials, started = self._open().client.credentials, time.monotonic()
        for attempt in range(1, _UPLOAD_ATTEMPTS + 1):
            try:
                self.service.upload(path, key, credentials.future().result())
                return
            except AttemptFailure as failure:
                if attempt >= min(failure.max_attempts, _UPLOAD_ATTEMPTS):
                    action = f"write {self.service.source}{key}"
                    raise failure.to_error(action, attempt, time.monotonic() - started) from None
            time.sleep(0.25 * 2**attempt)

    def close(self) -> None:
        self._retrier.close()

    def _status(self, key: str) -> WebFileStatus:
        retrier = self._open()
        return retrier.submit(WebFileStatusRequest(retrier.client, key)).result()

    def _open(self) -> Retrier[WebServiceClient]:
        return live_retrier(self._retrier, self._make_retrier)

    def _make_retrier(self) -> Retrier[WebServiceClient]:
        client = WebServiceClient(self.service, self._counters, self._since)
        return Retrier(client, self.service.options, self._counters)
