"""Finding the images in a Parquet file, and reading its other columns."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from s3stream.errors import printable
from s3stream.index.members import checksum_of
from s3stream.index.schema import PLAIN, ROW_GROUP, check_row_count, is_list
from s3stream.indexing.archives.contents import ArchiveContents, ScanOptions, archive_error, damaged_error
from s3stream.indexing.archives.parquet_footer import ParquetColumn, describe_columns, listed_name
from s3stream.indexing.archives.parquet_values import ValueLocator
from s3stream.indexing.columns.image_headers import UNKNOWN_SIZE, read_size
from s3stream.indexing.summary import SkipReason
from s3stream.reading.ranged_file import RangedFile
from s3stream.store import MAX_OBJECT_BYTES

_IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "jpeg", "pixel_values", "image_bytes")
_NAMES_A_PARTNER = re.compile("mask|seg|depth|label|annotation|target|conditioning|thumb", re.IGNORECASE)
_COMPRESSED_NOTE = "parquet", 'the pages are compressed, so use a cache or shuffle="blocks"'
_MAX_BATCH_ROWS, _BATCH_BYTES = 256, 1 << 20
_MAX_UNPACKED_GROUP_BYTES = 2 << 30
_MAX_COPIED_BYTES = 1 << 30  # A column of one file that unpacks to more stays out of the index.
_BUFFER_BYTES = 1 << 20
_MAX_UNKNOWN_VALUES = 16  # A column holds no images if this many values come before the first image.


def scan_parquet(file: RangedFile, options: ScanOptions) -> ArchiveContents:
    """Read a Parquet file. The member `17` is row 17's image, and `17.mask` is from the column `mask`.

    If the rows have only lists of images, `17-0` is the first in row 17.
    """
    scanner = _ParquetScanner(file, options.sizes)
    try:
        return scanner.scan()
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error)[:200].strip().rstrip(".")
        sound = f"The first {scanner.sound_rows:,} rows of its {file.size:,} bytes are sound"
        raise damaged_error(file.url, f"{cause}. {sound}") from None


class _ParquetScanner:
    """Reads one Parquet file from its start to its end, a page at a time."""

    def __init__(self, file: RangedFile, with_sizes: bool) -> None:
        self._with_sizes = with_sizes
        self._locator, self._contents = ValueLocator(file), ArchiveContents("Parquet")
        self._url, self._column_bytes = file.url, Counter[str]()
        self._copied: dict[str, list[pa.Array]] = {}  # This has the values of each copied column so far.
        self.sound_rows = 0

    def scan(self) -> ArchiveContents:
        self._parquet = parquet = pq.ParquetFile(
            self._locator, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        check_row_count(parquet.metadata.num_rows, printable(self._url))
        contents, columns = self._contents, describe_columns(parquet)
        singles = [column for column in columns if not column.is_list]
        images = [column.name for column in singles if self._holds_images(column)]
        has_lists = not images
        if has_lists:
            images = [column.name for column in columns if column.is_list and self._holds_images(column)]
        contents.list_columns = [column.name for column in columns if column.has_inner_bytes]
        if not images:
            return contents
        images.sort(
            key=lambda name: (name.lower() not in _IMAGE_COLUMN_NAMES, bool(_NAMES_A_PARTNER.search(name)))
        )
        if has_lists:
            del images[1:]  # Nothing says which files of two lists belong together.
        else:  # Other large files, such as arrays or sounds, stay where they are too, and become pairs.
            images += [
                c.name for c in singles if c.bytes_leaf is not None and not (c.is_small or c.name in images)
            ]
        main, contents.image_columns = images[0], images
        others = [column for column in columns if column.name not in images]
        # With lists, each image would get a copy. `Records` reads such columns from the file.
        copied = self._copied = {
            c.name: [] for c in others if c.is_small or not (has_lists or c.has_inner_bytes)
        }
        for group in range(parquet.num_row_groups):
            for column in columns:  # In the file's order, so that one read-ahead serves them all.
                if column.name in images:
                    self._add_images(group, column, "" if column.name == main else f".{column.name}")
                elif column.name in copied:
                    self._copy_values(group, column)
            self.sound_rows += parquet.metadata.row_group(group).num_rows
        contents.columns = pa.table({"": pa.nulls(self.sound_rows)}).select([])  # It has rows but no columns.
        for name, chunks in copied.items():
            values = pa.chunked_array(chunks, parquet.schema_arrow.field(name).type)
            contents.columns = contents.columns.append_column(name, values)
        contents.large_columns = [column.name for column in others if column.name not in copied]
        contents.class_names = {c.name: c.class_names for c in columns if c.class_names and c.name in copied}
        origin = (
            f"the lists in '{main}', whose rows s3stream.Records gives"
            if has_lists
            else f"the column '{main}'"
        )
        contents.summary.notes.append(("parquet", f"images from {origin}"))
        return contents

    def _copy_values(self, group: int, column: ParquetColumn) -> None:
        """Keep a chunk of a column. Drop the whole column if it unpacks to too much."""
        values = []
        for batch in self._batches(group, column.name, _MAX_BATCH_ROWS if column.is_small else 8):
            batch.validate(full=True)
            values.append(batch[0])
            self._column_bytes[column.name] += batch.nbytes
            if self._column_bytes[column.name] > _MAX_COPIED_BYTES:
                del self._copied[column.name]
                return
        if values:
            self._copied[column.name].append(pa.concat_arrays(values))

    def _add_images(self, group: int, column: ParquetColumn, suffix: str) -> None:
        chunk = self._parquet.metadata.row_group(group).column(column.bytes_leaf)
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        if chunk.compression != "UNCOMPRESSED":
            self._check_group(chunk.total_compressed_size, chunk.total_uncompressed_size)
        self._locator.follow(start if chunk.compression == "UNCOMPRESSED" else None)
        found, image_sizes = [], []
        for row, (name, value) in enumerate(self._named_values(column, group), self.sound_rows):
            if value:
                found.append(
                    (name + suffix, row, len(value), self._locator.locate(value), checksum_of(value))
                )
                is_measured = self._with_sizes and not suffix
                image_sizes.append(read_size(io.BytesIO(value)) if is_measured else UNKNOWN_SIZE)
            elif not suffix:
                self._contents.summary.skip(SkipReason.NO_IMAGE_BYTES, name)
        self._locator.follow(None)
        is_plain = all(offset is not None for _, _, _, offset, _ in found)
        length = chunk.total_compressed_size
        if not is_plain:  # A dictionary holds a repeated image once, so the footer's size may be too low.
            self._check_group(length, sum(size for _, _, size, _, _ in found))
        if not is_plain and _COMPRESSED_NOTE not in self._contents.summary.notes:
            self._contents.summary.notes.append(_COMPRESSED_NOTE)
        for (name, row, size, offset, checksum), image_size in zip(found, image_sizes, strict=True):
            if is_plain and offset is not None:
                self._contents.add((name, size, offset, size, PLAIN, None, None, None, checksum), image_size)
            else:
                self._contents.add(
                    (name, size, start, length, ROW_GROUP, None, row, None, checksum), image_size
                )

    def _check_group(self, packed: int, unpacked: int) -> None:
        """Refuse a column chunk that would have to be read whole, and is too large for that."""
        if packed > MAX_OBJECT_BYTES or unpacked > _MAX_UNPACKED_GROUP_BYTES:
            raise archive_error(
                self._url,
                f"has {unpacked:,} bytes of images, compressed to {packed:,}, in one row group. The limit is "
                "2 GiB, compressed to 1 GiB. Write it again with row_group_size=100, or compression='none'.",
            )

    def _holds_images(self, column: ParquetColumn) -> bool:
        if column.bytes_leaf is None:
            return False
        if column.is_declared_image or column.name.lower() in _IMAGE_COLUMN_NAMES:
            return True  # Looking at the values would download their first page twice.
        rows = self._values(column, range(self._parquet.num_row_groups))
        values = filter(None, itertools.chain.from_iterable(rows))
        return any(map(_is_image, itertools.islice(values, _MAX_UNKNOWN_VALUES)))

    def _named_values(self, column: ParquetColumn, group: int) -> Iterator[tuple[str, bytes | None]]:
        for row, values in enumerate(self._values(column, [group]), self.sound_rows):
            for position, value in enumerate(values):
                yield listed_name(row, position) if column.is_list else str(row), value

    def _values(self, column: ParquetColumn, groups: Iterable[int]) -> Iterator[list[bytes | None]]:
        """Yield the files of each row. It has exactly one, unless the column holds lists."""
        for group in groups:
            chunk = self._parquet.metadata.row_group(group).column(column.bytes_leaf)
            row_count = self._parquet.metadata.row_group(group).num_rows
            fitting = _BATCH_BYTES * row_count // max(chunk.total_uncompressed_size, 1)
            for batch in self._batches(group, column.path, min(max(fitting, 1), 32)):
                yield from _files_by_row(batch[0])

    def _batches(self, group: int, path: str, batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield one column of a row group. Raise if it lacks rows, which would shift the later labels."""
        missing = self._parquet.metadata.row_group(group).num_rows
        for batch in self._parquet.iter_batches(batch_rows, [group], [path], use_threads=False):
            missing -= len(batch)
            yield batch
        if missing:
            raise ValueError(f"the column '{path}' has another number of rows than the footer states")


def _files_by_row(values: pa.Array) -> Iterator[list[bytes | None]]:
    counts = [1] * len(values)
    if is_list(values.type):
        counts = pc.list_value_length(values).fill_null(0).to_pylist()
        values = values.flatten()
    files = iter((values.flatten()[0] if pa.types.is_struct(values.type) else values).to_pylist())
    return (list(itertools.islice(files, count)) for count in counts)


def _is_image(value: bytes) -> bool:
    try:
        Image.open(io.BytesIO(value)).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # Each of Pillow's formats has errors of its own.
        return False
    return True
