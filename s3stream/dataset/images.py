"""S3ImageDataset."""

from __future__ import annotations

import contextlib
import gc
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from s3stream.cache import Cache, DatasetCache, Session, resolve
from s3stream.dataset.bad_samples import BadSamples, check_policy
from s3stream.dataset.base_step import BaseStep
from s3stream.dataset.batched import Batched, valid_rows
from s3stream.dataset.samples import Samples
from s3stream.dataset.warming import Warmed, Warming
from s3stream.errors import DecodeError, S3StreamWarning, UsageError, printable
from s3stream.images import ImageDecoder
from s3stream.index import Index, build_index
from s3stream.index.addresses import Addresses
from s3stream.index.index import Rows, as_row
from s3stream.process import PerProcess
from s3stream.reader import Decoding, Reader
from s3stream.stats import Ledger, Stats
from s3stream.store import S3Options, S3Store, as_folder

_LONE_READS_TO_WARN = 4


class S3ImageDataset(Batched):
    """ImageFolder for objects in S3. Items are `(image, label)`, and a batch is fetched at once.

    Args:
        index: An index file, an `Index`, or a prefix such as `s3://bucket/train/`, which is listed now.
        transform: Gets a PIL image, or what `decoder` returns. Our own crops skip the PIL image.
        target_transform: Gets the label, which is -1 where there is none.
        mode: "RGB", "L", "RGBA", or None to keep each image as it is stored.
        exif_transpose: Turn photos upright by their EXIF orientation. ImageFolder does not.
        short_side: Shrink each image until its shorter side has this many pixels. None is enlarged.
        preprocess: Your own deterministic step, after `short_side` and before `transform`.
        preprocess_key: The name under which the cache keeps its results. Change it with the code.
        decoder: Takes an object's bytes, in place of image decoding. It may run out of order.
        cache: A `Cache`, or True to choose safe budgets from what is free.
        on_error: "replace" swaps a missing or undecodable sample for another, with a warning.
        max_bad: The fraction of bad samples beyond which "replace" raises all the same.
        s3: The endpoint, the profile and so on.
    """

    def __init__(
        self,
        index: Index | str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        *,
        mode: str | None = "RGB",
        exif_transpose: bool = False,
        short_side: int | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        preprocess_key: str | None = None,
        decoder: Callable[[bytes], Any] | None = None,
        cache: Cache | bool | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        max_bad: float = 0.01,
        s3: S3Options | None = None,
    ) -> None:
        hooks = {"transform": transform, "target_transform": target_transform, "decoder": decoder}
        for name, hook in (*hooks.items(), ("preprocess", preprocess)):
            if hook is not None and not callable(hook):
                raise UsageError(
                    f"{name} must be one callable, not a {type(hook).__name__}. Compose several."
                )
        check_policy(on_error, max_bad)
        self.transform = transform
        self.target_transform = target_transform
        self._ledger = Ledger()
        images = ImageDecoder(mode, exif_transpose)
        self._base = BaseStep(images, decoder, short_side, preprocess, preprocess_key, self._ledger)
        budgets = resolve(cache)
        pixels = self._base.pixel_form(budgets, transform) if budgets else None
        started = time.time()
        if isinstance(index, str) and index.lower().startswith("s3://"):
            if not index.endswith(("/", ".parquet")):
                raise UsageError(
                    f"To list the prefix {printable(as_folder(index)[:-1])}, end it with a slash."
                )
            index = build_index(index, s3=s3) if index.endswith("/") else index
        self._index = index if isinstance(index, Index) else Index.open(index)
        self._rows = Rows(self._index)
        self._bad = BadSamples(on_error, max_bad, len(self._index), self._ledger)
        self._stores = {source: S3Store(source, s3, self._ledger, started) for source in self._rows.sources}
        self._reader: PerProcess[Reader] = PerProcess()
        self._lone_reads = 0
        self._cache = None
        if budgets:
            addresses = Addresses(self._rows, [store.address for store in self._stores.values()])
            self._cache = DatasetCache(budgets, addresses, pixels, self._ledger)
            self._open_cache()

    @property
    def index(self) -> Index:
        return self._index

    @property
    def root(self) -> str:
        """The source's URL, with a closing slash. Of several sources, the part that they share."""
        return self._rows.root

    @cached_property
    def classes(self) -> list[str]:
        return self._index.classes

    @cached_property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def targets(self) -> NDArray[np.int64]:
        """Every row's label. Read-only, as workers share it."""
        return self._rows.labels

    @targets.setter
    def targets(self, _: object) -> None:
        raise UsageError("targets is read-only. To change labels, use target_transform or edit the index.")

    @property
    def samples(self) -> Samples:
        """`(url, label)` for each row."""
        return Samples(self._rows)

    @samples.setter
    def samples(self, _: object) -> None:
        raise UsageError("samples and imgs are read-only. To drop samples, use Subset or edit the index.")

    imgs = samples

    def __len__(self) -> int:
        return len(self._rows.labels)

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, Any]:
        row = as_row(index, len(self._rows.labels))
        self._watch_for_serial_use(row)
        # Chosen on each read, as `transform` is assignable.
        decoding, transform = self._base.then(self.transform, bool(self._cache and self._cache.keeps_pixels))
        row, image = self._bad.read(row, partial(self._read, decoding))
        label = int(self._rows.labels[row])
        return (
            image if transform is None else transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def prefetch(self, rows: Iterable[SupportsIndex]) -> None:
        """Start fetching rows that this process will read soon, and return at once."""
        self._open_reader().prefetch([as_row(row, len(self._rows.labels)) for row in rows])

    def warm(self, *, workers: int | None = None) -> Warmed:
        """Fill the cache now, with a progress bar. It skips what is there, and stops once it is full.

        `workers` is the number of processes: by default, one for each core.
        """
        if self._cache is None:
            raise UsageError(
                'warm() fills the cache, and this dataset has none. Pass cache=Cache(disk="100GB").'
            )
        self._open_cache()
        decoding = (
            Decoding(self._base, packing=self._base.packing) if self._cache.keeps_pixels else Decoding(len)
        )
        return Warming(len(self), self._open_for_warming, decoding, self._bad.note).run(workers)

    def bad_keys(self) -> list[str]:
        """The keys, relative to the source, that any worker has found missing or undecodable."""
        return [self._index.key(row) for row in self._bad.rows()]

    def stats(self) -> Stats:
        """Counters over all workers."""
        return self._ledger.stats()

    def close(self) -> None:
        """End this process's requests, connections, threads and hold on the cache. Reading reopens them."""
        self._reader.close()
        if self._cache:
            self._cache.close()

    def __enter__(self) -> S3ImageDataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        labels = f"in {len(self.classes):,} classes" if self.classes else "unlabelled"
        lines = [f"{type(self).__name__}: {len(self):,} samples {labels}, from {printable(self.root)}"]
        lines += self._base.describe()
        if self._cache:
            lines.append(f"cache: {self._cache.describe()}")
        if self.transform is not None:
            fused = self._base.fuses_with(self.transform)
            lines.append(f"transform{' (fused with decoding)' if fused else ''}: {self.transform!r}")
        if self.target_transform is not None:
            lines.append(f"target_transform: {self.target_transform!r}")
        return "\n".join(lines).replace("\n", "\n    ")

    def _expecting(self, indices: Sequence[SupportsIndex]) -> contextlib.AbstractContextManager[object]:
        return self._open_reader().batch(valid_rows(indices, len(self._rows.labels)))

    def _read(self, decoding: Decoding, row: int) -> Any:
        try:
            return self._open_reader().take(row, decoding)
        except DecodeError as error:
            problem = printable(f"Cannot decode {self._rows.url(row)}: {error}.")
            remedy = f"{self._base.remedy}, or delete it and index again."
            raise DecodeError(f"{problem} {remedy}") from error.__cause__

    def _open_reader(self) -> Reader:
        return self._reader.get(self._make_reader)

    def _make_reader(self) -> Reader:
        if get_worker_info() is not None:
            # A full collection in a forked worker writes to every object of torch's that it inherited,
            # which takes most of a second and copies their pages. Python's docs advise this against it.
            gc.freeze()
        return Reader(self._rows, self._stores, self._open_cache())

    def _open_cache(self) -> Session | None:
        return self._cache.open(in_worker=get_worker_info() is not None) if self._cache else None

    def _open_for_warming(self) -> tuple[Reader, Session]:
        cache = self._open_cache()
        assert cache is not None
        return self._open_reader(), cache

    def _watch_for_serial_use(self, row: int) -> None:
        if get_worker_info() is None or self._open_reader().expects(row):
            return
        self._lone_reads += 1
        if self._lone_reads == _LONE_READS_TO_WARN and self._ledger.note("serial"):
            warnings.warn(
                "A DataLoader worker reads this dataset one item at a time, and waits for S3 on each. Join "
                "datasets with `a + b`, an S3ImageDataset on the left. A wrapper, or a subclass that reads "
                "other rows than it is asked for, needs a `__getitems__` that first calls `prefetch(rows)`.",
                S3StreamWarning,
                stacklevel=3,
            )
