"""The public class `Records`."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import torch

from s3stream.dataset.batch import read_batch
from s3stream.dataset.batched import BatchedDataset
from s3stream.dataset.canvas.canvas import Sample
from s3stream.dataset.canvas.cpu import SampleCanvas
from s3stream.dataset.dataset import S3ImageDataset
from s3stream.dataset.records import sources
from s3stream.dataset.records.collation import Record
from s3stream.dataset.records.reader import RecordReader
from s3stream.dataset.records.table import RecordTable
from s3stream.dataset.substitutes import Substitutes, note_as_read
from s3stream.dataset.view import DatasetView, standard
from s3stream.errors import BadSampleError, MissingObjectError, S3StreamWarning, UsageError, printable
from s3stream.generators import preserved_generators
from s3stream.index import Index
from s3stream.index.index import as_row
from s3stream.index.schema import IntArray
from s3stream.indexing.summary import abbreviate_list


class Records(BatchedDataset):
    """A map-style dataset with an item for each row of a table, such as a conversation or a clip.

    An item is the row as a dict, with a list of transformed images in `column`. A field that a row lacks is
    None. In a batch, every field has one entry for each item: as a tensor if they stack, and else as a list.

    The cache, `on_error` and the stores are those of `images`. A record with a bad image is bad as a whole,
    so it is replaced by another record or skipped, and `max_bad` counts records.

    Args:
        images: The images. Its `transform` is applied to each, and its target is not used.
        table: A JSON or JSON Lines file, Parquet files (a name, a pattern or a folder), a DataFrame, or a
            list of dicts. It is held in memory, but for any images in it.
        column: The column that names none, one or several keys of `images`. In Parquet files that `images`
            was indexed from, it can hold the images themselves.
        stack: Make one tensor of a record's images, and give them all the same random draws, as for a clip.
    """

    def __init__(
        self, images: S3ImageDataset, table: Any, column: str = "images", stack: bool = False
    ) -> None:
        view = DatasetView(images)
        if view.reader is None or not view.is_plain:
            raise UsageError(
                f"Records reads its images from a plain S3ImageDataset, not from a {type(images).__name__}. "
                "Put your own steps in its transform, or in a subclass of Records."
            )
        if not isinstance(column, str):
            raise UsageError(f"column must be one column's name, not {column!r}.")
        records = sources.read_table(table, column, images.index, view.reader.stores)
        image_rows = sources.image_rows(records, images.index)
        _report_missing(records, image_rows, images.index, view.reader.bad_samples.raises)
        self._images = images
        self._records = RecordReader(view.reader, records, image_rows, column, bool(stack))

    @property
    def images(self) -> S3ImageDataset:
        """The dataset that reads the images. It has `stats`, `bad_keys`, `warm` and `close`."""
        return self._images

    def __len__(self) -> int:
        return self._records.length

    @standard
    def __getitem__(self, index: SupportsIndex) -> Any:
        record = as_row(index, self._records.length)
        images = self._read_images(record)
        if isinstance(images, BadSampleError):
            substitutes = Substitutes(self._records, record)
            while isinstance(images, BadSampleError):
                if (other := substitutes.after(record, images)) is None:
                    raise images
                record = other
                images = self._read_images(record)
            self._records.counters.add("replaced")
        note_as_read(self._records, [record])
        item = Record(self._records.rows.row(record))
        item[self._records.column] = _stacked(images, record) if self._records.stacks else images
        return item

    @standard
    def prefetch(self, rows: Iterable[SupportsIndex]) -> None:
        """Start fetching the images of records that this process will read soon, and return at once."""
        self._records.current_rows = [as_row(row, self._records.length) for row in rows]
        self._records.prefetch(self._records.current_rows)

    def __record_reader__(self) -> RecordReader:
        return self._records

    def __repr__(self) -> str:
        fields = printable(abbreviate_list(self._records.rows.fields, 12))
        title = f"{type(self).__name__}: {len(self):,} rows of {fields}"
        return f"{title}\n{self._records.column}: {self._images!r}".replace("\n", "\n    ")

    def _read_images(self, record: int) -> list[Any] | BadSampleError:
        rows = self._records.images_of(record)
        if -1 in rows:
            name = self._records.missing_name(record)
            return MissingObjectError(printable(f"Record {record} names {name!r}, which the index lacks."))
        reader = self._records.images
        spec = self._images.__read_spec__()
        if self._records.stacks and rows:
            spec = reader.with_bucket(spec, rows[:1])
        seeders = spec.find_seeders() if self._records.stacks else []
        seeds = torch.randint(2**31, (len(seeders),), device="cpu").tolist() if seeders else []
        images = []
        with reader.together(rows):
            for number, row in enumerate(rows, 1):
                sample = Sample(0, row)
                for seeder, seed in zip(seeders, seeds, strict=True):
                    seeder(seed)
                is_drawn_again = self._records.stacks and number < len(rows)
                with preserved_generators() if is_drawn_again else contextlib.nullcontext():
                    for _ in read_batch(spec, reader, [sample], SampleCanvas(), applies_on_error=False):
                        pass
                if sample.error:
                    reader.bad_samples.record(row)
                    return sample.error
                if sample.image is None and spec.transforms is not None:
                    raise UsageError("For Records, `transforms` must return the image and the target.")
                images.append(sample.image)
        return images


def _stacked(images: list[Any], record: int) -> torch.Tensor:
    if not images:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if not all(isinstance(image, torch.Tensor) for image in images):
        raise UsageError(
            f"stack=True needs tensors, and an image is a {type(images[0]).__name__}. Give the dataset of "
            "images a transform that returns one, such as s3stream.transforms.CenterCrop(224)."
        )
    if len(shapes := {tuple(image.shape) for image in images}) > 1:
        raise UsageError(
            f"stack=True needs images of one shape, but record {record} has "
            f"{' and '.join(map(str, shapes))}. Crop them to one size."
        )
    return torch.stack(images)


def _report_missing(table: RecordTable, image_rows: IntArray, index: Index, raises: bool) -> None:
    if not len(missing := np.flatnonzero(image_rows < 0)):
        return
    examples = abbreviate_list(table.names.take(missing[:100]).unique().to_pylist(), 3)
    if len(missing) == len(image_rows):
        keys = abbreviate_list([index.key(row) for row in range(min(len(index), 2))])
        raise UsageError(
            printable(
                f"The index has none of the table's images, such as {examples}. Its keys are like {keys}. "
            )
            + "Index the folder that the names start from, or the Parquet files that hold the images."
        )
    records = np.unique(np.searchsorted(np.cumsum(table.counts), missing, side="right"))
    outcome = (
        'Reading one raises, unless on_error is "replace" or "skip".'
        if raises
        else "They follow on_error, up to max_bad."
    )
    message = (
        f"{len(records):,} of {len(table.counts):,} records name an image that the index lacks: {examples}."
    )
    warnings.warn(f"{printable(message)} {outcome}", S3StreamWarning, stacklevel=3)
