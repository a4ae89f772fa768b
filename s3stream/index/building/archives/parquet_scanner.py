"""Finding the images in a Parquet file, and reading its small columns."""

import contextlib
import io
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from s3stream.errors import printable
from s3stream.index.building.archives.members import ArchiveContents, archive_error, damaged_error
from s3stream.index.building.archives.parquet_values import ValueLocator
from s3stream.index.building.archives.ranged_file import RangedFile
from s3stream.index.building.summary import SkipReason
from s3stream.index.schema import PLAIN, ROW_GROUP, check_row_count
from s3stream.store.checks import MAX_OBJECT_BYTES

MAX_SMALL_BYTES = 1024  # A column with up to this many bytes a row, on average, is copied into the index.
_IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "jpeg", "pixel_values", "image_bytes")
_BATCH_ROWS, _SMALL_BATCH_ROWS = 32, 256
_BUFFER_BYTES = 1 << 20
_MAX_UNKNOWN_VALUES = 16  # A column holds no images if this many values come before the first image.


class _ParquetColumn(NamedTuple):
    """A top-level column of a Parquet file."""

    name: str
    path: str  # This is what to read: `image.bytes` for Hugging Face's Image, and otherwise the name.
    bytes_leaf: int | None  # This is the number of the leaf column that may hold image files.
    is_small: bool


def scan_parquet(file: RangedFile) -> ArchiveContents:
    """Read a Parquet file. The member `17` is row 17's image, and `17.mask` is from the column `mask`."""
    scanner = _ParquetScanner(file)
    try:
        return scanner.scan()
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error)[:200].strip().rstrip(".")
        sound = f"The first {scanner.sound_rows:,} rows of its {file.size:,} bytes are sound"
        raise damaged_error(file.url, f"{cause}. {sound}") from None


class _ParquetScanner:
    """Reads one Parquet file from its start to its end, a page at a time."""

    def __init__(self, file: RangedFile) -> None:
        self._locator, self._contents = ValueLocator(file), ArchiveContents("Parquet")
        self._url, self._column_bytes = file.url, Counter[str]()
        self.sound_rows = 0

    def scan(self) -> ArchiveContents:
        self._parquet = parquet = pq.ParquetFile(
            self._locator, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        check_row_count(parquet.metadata.num_rows, printable(self._url))
        _check_footer(parquet.metadata)
        contents, features = self._contents, _hugging_face_features(parquet.schema_arrow)
        columns = _describe_columns(parquet)
        images = [
            column.name
            for column in columns
            if column.bytes_leaf is not None
            and (features.get(column.name, {}).get("_type") == "Image" or self._holds_images(column))
        ]
        if not images:
            return contents
        main = next((name for name in images if name.lower() in _IMAGE_COLUMN_NAMES), images[0])
        small: dict[str, list[pa.Array]] = {
            c.name: [] for c in columns if c.is_small and c.name not in images
        }
        for group in range(parquet.num_row_groups):
            for column in columns:  # In the file's order, so that one read-ahead serves them all.
                if column.name in images:
                    self._add_images(group, column, "" if column.name == main else f".{column.name}")
                elif column.name in small:
                    if (values := self._read_if_small(group, column.name)) is None:
                        del small[column.name]
                    else:
                        small[column.name] += values
            self.sound_rows += parquet.metadata.row_group(group).num_rows
        types = parquet.schema_arrow
        arrays = {name: pa.chunked_array(chunks, types.field(name).type) for name, chunks in small.items()}
        contents.columns = (
            pa.table(arrays) if arrays else pa.table({"": pa.nulls(self.sound_rows)}).select([])
        )
        contents.large_columns = [c.name for c in columns if c.name not in small and c.name not in images]
        contents.class_names = {name: names for name in small if (names := _class_names(features.get(name)))}
        contents.summary.notes.append(("parquet", f"images from the column '{main}'"))
        return contents

    def _read_if_small(self, group: int, name: str) -> list[pa.Array] | None:
        """Read a column chunk, or return None if its repeated values unpack to too much."""
        room, values = _small_size(self._parquet.metadata) - self._column_bytes[name], []
        for batch in self._batches(group, name, _SMALL_BATCH_ROWS):
            batch.validate(full=True)
            values.append(batch[0])
            self._column_bytes[name] += batch.nbytes
            if (room := room - batch.nbytes) < 0:
                return None
        return [pa.concat_arrays(values)] if values else []

    def _add_images(self, group: int, column: _ParquetColumn, suffix: str) -> None:
        chunk = self._parquet.metadata.row_group(group).column(column.bytes_leaf)
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        self._locator.follow(start if chunk.compression == "UNCOMPRESSED" else None)
        found = []
        for row, value in enumerate(self._values(column, [group]), self.sound_rows):
            if value:
                found.append((row, len(value), self._locator.locate(value)))
            elif not suffix:
                self._contents.summary.skip(SkipReason.NO_IMAGE_BYTES, str(row))
        self._locator.follow(None)
        is_plain = all(offset is not None for _, _, offset in found)
        if not is_plain and chunk.total_compressed_size > MAX_OBJECT_BYTES:
            problem = f"has {chunk.total_compressed_size:,} bytes of compressed images in one row group"
            advice = "The limit is 1 GiB. Write it again with row_group_size=100, or compression='none'."
            raise archive_error(self._url, f"{problem}. {advice}")
        for row, size, offset in found:
            name = f"{row}{suffix}"
            if is_plain and offset is not None:
                self._contents.add((name, size, offset, size, PLAIN, None, None, None))
            else:
                self._contents.add(
                    (name, size, start, chunk.total_compressed_size, ROW_GROUP, None, row, None)
                )

    def _holds_images(self, column: _ParquetColumn) -> bool:
        values = filter(None, self._values(column, list(range(self._parquet.num_row_groups))))
        return any(map(_is_image, itertools.islice(values, _MAX_UNKNOWN_VALUES)))

    def _values(self, column: _ParquetColumn, groups: list[int]) -> Iterator[bytes | None]:
        for group in groups:
            for batch in self._batches(group, column.path, _BATCH_ROWS):
                yield from (batch[0] if column.path == column.name else batch[0].flatten()[0]).to_pylist()

    def _batches(self, group: int, path: str, batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield one column of a row group. Raise if it lacks rows, which would shift the later labels."""
        missing = self._parquet.metadata.row_group(group).num_rows
        for batch in self._parquet.iter_batches(batch_rows, [group], [path], use_threads=False):
            missing -= len(batch)
            yield batch
        if missing:
            raise ValueError(f"the column '{path}' has another number of rows than the footer states")


def _describe_columns(parquet: pq.ParquetFile) -> list[_ParquetColumn]:
    """Describe the top-level columns from the footer. Columns that share a name cannot be read by name."""
    metadata, types = parquet.metadata, parquet.schema_arrow
    leaves = [parquet.schema.column(number) for number in range(metadata.num_columns)]
    sizes = [0] * len(leaves)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        sizes = [size + group.column(number).total_uncompressed_size for number, size in enumerate(sizes)]
    columns = []
    for name in (name for name in types.names if types.names.count(name) == 1):
        own = [n for n, leaf in enumerate(leaves) if leaf.path == name or leaf.path.startswith(f"{name}.")]
        binary = [n for n in own if leaves[n].path in (name, f"{name}.bytes") and _is_binary(leaves[n])]
        is_small = sum(sizes[number] for number in own) <= _small_size(metadata)
        path, leaf = (leaves[binary[0]].path, binary[0]) if binary else (name, None)
        columns.append(_ParquetColumn(name, path, leaf, is_small))
    return columns


def _small_size(footer: pq.FileMetaData) -> int:
    """Return the most bytes that a small column may have. Each row group adds some for its headers."""
    return int(MAX_SMALL_BYTES * (footer.num_rows + footer.num_row_groups))


def _check_footer(footer: pq.FileMetaData) -> None:
    """Raise if a column chunk's description is damaged, for which `column()` would abort the process.

    pyarrow checks a row group's descriptions before it reads any of it, so no real file is needed here.
    """
    reader = pq.ParquetFile(_UnreadableFile(), metadata=footer, buffer_size=1024, pre_buffer=False)
    for group in range(footer.num_row_groups):
        with contextlib.suppress(_ReadAttempted):
            next(reader.iter_batches(1, [group], use_threads=False), None)


class _ReadAttempted(Exception):
    pass


class _UnreadableFile(io.BytesIO):
    """A file that seems to be endless, and raises `_ReadAttempted` when it is read."""

    def tell(self) -> int:
        return 1 << 62

    def read(self, size: int | None = -1) -> bytes:
        raise _ReadAttempted


def _is_binary(leaf: pq.ColumnSchema) -> bool:
    is_bytes = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
    return bool(is_bytes and not leaf.max_repetition_level)


def _is_image(value: bytes) -> bool:
    try:
        Image.open(io.BytesIO(value)).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # Each of Pillow's formats has errors of its own.
        return False
    return True


def _hugging_face_features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return the description that the `datasets` package has stored for each column, if there is any."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
    # Older versions describe a list column as a list with the description of its items.
    described = {name: {"feature": f[0]} if isinstance(f, list) and f else f for name, f in features}
    return {name: feature for name, feature in described.items() if isinstance(feature, dict)}


def _class_names(feature: Any) -> list[str]:
    """Return the names of a ClassLabel, or of a list of ClassLabels. Any other feature has none."""
    feature = feature.get("feature", feature) if isinstance(feature, dict) else None
    is_class_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return (
        list(map(str, feature["names"])) if is_class_label and isinstance(feature.get("names"), list) else []
    )
