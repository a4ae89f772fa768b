"""The one interface through which the loader and the profiling code see a dataset."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from s3stream.dataset import nesting
from s3stream.dataset.bad_samples import AllSamplesSkipped, without_skipped
from s3stream.dataset.block_indices import indices_to_plan, warn_of_scattered_rows
from s3stream.dataset.forms import BatchAssembler, BatchForm, BatchReadContext, ImagesAndTargets
from s3stream.dataset.image_dataset import S3ImageDataset
from s3stream.dataset.routing import DatasetRowsInBatch, announce, route
from s3stream.dataset.sample_reader import SampleReader, reader_of
from s3stream.reading import ObjectReader
from s3stream.stats import Stats

_OUR_GETITEM = S3ImageDataset.__getitem__


class SampleSource:
    """Reads batches from any map-style dataset. Any `S3ImageDataset` inside it is fetched concurrently.

    It identifies wrappers by `id()`, so it cannot be sent to another process.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.nested_datasets = nesting.nested_datasets(dataset)
        self.s3_datasets = [item for item in self.nested_datasets if reader_of(item)]
        self.readers: list[SampleReader] = [item.__sample_reader__() for item in self.s3_datasets]
        self.has_custom_getitems = nesting.has_custom_getitems(dataset)
        self.has_members = any(reader.has_members for reader in self.readers)
        self.target_names = {name for reader in self.readers for name in reader.targets.names}
        self._wrappers = nesting.guess_wrappers(dataset)
        self._runs_only_our_code = all(map(is_plain_s3_dataset, nesting.leaf_datasets(dataset)))
        self._in_use = dict.fromkeys(self.readers)
        """The datasets' own readers, and any others that a form has brought."""

    def __len__(self) -> int:
        return len(self.dataset)

    def digest(self) -> str:
        """Return a hash of which sample each index gives, to check that a saved state fits the dataset."""
        return nesting.digest(self.dataset)

    def stats(self) -> Stats:
        """Return the counters of all our datasets, added up. Datasets that share counters count once."""
        parts = [counters.stats() for counters in {reader.counters for reader in self.readers}]
        return Stats(
            *(sum(getattr(part, field.name) for part in parts) for field in dataclasses.fields(Stats))
        )

    @property
    def seconds_waited(self) -> float:
        """How long this process has waited for the store with nothing to decode."""
        return sum(reader.seconds_waited for reader in self._object_readers())

    def plan(self, indices: Sequence[Any], form: BatchForm, *, read_ahead: bool = False) -> None:
        """Say which indices this process will read soon, so that neighbours in an archive share a GET."""
        for group in self._to_fetch(route(self.dataset, indices, self._wrappers), form):
            if group.reader and type(group.dataset).prefetch is S3ImageDataset.prefetch:
                group.reader.plan(group.rows, read_ahead=read_ahead)

    def prefetch(self, indices: Sequence[Any], form: BatchForm) -> set[tuple[int, int]]:
        """Start fetching a later batch. Return the requested rows as a set of `(id(dataset), row)` pairs."""
        for later in indices_to_plan(indices):
            self.plan(later, form, read_ahead=True)
        requested: set[tuple[int, int]] = set()
        for group in self._to_fetch(route(self.dataset, indices, self._wrappers), form):
            if group.reader and type(group.dataset).prefetch is S3ImageDataset.prefetch:
                group.reader.prefetch(group.rows, group.partner_rows)
            else:
                group.dataset.prefetch(group.rows)
            requested.update((id(group.dataset), row) for row in group.rows)
        return requested

    def read(self, request: BatchReadContext, form: BatchForm) -> ImagesAndTargets | list[Any]:
        """Return one batch as `ImagesAndTargets` if `form` can write it so, or else as a list of samples."""
        groups = route(self.dataset, request.indices, self._wrappers)
        is_direct = (
            self._runs_only_our_code
            and 0 < sum(len(group.rows) for group in groups) == len(request.indices)
            and all(is_plain_s3_dataset(group.dataset) for group in groups)  # A `Subset` can be changed.
        )
        to_fetch = self._to_fetch(groups, form)
        warn_of_scattered_rows(to_fetch)
        with announce(to_fetch):
            if is_direct and (assembler := form.new_assembler(groups, request)):
                counts = [
                    _write_group(assembler, *pair, request) for pair in zip(groups, to_fetch, strict=True)
                ]
                return assembler.finish() if any(counts) else AllSamplesSkipped()
            return self._read_samples(request)

    def cancel_requests(self, *, awaited_too: bool = False) -> None:
        for reader in self._object_readers():
            reader.cancel_requests(awaited_too=awaited_too)

    def close_connections(self) -> None:
        for reader in self.readers:
            for column in (*reader.columns, (reader.bytes_only_in_use() or reader).images):
                column.reader.close()

    def _read_samples(self, request: BatchReadContext) -> list[Any]:
        """Read the items in order through the dataset's own methods, so that the user's code runs."""
        if self.has_custom_getitems and request.is_batched:
            if request.seeds:
                request.seed_generators(request.seeds[0])
            return self.dataset.__getitems__(request.indices)  # type: ignore[no-any-return]

        def read(index: Any, seed: int) -> Any:
            request.raise_if_cancelled()
            request.seed_generators(seed)
            return self.dataset[index]

        unannounced = self._unannounced_reads()
        samples = without_skipped(read, request.indices, request.seeds)
        if self._wrappers and self._unannounced_reads() - unannounced > len(samples) / 2:
            self._wrappers = {}  # The guess was wrong: a wrapper reads other rows than it is asked for.
            self.cancel_requests()
        return samples

    def _to_fetch(self, groups: list[DatasetRowsInBatch], form: BatchForm) -> list[DatasetRowsInBatch]:
        groups = [form.rows_to_fetch(group) for group in groups]
        self._in_use |= {group.reader: None for group in groups if group.reader}
        return groups

    def _unannounced_reads(self) -> int:
        return sum(reader.unannounced_reads for reader in self._object_readers())

    def _object_readers(self) -> list[ObjectReader]:
        columns = [column for reader in list(self._in_use) for column in reader.columns]
        return [reader for column in columns if (reader := column.reader.peek())]


def is_plain_s3_dataset(dataset: object) -> bool:
    """Return whether `dataset` is an `S3ImageDataset` whose ways of reading items no subclass replaces."""
    return getattr(type(dataset), "__getitem__", None) is _OUR_GETITEM and not nesting.has_custom_getitems(
        dataset
    )


def _write_group(
    assembler: BatchAssembler,
    group: DatasetRowsInBatch,
    fetched: DatasetRowsInBatch,
    request: BatchReadContext,
) -> int:
    """Write one dataset's samples into the batch as their images arrive. Return how many were not skipped."""
    assert fetched.reader is not None
    write = assembler.start(group)

    def write_sample(number: int) -> None:
        request.raise_if_cancelled()
        write(group.positions[number], group.rows[number])

    return len(without_skipped(write_sample, fetched.reader.images.open_reader().as_completed(group.rows)))
