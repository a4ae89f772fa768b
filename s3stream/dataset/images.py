"""S3ImageDataset."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import get_worker_info

from s3stream.cache import Cache, resolve_budgets
from s3stream.cache.options import format_size
from s3stream.dataset import pairing, preview
from s3stream.dataset.bad_samples import BadSamples, check_policy
from s3stream.dataset.base_step import BaseStep
from s3stream.dataset.batched import Batched, valid_rows
from s3stream.dataset.channel import Channel
from s3stream.dataset.samples import Samples
from s3stream.dataset.targets import Targets, multi_hot_matrix
from s3stream.dataset.warming import Warmed
from s3stream.errors import S3StreamWarning, UsageError, printable
from s3stream.images import ImageDecoder
from s3stream.index import Index, schema
from s3stream.index.building.build import open_index
from s3stream.index.index import as_row
from s3stream.index.remote import Location
from s3stream.index.rows import Rows
from s3stream.reader import Decoding
from s3stream.stages import stage
from s3stream.stats import SharedCounters, Stats
from s3stream.store import S3Options, StoreFactory
from s3stream.transforms.crops import Crop

_LONE_READS_TO_WARN = 4


class S3ImageDataset(Batched):
    """ImageFolder for objects in S3. Items are `(image, target)`, and a batch is fetched at once.

    Args:
        index: An index's path or URL, an `Index`, or a prefix such as `s3://bucket/train/`, listed now.
        transform: Gets a PIL image, or what `decoder` returns. Our own crops skip the PIL image.
        target_transform: Gets the target.
        target: "label" (-1 where there is none), another column, "key", "row" or a pair's name. A list of
            those gives a tuple.
        transforms: Gets the image and the target together, and returns both. In place of the two above.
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
        filesystem: One of fsspec's, to serve the URLs of its protocol.
    """

    def __init__(
        self,
        index: Index | Location,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        target: str | Sequence[str] = "label",
        transforms: Callable[[Any, Any], tuple[Any, Any]] | None = None,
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
        filesystem: Any = None,
    ) -> None:
        hooks = {"transform": transform, "target_transform": target_transform, "decoder": decoder}
        for name, hook in (*hooks.items(), ("preprocess", preprocess), ("transforms", transforms)):
            if hook is not None and not callable(hook):
                raise UsageError(
                    f"{name} must be one callable, not a {type(hook).__name__}. Compose several."
                )
        check_policy(on_error, max_bad)
        if transforms is not None and (transform is not None or target_transform is not None):
            raise UsageError(
                "transforms takes the place of transform and target_transform. Call them from it."
            )
        self.transform = transform
        self.target_transform = target_transform
        self.transforms = transforms
        self._counters = counters = SharedCounters()
        base = BaseStep(
            ImageDecoder(mode, exif_transpose), decoder, short_side, preprocess, preprocess_key, counters
        )
        budgets, access = resolve_budgets(cache), StoreFactory(s3, filesystem)
        self._gpu_cache = cache if isinstance(cache, Cache) and cache.gpu else None
        if self._gpu_cache and not short_side:
            raise UsageError(
                "Cache(gpu=...) keeps shrunk pixels, and needs short_side. Pass, say, short_side=256."
            )
        pixels = base.pixel_form(budgets, transform) if budgets else None
        store_of = partial(access.store, counters=counters, since=time.time())
        self._index = open_index(index, access)
        self._targets = Targets(self._index, target)
        self._refuse_a_lone_crop()
        if doubt := pairing.slip(self._index, self._targets, transform, transforms):
            warnings.warn(doubt, S3StreamWarning, stacklevel=2)
        self._rows = Rows(self._index)
        self._bad = BadSamples(on_error, max_bad, len(self._index), counters)
        self._images = Channel(self._rows, base, store_of, budgets, pixels, counters)
        self._partners = {}
        for name in self._targets.pairs:
            rows = Rows(self._index, name)
            step = base.for_partners(rows.keys[0].as_py() if len(rows.keys) else "")
            pixels = step.pixel_form(budgets, None) if budgets else None
            self._partners[name] = Channel(rows, step, store_of, budgets, pixels, counters)
        self._channels = [self._images, *self._partners.values()]
        self._lone_reads = 0

    @property
    def index(self) -> Index:
        """The rows that it reads."""
        return self._index

    @property
    def root(self) -> str:
        """The source's URL, with a closing slash. Of several sources, the part that they share."""
        return self._rows.root

    @cached_property
    def classes(self) -> list[str]:
        """Names by label."""
        return self._index.classes

    @cached_property
    def class_to_idx(self) -> dict[str, int]:
        """Labels by name."""
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def targets(self) -> NDArray[np.int64]:
        """Every row's label. Read-only, as workers share it. Several labels give a row of 0 and 1."""
        return self._multi_hot if schema.has_several_labels(self._index.table.schema) else self._rows.labels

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
        self._refuse_a_lone_crop()
        # Chosen on each read, as `transform` is assignable.
        decoding, transform = self._images.steps(self.transform)
        row, (image, partners) = self._bad.read(row, partial(self._read, decoding))
        target = self._targets.of(row, partners)
        with stage("transform"):
            sample = (
                image if transform is None else transform(image),
                target if self.target_transform is None else self.target_transform(target),
            )
            return sample if self.transforms is None else self.transforms(*sample)

    def prefetch(self, rows: Iterable[SupportsIndex]) -> None:
        """Start fetching rows that this process will read soon, and return at once."""
        numbers = [as_row(row, len(self._rows.labels)) for row in rows]
        for channel in self._channels:
            channel.open_reader().prefetch(numbers)

    def preview(self, n: int = 16) -> Image.Image:
        """A contact sheet of `n` evenly spread samples, as the model gets them, with their targets."""
        if not isinstance(n, int) or not 1 <= n <= preview.MOST_SAMPLES or not len(self):
            raise UsageError(
                f"preview takes 1 to {preview.MOST_SAMPLES:,} samples of a dataset that has some, not {n!r}."
            )
        rows = np.linspace(0, len(self) - 1, min(n, len(self))).round().astype(int).tolist()
        are_labels = self._targets.names == ["label"] and self.target_transform is None
        with self._expecting(rows):
            return preview.contact_sheet((self[row] for row in rows), self.classes if are_labels else ())

    def warm(self, *, workers: int | None = None) -> Warmed:
        """Fill the cache now, with a progress bar. It skips what is there, and stops once it is full.

        `workers` is the number of processes: by default, one for each core.
        """
        if self._images.cache is None:
            raise UsageError(
                'warm() fills RAM and disk, and this dataset has neither. Give it a Cache with disk="100GB".'
            )
        totals = Counter[str]()
        for channel in self._channels:
            totals.update(vars(channel.warming(self._bad.note).run(workers)))
        return Warmed(**totals)

    def bad_keys(self) -> list[str]:
        """The keys, relative to the source, that any worker has found missing or undecodable."""
        return [self._index.key(row) for row in self._bad.rows()]

    def stats(self) -> Stats:
        """Counters over all workers."""
        return self._counters.stats()

    def close(self) -> None:
        """End this process's requests, connections, threads and hold on the cache. Reading reopens them."""
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> S3ImageDataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        labels = f"in {len(self.classes):,} classes" if self.classes else "unlabelled"
        lines = [f"{type(self).__name__}: {len(self):,} samples {labels}, from {printable(self.root)}"]
        lines += self._images.base.describe()
        if self._targets.names != ["label"]:
            lines.append(f"target: {printable(', '.join(self._targets.names))}")
        if self._images.cache:
            lines.append(f"cache: {self._images.cache.describe()}")
        if self._gpu_cache:
            lines.append(f"cache: pixels in {format_size(self._gpu_cache.gpu)} of each GPU")
        if self.transforms is not None:
            lines.append(f"transforms: {self.transforms!r}")
        if self.transform is not None:
            fused = self._images.base.fuses_with(self.transform)
            lines.append(f"transform{' (fused with decoding)' if fused else ''}: {self.transform!r}")
        if self.target_transform is not None:
            lines.append(f"target_transform: {self.target_transform!r}")
        return "\n".join(lines).replace("\n", "\n    ")

    @cached_property
    def _multi_hot(self) -> NDArray[np.int64]:
        return multi_hot_matrix(self._index)

    @contextlib.contextmanager
    def _expecting(self, indices: Sequence[SupportsIndex]) -> Iterator[None]:
        rows = valid_rows(indices, len(self._rows.labels))
        with contextlib.ExitStack() as stack:
            for channel in self._channels:
                stack.enter_context(channel.open_reader().batch(rows))
            yield

    def _read(self, decoding: Decoding, row: int) -> tuple[Any, dict[str, Any]]:
        for channel in self._partners.values():
            if not (reader := channel.open_reader()).expects(row):
                reader.prefetch([row])
        image = self._images.read(row, decoding)
        partners = {name: each.read(row, each.steps(None)[0]) for name, each in self._partners.items()}
        for name, partner in partners.items():
            if doubt := pairing.misfit(image, name, partner):
                self._counters.warn_once("misfit", printable(f"{self._rows.url(row)} {doubt}"))
        return image, {
            name: pairing.as_mask_for(self.transforms, name, each) for name, each in partners.items()
        }

    def _before_a_batch(self) -> None:
        if self._gpu_cache:
            self._counters.warn_once(
                "gpu", "Cache(gpu=...) is used only under s3stream.DataLoader, and this loader is another."
            )

    def _refuse_a_lone_crop(self) -> None:
        if self._targets.pairs and isinstance(self.transform, Crop):
            raise UsageError(
                "The crop in `transform` would move the image and not its partner. Crop both in `transforms`."
            )

    def _watch_for_serial_use(self, row: int) -> None:
        if get_worker_info() is None or self._images.open_reader().expects(row):
            return
        self._lone_reads += 1
        if self._lone_reads == _LONE_READS_TO_WARN:
            self._counters.warn_once(
                "serial",
                "A DataLoader worker reads this dataset one item at a time, and waits for S3 on each. Join "
                "datasets with `a + b`, an S3ImageDataset on the left. A wrapper, or a subclass that reads "
                "other rows than it is asked for, needs a `__getitems__` that first calls `prefetch(rows)`.",
            )
