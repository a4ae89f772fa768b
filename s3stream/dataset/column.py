"""One object for each row of a dataset, with the stores, the cache and the reader that deliver it."""

import gc
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch.utils.data import get_worker_info

from s3stream.cache import Cache, CachedPixelSpec, CacheSession, DatasetCache
from s3stream.dataset.preprocessor import Preprocessor
from s3stream.errors import DecodeError, UsageError, printable
from s3stream.index.addresses import RowCacheIdentities
from s3stream.index.rows import ObjectLocations
from s3stream.process import ProcessLocal, exit_with_parent
from s3stream.reading import DecodeSteps, ObjectReader
from s3stream.stats import SharedCounters
from s3stream.store import ObjectStore


class DatasetFileSource:
    """Reads one file per row of a dataset, with its own cache: the image, or a paired file such as a mask."""

    def __init__(
        self,
        rows: ObjectLocations,
        preprocessor: Preprocessor,
        make_store: Callable[[str], ObjectStore],
        budgets: Cache | None,
        pixel_form: CachedPixelSpec | None,
        counters: SharedCounters,
    ) -> None:
        self.rows, self.preprocessor, self.caches_pixels = rows, preprocessor, pixel_form is not None
        self.reader: ProcessLocal[ObjectReader] = ProcessLocal()
        self.cache: DatasetCache | None = None
        self._make_store, self._budgets, self._counters = make_store, budgets, counters
        self._stores = {source: make_store(source) for source in rows.sources}
        if budgets and (prefixes := self._cache_prefixes()) is not None:
            self.cache = DatasetCache(budgets, RowCacheIdentities(rows, prefixes), pixel_form, counters)
            self.open_cache()

    @cached_property
    def can_cache_all_bytes(self) -> bool:
        """Whether the cache keeps files as they are, and has room for all of them."""
        if not self.cache or not (budgets := self._budgets) or budgets.store == "pixels":
            return False
        return budgets.ram + budgets.disk >= int(self.rows.sizes.sum())

    def caching_bytes(self) -> "DatasetFileSource":
        """Return a `DatasetFileSource` for the same files that caches their bytes, never decoded pixels."""
        if self._budgets and self._budgets.store == "pixels":
            raise UsageError('To decode on the device, the cache must keep bytes. Remove its store="pixels".')
        budgets = self.cache.budgets if self.cache else self._budgets
        return DatasetFileSource(
            self.rows, self.preprocessor, self._make_store, budgets, None, self._counters
        )

    def read(self, plan: DecodeSteps, row: int) -> Any:
        try:
            return self.open_reader().read(plan, row)
        except DecodeError as error:
            problem = printable(f"Cannot decode {self.rows.url(row)}: {error}.")
            has_decoder = self.preprocessor.custom_decoder is not None
            remedy = "Fix the decoder or the object" if has_decoder else "Fix it (or pass a `decoder`)"
            raise DecodeError(f"{problem} {remedy}, or delete it and index again.") from error.__cause__

    def open_reader(self) -> ObjectReader:
        return self.reader.get(self._make_reader)

    def open_cache(self) -> CacheSession | None:
        return self.cache.open(in_worker=get_worker_info() is not None) if self.cache else None

    def close(self) -> None:
        self.reader.close()
        if self.cache:
            self.cache.close()

    def _cache_prefixes(self) -> list[str] | None:
        """Return the cache's prefix for each source. Warn and return None if a source has no safe one."""
        prefixes = []
        for (source, store), etag in zip(self._stores.items(), self.rows.typical_etags(), strict=True):
            if (prefix := store.cache_address(etag)) is None:
                message = (
                    f"Nothing is cached, because the files in {source} have no ETags, and their filesystem "
                    "could be mistaken for another. If it reads a tar or a zip, index that file itself."
                )
                self._counters.warn_once("unidentified", printable(message))
                return None
            prefixes.append(prefix)
        return prefixes

    def _make_reader(self) -> ObjectReader:
        if get_worker_info() is not None:
            # A full collection in a forked worker writes to every object of torch's that it inherited,
            # which takes most of a second and copies their pages. Python's docs advise this remedy.
            gc.freeze()
            exit_with_parent()
        return ObjectReader(self.rows, self._stores, self.open_cache())
