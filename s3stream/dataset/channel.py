"""One object of each row, its image or a partner, on its way from the store or the cache."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from s3stream.cache import Cache, CacheSession, DatasetCache, PixelForm
from s3stream.dataset.base_step import BaseStep
from s3stream.dataset.warming import Warming
from s3stream.errors import DecodeError, UsageError, printable
from s3stream.index.addresses import Addresses
from s3stream.index.rows import Rows
from s3stream.process import PerProcess
from s3stream.reader import Decoding, Reader
from s3stream.stats import SharedCounters
from s3stream.store import Store


class Channel:
    def __init__(
        self,
        rows: Rows,
        base: BaseStep,
        store_of: Callable[[str], Store],
        budgets: Cache | None,
        pixels: PixelForm | None,
        counters: SharedCounters,
    ) -> None:
        self.rows, self.base = rows, base
        self._stores = {source: store_of(source) for source in rows.sources}
        self.reader: PerProcess[Reader] = PerProcess()
        self.cache: DatasetCache | None = None
        self._budgets, self._counters = budgets, counters
        self._use_cache(pixels)

    def keep_bytes_only(self) -> None:
        """A device decodes to other pixels than the cached ones, and a cache must not change a result."""
        if self._budgets and self._budgets.store == "pixels":
            raise UsageError('To decode on the device, the cache must keep bytes. Drop its store="pixels".')
        if (before := self.cache) and before.keeps_pixels:
            self.reader.close()
            self._use_cache(None)
            before.close()

    def steps(self, transform: Callable[[Any], Any] | None) -> tuple[Decoding, Callable[[Any], Any] | None]:
        """How to `read`, and what is then left of `transform`."""
        return self.base.then(transform, bool(self.cache and self.cache.keeps_pixels))

    def steps_for_a_device(self, sends_jpegs: bool) -> Decoding:
        return self.base.for_a_device(sends_jpegs, bool(self.cache and self.cache.keeps_pixels))

    def read(self, row: int, decoding: Decoding) -> Any:
        try:
            return self.open_reader().take(row, decoding)
        except DecodeError as error:
            problem = printable(f"Cannot decode {self.rows.url(row)}: {error}.")
            remedy = f"{self.base.remedy}, or delete it and index again."
            raise DecodeError(f"{problem} {remedy}") from error.__cause__

    def warming(self, on_bad: Callable[[int], object]) -> Warming:
        session = self.open_cache()
        assert self.cache and session
        session.flush()  # What earlier reads left in the queue would look cold.
        decoding = (
            Decoding(self.base, packing=self.base.packing) if self.cache.keeps_pixels else Decoding(len)
        )
        return Warming(len(self.rows.sizes), self._open_both, decoding, on_bad)

    def open_reader(self) -> Reader:
        return self.reader.get(self._make_reader)

    def open_cache(self) -> CacheSession | None:
        return self.cache.open(in_worker=get_worker_info() is not None) if self.cache else None

    def close(self) -> None:
        self.reader.close()
        if self.cache:
            self.cache.close()

    def _use_cache(self, pixels: PixelForm | None) -> None:
        if self._budgets:
            addresses = Addresses(self.rows, [store.address for store in self._stores.values()])
            self.cache = DatasetCache(self._budgets, addresses, pixels, self._counters)
            self.open_cache()

    def _make_reader(self) -> Reader:
        if get_worker_info() is not None:
            # A full collection in a forked worker writes to every object of torch's that it inherited,
            # which takes most of a second and copies their pages. Python's docs advise this against it.
            gc.freeze()
        return Reader(self.rows, self._stores, self.open_cache())

    def _open_both(self) -> tuple[Reader, CacheSession]:
        cache = self.open_cache()
        assert cache is not None
        return self.open_reader(), cache
