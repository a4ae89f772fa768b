"""The public dataset class."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import get_worker_info

from s3stream.cache import Cache, resolve_budgets
from s3stream.cache.options import format_size
from s3stream.dataset import preview
from s3stream.dataset.attributes import FixedArgument, UrlLabelList, derived_from
from s3stream.dataset.bad_samples import BadSamplePolicy, without_skipped
from s3stream.dataset.batch import read_batch
from s3stream.dataset.batched import BatchedDataset
from s3stream.dataset.canvas.canvas import Sample
from s3stream.dataset.canvas.cpu import SampleCanvas
from s3stream.dataset.column import Column
from s3stream.dataset.reader import SampleReader
from s3stream.dataset.spec import REDUCED_DECODE_ERROR, DecodeFunction, Decoding, ReadSpec
from s3stream.dataset.targets import partners, sizes
from s3stream.dataset.targets.layout import IMAGE, SampleLayout, Target
from s3stream.dataset.targets.lookup import TargetLookup, multi_hot_matrix
from s3stream.dataset.targets.objects import ObjectLookup
from s3stream.dataset.view import standard
from s3stream.dataset.warm import Warmed, warm_column
from s3stream.errors import S3StreamWarning, UsageError, printable
from s3stream.images import ImageDecoder
from s3stream.index import Index, schema
from s3stream.index.files.remote import Location
from s3stream.index.index import as_row
from s3stream.index.partners import rows_with
from s3stream.index.rows import ObjectLocations
from s3stream.indexing.build import open_index
from s3stream.process import ProcessLocal
from s3stream.reading.shelf import Shelf
from s3stream.stats import SharedCounters, Stats
from s3stream.store import S3Options, StoreFactory
from s3stream.transforms.alignment import check_alignment
from s3stream.transforms.multi_crop import crops_of

_SERIAL_READS_TO_WARN = 4
_SERIAL_WARNING = (
    "A DataLoader worker reads this dataset one item at a time, and waits for S3 on each. Join datasets with "
    "`a + b`, an S3ImageDataset on the left. A wrapper, or a subclass that reads other rows than it is asked "
    "for, needs a `__getitems__` that first calls `prefetch(rows)`."
)


class S3ImageDataset(BatchedDataset):
    """A map-style dataset like ImageFolder, for images in S3. An item is `(image, target)` by default.

    The objects of a batch are fetched at the same time, under torch's DataLoader as well as ours. Only the
    three transforms can be assigned later. To change another argument, make a new dataset from `index`.

    Args:
        index: An index's path or URL, an `Index`, or a prefix such as `s3://bucket/train/` to list now.
        transform: A function of a PIL image, or of what `decoder` returns. Of a torchvision `Compose`, we run
            the crops, resizes, flips and conversions ourselves, with the same result.
        target_transform: A function of the target.
        target: "label" (-1 where there is none), another column, "key", "row", a pair's name, or
            "objects" for detection. "original_size" is a tensor of the height and width before `short_side`,
            and "crop_offset" one of a `BucketCrop`'s top and left in the resized image. A list of these gives
            a tuple. None gives the image alone.
        sample: Makes each item a dict, as in `{"pixel_values": "image", "labels": "label"}`. The values are
            "image", or anything that `target` takes. With several, the transforms get a dict as the target.
        transforms: A function of the image and the target that returns both. It replaces the two above.
        masks: Add each object's mask to the target "objects". It needs the extra `masks`.
        boxes_upright: Whether the boxes were drawn on photos turned upright by EXIF, or on the stored pixels.
            By default YOLO's are upright, and the others only where the size that they state shows it.
        mode: "RGB", "L", "RGBA", or None to keep each image as it is stored.
        exif_transpose: Turn photos upright by their EXIF orientation, which ImageFolder does not do.
        value_range: The stored values that become 0 and 255 in an image of more than 8 bits, such as
            `(0, 4095)`. By default, the depth that the file declares sets them.
        short_side: Shrink each image until its shorter side has this many pixels, nearly as torchvision's
            `Resize` does. No image is enlarged. Large JPEGs are decoded at a reduced scale, and EXIF is
            dropped.
        preprocess: Your own deterministic step, which runs after `short_side` and before `transform`.
            The cache can keep PIL images, arrays, tensors, numbers and text, and containers of those.
        preprocess_key: The name under which the cache keeps the results of `preprocess` or `decoder`. An
            edit of their code is noticed. Change the name if a file or a library that they use changes.
        decoder: A function of an object's bytes, which replaces image decoding. It may run out of order.
            It also decodes partners that we cannot, or that are of the images' type and are no image files.
            A dict gives one for "image" or a pair's name.
            If it raises, the sample is bad. `ImportError`, `NameError` and `MemoryError` are passed on.
        cache: A `Cache`, or True to choose safe budgets from the free memory and disk space.
        on_error: What a missing or undecodable sample does. "replace" reads another in its place, and "skip"
            leaves it out of its batch. Both warn, after fetching an undecodable object a second time. A
            substitute is one of the rows being read. If a whole batch is skipped, torch's DataLoader raises.
        max_bad: The fraction of the rows being read that may be bad, before "replace" and "skip" raise an
            error too. It counts this dataset's workers, and not other ranks.
        class_depth, archives: As in `build_index`. They apply if `index` is a prefix to list.
        s3: The endpoint, the profile and other settings for S3.
        filesystem: An fsspec filesystem, which then serves the URLs of its protocol.
    """

    exif_transpose = FixedArgument()
    value_range = FixedArgument()
    short_side = FixedArgument()
    preprocess = FixedArgument(lambda value: value is None or callable(value))
    preprocess_key = FixedArgument()
    decoder = FixedArgument(lambda value: value is None or callable(value))
    loader = FixedArgument(callable, instead="decoder")  # This is ImageFolder's name for it.
    mode = FixedArgument(lambda value: value is None or (isinstance(value, str) and value in Image.MODES))
    target = FixedArgument(lambda value: isinstance(value, str | None) or _are_names(value))
    sample = FixedArgument(lambda value: isinstance(value, dict) and _are_names(list(value.values())))
    masks = FixedArgument(lambda value: isinstance(value, bool))
    boxes_upright = FixedArgument()
    cache = FixedArgument(lambda value: isinstance(value, Cache | bool | None))
    on_error = FixedArgument()
    max_bad = FixedArgument()
    class_depth = FixedArgument()
    archives = FixedArgument()
    s3 = FixedArgument(lambda value: isinstance(value, S3Options))
    filesystem = FixedArgument()

    def __init__(
        self,
        index: Index | Location,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        target: Target | None = "label",
        sample: Mapping[str, Target] | None = None,
        transforms: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        masks: bool = False,
        boxes_upright: bool | None = None,
        mode: str | None = "RGB",
        exif_transpose: bool = False,
        value_range: tuple[float, float] | None = None,
        short_side: int | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        preprocess_key: str | None = None,
        decoder: DecodeFunction | Mapping[str, DecodeFunction] | None = None,
        cache: Cache | bool | None = None,
        on_error: Literal["raise", "replace", "skip"] = "raise",
        max_bad: float = 0.01,
        class_depth: int | None = None,
        archives: str | Iterable[str] | None = None,
        s3: S3Options | None = None,
        filesystem: Any = None,
    ) -> None:
        layout = SampleLayout.of(target, sample)
        decoders = decoder if isinstance(decoder, Mapping) else None
        decode_image = decoder.get(IMAGE) if isinstance(decoder, Mapping) else decoder
        _check_callables(transform=transform, target_transform=target_transform, transforms=transforms)
        _check_callables(preprocess=preprocess, decoder=decode_image)
        _check_callables(**{f"decoder[{name!r}]": each for name, each in (decoders or {}).items()})
        _check_transforms(layout, transform, target_transform, transforms)
        self.transform = transform
        self.target_transform = target_transform
        self.transforms = transforms

        counters = SharedCounters()
        bad_samples = BadSamplePolicy(on_error, max_bad, counters)
        image_decoder = ImageDecoder(mode, exif_transpose, value_range, warn=counters.warn_once)
        decoding = Decoding(image_decoder, decode_image, short_side, preprocess, preprocess_key)
        budgets = resolve_budgets(cache)
        gpu_cache = cache if isinstance(cache, Cache) and cache.gpu else None
        if gpu_cache and not short_side:
            raise UsageError("Cache(gpu=...) keeps shrunk pixels, and needs short_side. Try short_side=256.")
        decodes_each_crop = any(crop.reduced_decode for crop in crops_of(transform))
        caches_pixels = budgets is not None and decoding.caches_pixels(budgets, decodes_each_crop)

        stores = StoreFactory(s3, filesystem)
        make_store = partial(stores.store, counters=counters, since=time.time())
        index = open_index(index, stores, class_depth=class_depth, archives=archives)
        index = rows_with(index, TargetLookup.names_in(layout))
        targets = TargetLookup(index, layout)
        partners.check_decoder_names(index, decoders or {})
        objects = None
        if targets.has_objects:
            objects = ObjectLookup(index, counters, short_side, exif_transpose, masks, boxes_upright)
            objects.check_masks()
            decoding = dataclasses.replace(decoding, has_boxes=True)
        elif masks or boxes_upright is not None:
            raise UsageError(
                'masks and boxes_upright go with target="objects", on an index built with --boxes.'
            )

        shelf = ProcessLocal[Shelf]()
        images = Column(ObjectLocations(index), decoding, make_store, budgets, caches_pixels, counters, shelf)
        columns = {}
        for name in targets.pairs:
            rows = ObjectLocations(index, name)
            of_partner = decoding.for_partner(name, rows.typical_key(), images.rows.typical_key(), decoders)
            keeps_results = budgets is not None and of_partner.caches_pixels(budgets)
            columns[name] = Column(rows, of_partner, make_store, budgets, keeps_results, counters, shelf)

        arguments: dict[str, object] = {
            "mode": mode,
            "exif_transpose": exif_transpose,
            "value_range": value_range,
            "short_side": short_side,
            "on_error": on_error,
            "max_bad": max_bad,
        }
        for name, value in arguments.items():
            vars(self).setdefault(name, value)
        self._reader = SampleReader(
            index, images, columns, targets, objects, bad_samples, counters, gpu_cache, stores
        )
        self.__read_spec__()  # It raises if the transform does not suit the targets.
        if self._reader.has_geometry:
            check_alignment(transform, target_transform)
        if warning := partners.usage_warning(index, targets, transforms):
            warnings.warn(warning, S3StreamWarning, stacklevel=2)

    @property
    def index(self) -> Index:
        """The index whose rows the dataset reads."""
        return self._reader.index

    @property
    def root(self) -> str:
        """The source's URL with a closing slash, or the folder that all the sources have in common."""
        return self._reader.images.rows.root

    @derived_from("index")
    def classes(self) -> list[str]:
        """The class names, in the order of their labels."""
        return self.index.classes

    @derived_from("classes")
    def class_to_idx(self) -> dict[str, int]:
        """The label of each class name."""
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def targets(self) -> NDArray[np.int64]:
        """Every row's label, read-only. With several labels for each image, it is a matrix of 0 and 1."""
        if schema.is_multilabel(self.index.table.schema):
            return self._multi_hot
        return self._reader.images.rows.labels

    @targets.setter
    def targets(self, _: object) -> None:
        raise UsageError("targets is read-only. To change labels, use target_transform or edit the index.")

    @property
    def samples(self) -> UrlLabelList:
        """The `(url, label)` pair of each row."""
        return UrlLabelList(self._reader.images.rows)

    @samples.setter
    def samples(self, _: object) -> None:
        raise UsageError("samples and imgs are read-only. To drop samples, use Subset or edit the index.")

    imgs = samples

    def __len__(self) -> int:
        return len(self._reader.index)

    @standard
    def __getitem__(self, index: SupportsIndex) -> Any:
        reader = self._reader
        sample = Sample(0, as_row(index, len(reader.index)))
        for _ in read_batch(self.__read_spec__(), reader, [sample], SampleCanvas()):
            pass
        if get_worker_info() and reader.images.open_reader().unannounced_reads == _SERIAL_READS_TO_WARN:
            reader.counters.warn_once("serial", _SERIAL_WARNING)
        if sample.error:
            raise sample.error
        return sample.item

    def __sample_reader__(self) -> SampleReader:
        """Return the dataset's `SampleReader`. A dunder name cannot clash with a subclass's attributes."""
        return self._reader

    def __read_spec__(self) -> ReadSpec:
        """Return the steps of a sample, with the transforms as they are now."""
        reader = self._reader
        spec = ReadSpec.of(self, reader.images.decoding, reader.targets.layout, reader.beside)
        partners.refuse_lone_crop(spec, reader, self.transform)
        if reader.images.caches_pixels and spec.crops and spec.crops[0].reduced_decode:
            raise UsageError(REDUCED_DECODE_ERROR)
        sizes.check(spec, reader)
        return spec

    @standard
    def prefetch(self, rows: Iterable[SupportsIndex]) -> None:
        """Start fetching rows that this process will read soon, and return at once."""
        reader = self._reader
        reader.current_rows = [as_row(row, len(reader.index)) for row in rows]
        reader.prefetch(reader.current_rows)

    def preview(self, n: int = 16) -> Image.Image:
        """Return a picture of `n` evenly spread samples, as the model gets them, with their targets."""
        if not isinstance(n, int) or not 1 <= n <= preview.MAX_SAMPLES or not len(self):
            raise UsageError(
                f"preview takes 1 to {preview.MAX_SAMPLES:,} samples of a dataset that has some, not {n!r}."
            )
        rows = np.linspace(0, len(self) - 1, min(n, len(self))).round().astype(int).tolist()
        split = self._reader.targets.layout.split
        with self._reader.batch(rows):
            classes = preview.label_names(self, self._reader)
            # One at a time, so that only their thumbnails are held.
            samples = (sample for row in rows for sample in without_skipped(self.__getitem__, [row]))
            return preview.contact_sheet(map(split, samples), classes)

    def warm(self, *, workers: int | None = None) -> Warmed:
        """Fill the cache now, with a progress bar. It skips what is cached, and stops once the cache is full.

        While a loader that decodes on the device exists, this caches the bytes that such a loader reads.

        Args:
            workers: The number of processes. The default is one for each core.
        """
        reader = self._reader.as_loaders_use_it()
        if reader.images.cache is None:
            raise UsageError(
                'warm() fills RAM and disk, and this dataset has neither. Give it a Cache with disk="100GB".'
            )
        totals = Counter[str]()
        for column in reader.columns:
            totals.update(vars(warm_column(column, workers, reader.bad_samples.record)))
        return Warmed(**totals)

    def bad_keys(self) -> list[str]:
        """Return the keys, relative to the source, that any worker has found missing or undecodable."""
        return [self.index.key(row) for row in self._reader.bad_samples.rows()]

    def stats(self) -> Stats:
        """Return the counts of requests, bytes and cache hits, added up over all workers."""
        return self._reader.counters.stats()

    def close(self) -> None:
        """End this process's requests, connections, threads and use of the cache. Reading reopens them."""
        self._reader.close()

    def __enter__(self) -> S3ImageDataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        reader = self._reader
        classes = preview.class_names(self, reader)
        labels = f"in {len(classes):,} classes" if classes else "unlabelled"
        lines = [f"{type(self).__name__}: {len(self):,} samples {labels}, from {printable(self.root)}"]
        lines += reader.images.decoding.describe()
        if reader.targets.names != ["label"]:
            lines.append(f"target: {printable(', '.join(reader.targets.names)) or None}")
        if cache := reader.as_loaders_use_it().images.cache:
            lines.append(f"cache: {cache.describe()}")
        if reader.gpu_cache:
            lines.append(f"cache: pixels in {format_size(reader.gpu_cache.gpu)} of each GPU")
        if self.transforms is not None:
            lines.append(f"transforms: {self.transforms!r}")
        if self.transform is not None:
            is_fused = len(crops_of(self.transform)) == 1 and not reader.images.decoding.runs_user_code
            lines.append(f"transform{' (fused with decoding)' if is_fused else ''}: {self.transform!r}")
        if self.target_transform is not None:
            lines.append(f"target_transform: {self.target_transform!r}")
        return "\n".join(lines).replace("\n", "\n    ")

    @derived_from("index")
    def _multi_hot(self) -> NDArray[np.int64]:
        return multi_hot_matrix(self.index)


def _check_callables(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise UsageError(
                f"{name} must be one callable, not a {type(function).__name__}. Compose several."
            )


def _check_transforms(
    layout: SampleLayout, transform: object, target_transform: object, transforms: object
) -> None:
    if transforms is not None and (transform is not None or target_transform is not None):
        raise UsageError("transforms takes the place of transform and target_transform. Call them from it.")
    if layout.target is None and (transforms is not None or target_transform is not None):
        raise UsageError("These items have no target, so only `transform` applies. Name a target.")


def _are_names(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(name, str) for name in value)
