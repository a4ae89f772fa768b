"""Reading and writing the Parquet file."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from s3stream.errors import BadIndexError, printable
from s3stream.index.schema import Conformed, check_length, conform, repeated_columns, stated_classes

_ROW_GROUP = 1 << 18


def local_path(location: str | os.PathLike[str]) -> Path:
    return Path(location).expanduser()


def describe(path: Path) -> str:
    return f"The index {printable(str(path))}"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise BadIndexError(
            f"{describe(path)} cannot be read: {error.strerror}. Give the file that "
            "`s3stream index s3://bucket/prefix -o FILE` wrote."
        ) from None


def read_parquet(file: BinaryIO, name: str) -> Conformed:
    try:
        # Millions of classes make long metadata.
        options = {"page_checksum_verification": True, "thrift_string_size_limit": (1 << 31) - 1}
        parquet = pq.ParquetFile(file, **options)
        stated_classes(parquet.schema_arrow, name)  # A newer format is refused before it is read.
        check_length(parquet.metadata.num_rows, name)
        repeated = repeated_columns(parquet.schema_arrow.names)
        parquet = pq.ParquetFile(file, read_dictionary=repeated, **options)
        table = parquet.read(use_threads=False)
        table.validate(full=True)
        if table.num_rows != parquet.metadata.num_rows:
            raise ValueError("rows are missing")
        return conform(table, name)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadIndexError(
            f"{name} is damaged or is not a Parquet file ({printable(str(error)[:200].strip())}). "
            "Build it again with `s3stream index`."
        ) from None


def write_parquet(table: pa.Table, path: Path) -> None:
    # Written as plain text, which pandas and Polars can edit; a dictionary would reach them as a category.
    schema = table.schema
    for name in repeated_columns(schema.names):
        schema = schema.set(schema.get_field_index(name), pa.field(name, pa.string()))
    with (
        _translating(path),
        replacing(path) as file,
        pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for start in range(0, table.num_rows, _ROW_GROUP):
            writer.write_table(table.slice(start, _ROW_GROUP).cast(schema))


def check_writable(path: Path) -> None:
    """Fail now, not after a long listing."""
    with _translating(path):
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        draft = _draft_of(path.resolve())
        draft.touch()
        draft.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk, or not at all."""
    path = path.resolve()
    draft = _draft_of(path)
    try:
        with open(draft, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.draft")


@contextlib.contextmanager
def _translating(path: Path) -> Iterator[None]:
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise BadIndexError(
            f"{describe(path)} cannot be written: {error}. Drop or convert that column."
        ) from None
    except OSError as error:
        raise BadIndexError(
            f"{describe(path)} cannot be written: {error.strerror or error}. "
            "Name a file in a folder that exists, is writable and has room."
        ) from None
