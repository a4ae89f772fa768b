"""Any other store, through fsspec: local folders, mounts, gs://, az://, or a filesystem of the user's."""

from __future__ import annotations

import asyncio
import copy
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from s3stream.errors import MissingObjectError
from s3stream.process import PerProcess
from s3stream.stats import SharedCounters
from s3stream.store import drivers, replies
from s3stream.store.base import Listed, ObjectRef, Timed
from s3stream.store.failure import Failure
from s3stream.store.listing import MOST_LISTERS, Arrivals
from s3stream.store.options import S3Options
from s3stream.store.persisting import Persistence
from s3stream.store.pool import acquire_pool, with_live_pool
from s3stream.store.retry import RetryPlan, longest_attempt
from s3stream.store.threads import Threads

T = TypeVar("T")

_ANSWERED = "answered"


class _Session:
    """One process's calls to the driver. They block, so the event loop watches them from outside."""

    def __init__(self, filesystem: Any, options: S3Options, counters: SharedCounters) -> None:
        self.filesystem, self._counters = filesystem, counters
        counters.add("requests", 0)
        self.pool, self._threads = acquire_pool(), Threads()
        self._contacted = False
        gate = self.pool.gate(options.concurrency)
        self._persistence = Persistence(gate, options.retry_for, counters, self._has_contact)

    def submit(self, action: str, call: Callable[[], T], size: int | None = None) -> Future[T]:
        """Without a `size` it may take any time."""
        attempt = partial(self._attempt, call, size)
        return self.pool.submit(self, self._persistence.run, action, size or 0, attempt)

    def submit_many(self, actions: list[str], calls: list[Any], sizes: list[int]) -> list[Future[Any]]:
        jobs = [(a, n, partial(self._attempt, c, n)) for a, c, n in zip(actions, calls, sizes, strict=True)]
        return self.pool.submit_many(self, self._persistence.run, jobs)

    def close(self) -> None:
        self.pool.release(self, partial(asyncio.sleep, 0))
        self._threads.close()

    def _has_contact(self) -> bool:
        self._contacted = self._contacted or bool(self._counters.noted(_ANSWERED))
        return self._contacted

    async def _attempt(self, call: Callable[[], T], size: int | None, plan: RetryPlan) -> T:
        seconds = None if size is None else longest_attempt(plan, size)
        self._counters.add("requests")
        try:
            result = await asyncio.wait_for(asyncio.wrap_future(self._threads.submit(call)), seconds)
        except asyncio.TimeoutError:
            raise Failure(
                "it did not answer in time", "Check the store or the mount", signal="stalled"
            ) from None
        except Failure:
            raise
        except Exception as error:  # Each driver has errors of its own.
            raise drivers.failure_of(error) from None
        if not self._contacted:
            self._contacted = True
            self._counters.note(_ANSWERED)
        return result


class FsspecStore:
    def __init__(self, source: str, filesystem: Any, options: S3Options, counters: SharedCounters) -> None:
        self.address = self._source = source
        self._filesystem = drivers.filesystem_for(source) if filesystem is None else filesystem
        root: str = self._filesystem._strip_protocol(source)
        self._root = root if not root or root.endswith("/") else f"{root}/"
        self._options, self._counters, self._maker = options, counters, os.getpid()
        self._session: PerProcess[_Session] = PerProcess()

    def get(self, ref: ObjectRef) -> Future[bytes]:
        return self._submit(_read, ref)

    def get_many(self, refs: Sequence[ObjectRef]) -> list[Future[bytes]]:
        session = self._open()
        calls = [
            partial(_read, session.filesystem, self._root + ref.key, ref, self._counters) for ref in refs
        ]
        actions = [f"read {self._source}{ref.key}" for ref in refs]
        return session.submit_many(actions, calls, [ref.size for ref in refs])

    def timed_get(self, ref: ObjectRef) -> Future[Timed]:
        return self._submit(_timed_read, ref)

    def pages(self, enters: Callable[[str], bool] = bool) -> Iterator[list[Listed]]:
        session, waiting = self._open(), deque[str]()
        with Arrivals[str, list[Mapping[str, Any]]]() as arrivals:

            def ask(folder: str) -> None:
                call = partial(drivers.entries_in, session.filesystem, self._root + folder)
                arrivals.add(folder, session.submit(f"list {self._source}{folder}", call))

            ask("")
            for folder, reply in arrivals:
                page, above = [], (self._root + folder).lstrip("/")
                for info in [] if isinstance(reply.exception(), MissingObjectError) else reply.result():
                    path = info["name"].lstrip("/")
                    if not path.startswith(above) or not (name := path[len(above) :].rstrip("/")):
                        continue
                    if info["type"] == "directory":
                        page.append(Listed(f"{folder}{name}/", 0, "", False))
                        waiting.extend(filter(enters, [page[-1].key]))
                    elif info["type"] == "file":
                        page.append(Listed(folder + name, info["size"] or 0, drivers.version_of(info), False))
                while waiting and len(arrivals) < MOST_LISTERS:
                    ask(waiting.popleft())
                yield page

    def stat(self, key: str) -> ObjectRef:
        session = self._open()
        call = partial(_info, session.filesystem, self._root + key)
        info = session.submit(f"read {self._source}{key}", call, 0).result()
        return ObjectRef(key, info["size"] or 0, drivers.version_of(info))

    def download(self, key: str, path: Path) -> None:
        session = self._open()
        call = partial(session.filesystem.get_file, self._root + key, str(path))
        session.submit(f"read {self._source}{key}", call).result()

    def upload(self, path: Path, key: str) -> None:
        session = self._open()
        call = partial(session.filesystem.put_file, str(path), self._root + key)
        session.submit(f"write {self._source}{key}", call).result()

    def close(self) -> None:
        self._session.close()

    def _submit(self, read: Callable[[Any, str, ObjectRef, SharedCounters], T], ref: ObjectRef) -> Future[T]:
        session = self._open()
        call = partial(read, session.filesystem, self._root + ref.key, ref, self._counters)
        return session.submit(f"read {self._source}{ref.key}", call, ref.size)

    def _open(self) -> _Session:
        return with_live_pool(self._session, self._make_session)

    def _make_session(self) -> _Session:
        # A driver's connections do not survive a fork. A copy is made anew from its arguments.
        filesystem = self._filesystem if os.getpid() == self._maker else copy.copy(self._filesystem)
        return _Session(filesystem, self._options, self._counters)


def _read(filesystem: Any, path: str, ref: ObjectRef, counters: SharedCounters) -> bytes:
    replies.check_size(ref)
    body: bytes = filesystem.cat_file(path)
    if ref.etag or len(body) != ref.size:
        info = _info(filesystem, path)  # Afterwards, so that a change during the read shows too.
        version = drivers.version_of(info)
        replies.check_unchanged(
            ref, info["size"], version if drivers.are_comparable(ref.etag, version) else ""
        )
    if len(body) != ref.size:
        raise Failure(f"{len(body):,} bytes arrived instead of {ref.size:,}", "Check the store", at_once=1)
    counters.add("bytes", ref.size)
    return body


def _timed_read(filesystem: Any, path: str, ref: ObjectRef, counters: SharedCounters) -> Timed:
    started = time.perf_counter()
    body, seconds = _read(filesystem, path, ref, counters), time.perf_counter() - started
    return Timed(body, seconds, seconds)


def _info(filesystem: Any, path: str) -> Mapping[str, Any]:
    filesystem.invalidate_cache(path)
    info: Mapping[str, Any] = filesystem.info(path)
    return info
