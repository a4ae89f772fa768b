"""The part of an `S3ImageDataset` that reads: its columns, its targets and its policy for bad samples."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from s3stream.cache import Cache
from s3stream.dataset.bad_samples import BadSamplePolicy
from s3stream.dataset.column import DatasetFileSource
from s3stream.dataset.outdated_pixels import ImageFileSource
from s3stream.dataset.pairs import size_mismatch, unshrunk_mask
from s3stream.dataset.targets import TargetLookup
from s3stream.errors import printable
from s3stream.images.short_side import possible_shapes, shape_at_short_side, shape_of, shrink_partner
from s3stream.reading import ObjectReader
from s3stream.stats import SharedCounters

_bytes_only_readers: "weakref.WeakValueDictionary[int, SampleReader]" = weakref.WeakValueDictionary()
"""The readers that loaders currently use for decoding on a device, by the `id` of their originals."""


@dataclass(eq=False)
class SampleReader:
    """Reads the image and the partner files of each row of one index. It applies no transform.

    Every sample is read through `read`, whatever the loader and whatever the form of the batch.
    """

    images: DatasetFileSource
    partners: dict[str, DatasetFileSource]
    targets: TargetLookup
    bad_samples: BadSamplePolicy
    counters: SharedCounters
    gpu_cache: Cache | None
    original: "SampleReader | None" = None
    """The reader of which this is a bytes-only copy. Holding it keeps its `id` from being reused."""

    @property
    def columns(self) -> list[DatasetFileSource]:
        return [self.images, *self.partners.values()]

    def read(self, row: int, read_image: Callable[[int], Any]) -> tuple[int, tuple[Any, dict[str, Any]]]:
        """Return `(row, (image, paired_files))`. The returned row differs if a bad one was replaced."""
        return self.bad_samples.read(row, partial(self._read_objects, read_image))

    @property
    def has_members(self) -> bool:
        return self.images.rows.member_columns is not None

    def plan(self, rows: list[int], *, read_ahead: bool = False) -> None:
        """Say which rows will be read soon, so that their files share GETs where they are neighbours."""
        if self.has_members:
            ObjectReader.plan([column.open_reader() for column in self.columns], rows, read_ahead=read_ahead)

    def prefetch(self, rows: list[int]) -> None:
        if self.partners:
            self.plan(rows)
        for column in self.columns:
            column.open_reader().prefetch(rows)

    @contextlib.contextmanager
    def batch(self, rows: list[int]) -> Iterator[None]:
        """Request the files of `rows` on entering a `with` block, and cancel the unread ones on exit."""
        if self.partners:
            self.plan(rows)
        with contextlib.ExitStack() as stack:
            for column in self.columns:
                stack.enter_context(column.open_reader().batch(rows))
            yield

    def bytes_only(self) -> "SampleReader":
        """Return a reader that ignores cached pixels and caches bytes. It lives as long as it is held.

        A device's decoder gives slightly different pixels, and a cache must never change a result.
        """
        if not self.images.caches_pixels:
            return self
        if (reader := self.bytes_only_in_use()) is None:
            reader = copy.copy(self)
            reader.images, reader.original = self.images.caching_bytes(), self
            _bytes_only_readers[id(self)] = reader
        return reader

    def bytes_only_in_use(self) -> "SampleReader | None":
        return _bytes_only_readers.get(id(self))

    def close(self) -> None:
        if reader := self.bytes_only_in_use():
            reader.images.close()
        for column in self.columns:
            column.close()

    def _read_objects(self, read_image: Callable[[int], Any], row: int) -> tuple[Any, dict[str, Any]]:
        for column in self.partners.values():
            if not (reader := column.open_reader()).expects(row):
                self.plan([row])
                reader.prefetch([row])
        short_side = self.images.preprocessor.short_side
        if short_side and any(column.preprocessor.custom_decoder for column in self.partners.values()):
            image, partners = self._read_and_shrink_partners(row, short_side)
        else:
            image, partners = read_image(row), self._read_partners(row)
        for name, partner in partners.items():
            self._warn_of_misfit(row, size_mismatch(image, name, partner))
        return image, partners

    def _warn_of_misfit(self, row: int, problem: str) -> None:
        if problem:
            self.counters.warn_once("misfit", printable(f"{self.images.rows.url(row)} {problem}"))

    def _read_partners(self, row: int) -> dict[str, Any]:
        return {
            name: column.read(column.preprocessor.sample_plan(column.caches_pixels), row)
            for name, column in self.partners.items()
        }

    def _read_and_shrink_partners(self, row: int, short_side: int) -> tuple[Any, dict[str, Any]]:
        """Read a row whose partners are not all image files, and shrink those that have the image's shape."""
        images = self.images
        plan = images.preprocessor.sample_plan(images.caches_pixels)
        assert plan.finish is not None
        decoded, partners = images.read(plan._replace(finish=None), row), self._read_partners(row)
        shapes = [shape for partner in partners.values() for shape in possible_shapes(partner)]
        # An old cache entry lacks the image's full shape, which matters only if a partner may have it.
        if decoded.full_shape is None and any(
            images.preprocessor.runs_user_code
            or shape_at_short_side(*shape, short_side) == shape_of(decoded.value)
            for shape in shapes
        ):
            assert isinstance(images, ImageFileSource)
            decoded = images.read(plan._replace(finish=None), row, needs_full_shape=True)
        for name, column in self.partners.items():
            if column.preprocessor.custom_decoder:
                self._warn_of_misfit(row, unshrunk_mask(decoded.full_shape, name, partners[name]))
                partners[name] = shrink_partner(partners[name], short_side, decoded.full_shape)
        return plan.finish(decoded), partners


def reader_of(dataset: object) -> SampleReader | None:
    """Return the `SampleReader` of an `S3ImageDataset`, or None for any other dataset."""
    # The type is asked, because a wrapper may forward attributes to a dataset whose rows are not its own.
    method = getattr(type(dataset), "__sample_reader__", None)
    return None if method is None else method(dataset)
