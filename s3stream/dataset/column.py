"""One file for each row of a dataset, with the stores, the cache and the reader that deliver it."""

import gc
import os
from collections.abc import Callable, Generator, Sequence
from functools import cached_property

from torch.utils.data import get_worker_info

from s3stream.cache import Allocator, Cache, CacheSession, DatasetCache
from s3stream.dataset.decoding import ColumnDecoder, UserCode, Wanted
from s3stream.dataset.spec import Decoding
from s3stream.errors import BadSampleError, DecodeError, UsageError, printable
from s3stream.index.addresses import RowCacheIdentities
from s3stream.index.rows import ObjectLocations
from s3stream.process import ProcessLocal, exit_with_parent, keep_freed_memory
from s3stream.reading import ObjectReader
from s3stream.reading.reader import Run
from s3stream.reading.shelf import Shelf
from s3stream.reading.shelf_folder import ShelfFolder
from s3stream.stats import SharedCounters
from s3stream.store import ObjectStore

_NO_CODE = bytes(16)


class Column:
    """Reads one file for each row, through a cache of its own: the image, or a partner such as a mask."""

    def __init__(
        self,
        rows: ObjectLocations,
        decoding: Decoding,
        make_store: Callable[[str], ObjectStore],
        budgets: Cache | None,
        caches_pixels: bool,
        counters: SharedCounters,
        shelf: ProcessLocal[Shelf],
    ) -> None:
        self.rows = rows
        self.decoding = decoding
        self.caches_pixels = caches_pixels
        self.reader: ProcessLocal[ObjectReader] = ProcessLocal()
        self.cache: DatasetCache | None = None
        self._make_store = make_store
        self._budgets = budgets
        self._counters = counters
        self._shelf = shelf
        self._stores = {source: make_store(source) for source in rows.sources}
        self._user_code = UserCode(decoding) if caches_pixels and decoding.runs_user_code else None
        if budgets and (prefixes := self._cache_prefixes()) is not None:
            code = self._user_code.digest if self._user_code else ""
            form = decoding.pixel_form(code) if caches_pixels else None
            self.cache = DatasetCache(budgets, RowCacheIdentities(rows, prefixes), form, counters)
            self.open_cache()

    @cached_property
    def can_cache_all_bytes(self) -> bool:
        """Whether the cache keeps files as they are, and has room for all of them."""
        budgets = self._budgets
        if not self.cache or not budgets or budgets.store == "pixels":
            return False
        return budgets.ram + budgets.disk >= int(self.rows.sizes.sum())

    def caching_bytes(self) -> "Column":
        """Return a column of the same files that caches their bytes, and never decoded pixels."""
        if self._budgets and self._budgets.store == "pixels":
            raise UsageError('To decode on the device, the cache must keep bytes. Remove its store="pixels".')
        budgets = self.cache.budgets if self.cache else self._budgets
        return Column(self.rows, self.decoding, self._make_store, budgets, False, self._counters, self._shelf)

    def without_cache(self) -> "Column":
        """Return a column of the same files that reads them from the store. Close it after use."""
        return Column(self.rows, self.decoding, self._make_store, None, False, self._counters, self._shelf)

    def read(
        self,
        rows: Sequence[int],
        wanted: Wanted = Wanted.IMAGE,
        allocate: Allocator | None = None,
        *,
        is_extra: bool = False,
    ) -> Generator[Run, None, None]:
        """Yield the `Decoded` files of `rows` as `ObjectReader.read` does."""
        code = _NO_CODE if self.caches_pixels else None
        if self._user_code:
            self._user_code.before_use()
            code = bytes.fromhex(self._user_code.digest)
        decoder = ColumnDecoder(self.decoding, wanted, code, self._counters)
        yield from self.open_reader().read(rows, decoder, allocate, is_extra=is_extra)
        if self._user_code:
            self._user_code.after_use()

    def explain(self, row: int, error: BadSampleError) -> BadSampleError:
        """Return `error` with the file's name and a remedy, which a decoder does not know."""
        if not isinstance(error, DecodeError):
            return error
        problem = printable(f"Cannot decode {self.rows.url(row)}: {error}.")
        remedy = "Fix the decoder or the object" if self.decoding.decoder else "Fix it (or pass a `decoder`)"
        explained = DecodeError(f"{problem} {remedy}, or take its sample out of your data.")
        explained.__cause__ = error.__cause__
        return explained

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
            keep_freed_memory()
        shelf = self._shelf.get(self._make_shelf) if self.rows.member_columns else None
        return ObjectReader(self.rows, self._stores, self.open_cache(), shelf)

    def _make_shelf(self) -> Shelf:
        worker = get_worker_info()
        if worker is None or worker.num_workers == 1:
            return Shelf()
        # torch gives the workers of one loader consecutive seeds.
        loader = f"{os.getppid()}-{worker.seed - worker.id}"
        return Shelf(ShelfFolder(self._counters.bulk_folder(), loader), worker.num_workers)
