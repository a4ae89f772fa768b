"""S3 Inventory reports, which are read in place of a listing."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote_plus

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index import remote
from s3stream.store import ARCHIVED, ListedObject, StoreFactory, clean_etag, scheme_of, split_url

# The fields that we read, each with the value to use if it is missing.
_FIELDS = {
    "key": "",
    "size": 0,
    "etag": "",
    "storageclass": "",
    "intelligenttieringaccesstier": "",
    "islatest": True,
    "isdeletemarker": False,
}
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}
_TYPES = {name: _ARROW_TYPES[type(default)] for name, default in _FIELDS.items()}


class S3InventoryReport:
    """An S3 Inventory report: a manifest, and the CSV, Parquet or ORC files that list a bucket's objects."""

    def __init__(self, location: remote.Location, stores: StoreFactory) -> None:
        self._stores, self._subject = stores, f"The inventory {remote.describe(location)}"
        self._folder = None if remote.is_url(location) else Path(location).expanduser().resolve().parent
        with remote.local_file(location, stores, self._subject) as path, open(path, "rb") as file:
            try:
                manifest = json.loads(file.read(64 << 20))
                self._bucket, self._format = str(manifest["sourceBucket"]), manifest["fileFormat"].lower()
                self._report_bucket = manifest["destinationBucket"].rpartition(":")[2]
                self._csv_fields = [_field_name(name) for name in manifest.get("fileSchema", "").split(",")]
                self._file_keys = [str(entry["key"]) for entry in manifest["files"]]
                self._read = {"csv": self._read_csv, "parquet": _read_parquet, "orc": _read_orc}[self._format]
            except (ValueError, LookupError, TypeError, AttributeError):
                raise BadIndexError(
                    f"{self._subject} is not the manifest of a CSV, ORC or Parquet inventory. Pass the "
                    "manifest.json in the folder that is named after the inventory's date."
                ) from None
        self.has_etags = True

    def pages(self, source: str) -> Iterator[list[ListedObject]]:
        """Yield the inventory's current objects under `source` in pages, as a store's listing does."""
        bucket, prefix = split_url(source) if scheme_of(source) == "s3" else (None, "")
        if bucket != self._bucket:
            message = f"{self._subject} is of the bucket {self._bucket}, but {source} is not in that bucket."
            raise UsageError(printable(message))
        for key in self._file_keys:
            subject = printable(f"The inventory's file {key}")
            with remote.local_file(self._locate(key), self._stores, subject) as path:
                try:
                    for batch in self._read(path):
                        yield self._to_page(batch, prefix)
                except (pa.ArrowException, OSError, ValueError) as error:
                    cause = printable(str(error)[:200])
                    raise BadIndexError(f"{subject} is damaged ({cause}). Use another inventory.") from None

    def _locate(self, key: str) -> str | Path:
        """Return the path of an inventory data file if it lies near a local manifest, or else its S3 URL."""
        folders = [self._folder, self._folder / "data", self._folder.parent / "data"] if self._folder else []
        paths = (folder / key.rpartition("/")[2] for folder in folders)
        return next(filter(os.path.isfile, paths), f"s3://{self._report_bucket}/{key}")

    def _read_csv(self, path: Path) -> Iterator[pa.RecordBatch]:
        types = {name: dtype for name, dtype in _TYPES.items() if name in self._csv_fields}
        with open(path, "rb") as file:
            compression = "gzip" if file.read(2) == b"\x1f\x8b" else None
        with pa.input_stream(path, compression=compression) as stream:
            yield from pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(column_names=self._csv_fields),
                convert_options=pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
            )

    def _to_page(self, batch: pa.RecordBatch, prefix: str) -> list[ListedObject]:
        fields = dict(zip(map(_field_name, batch.schema.names), batch.columns, strict=True))
        if not {"key", "size"} <= fields.keys():
            raise BadIndexError(f"{self._subject} has no Size field. Add Size and ETag to its configuration.")
        self.has_etags = "etag" in fields
        columns: list[list[Any]] = [
            fields[name].cast(_TYPES[name]).fill_null(default).to_pylist()
            if name in fields
            else [default] * len(batch)
            for name, default in _FIELDS.items()
        ]
        if self._format == "csv":
            columns[0] = [unquote_plus(key, errors="strict") for key in columns[0]]
        return [
            ListedObject(key[len(prefix) :], size, clean_etag(etag), storage in ARCHIVED or tier in ARCHIVED)
            for key, size, etag, storage, tier, is_latest, is_deleted in zip(*columns, strict=True)
            if key.startswith(prefix) and is_latest and not is_deleted
        ]


def _field_name(name: str) -> str:
    """Normalise a field's name. CSV inventories have `IsLatest` where the others have `is_latest`."""
    return name.strip().lower().replace("_", "")


def _read_parquet(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path) as file:
        columns = [name for name in file.schema_arrow.names if _field_name(name) in _FIELDS]
        yield from file.iter_batches(columns=columns)


def _read_orc(path: Path) -> Iterator[pa.RecordBatch]:
    from pyarrow import orc  # Not every build of pyarrow has this module.

    with open(path, "rb") as stream:
        file = orc.ORCFile(stream)
        columns = [name for name in file.schema.names if _field_name(name) in _FIELDS]
        for stripe in range(file.nstripes):
            yield from pa.table(file.read_stripe(stripe, columns)).to_batches(1 << 16)
