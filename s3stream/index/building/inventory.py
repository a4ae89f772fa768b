"""An S3 Inventory, read as if it were a listing."""

from __future__ import annotations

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
from s3stream.store import ARCHIVED, Listed, StoreFactory, clean_etag, scheme_of, split_url

_DEFAULTS = {
    "key": "",
    "size": 0,
    "etag": "",
    "storageclass": "",
    "intelligenttieringaccesstier": "",
    "islatest": True,
    "isdeletemarker": False,
}
_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}


class Inventory:
    def __init__(self, manifest: remote.Location, access: StoreFactory) -> None:
        self._access, self._name = access, f"The inventory {remote.shown(manifest)}"
        self._folder = None if remote.is_url(manifest) else Path(manifest).expanduser().resolve().parent
        with remote.borrowed(manifest, access, self._name) as path, open(path, "rb") as file:
            try:
                said = json.loads(file.read(64 << 20))
                self._bucket, self._format = str(said["sourceBucket"]), said["fileFormat"].lower()
                self._destination = said["destinationBucket"].rpartition(":")[2]
                self._fields = [_plain(name) for name in said.get("fileSchema", "").split(",")]
                self._keys = [str(each["key"]) for each in said["files"]]
                self._read = {"csv": self._csv, "parquet": _parquet, "orc": _orc}[self._format]
            except (ValueError, LookupError, TypeError, AttributeError):
                raise BadIndexError(
                    f"{self._name} is no manifest of a CSV, ORC or Parquet inventory. Give the manifest.json "
                    "in the folder that is named after the inventory's date."
                ) from None
        self.has_etags = True

    def pages(self, source: str, _enters: object) -> Iterator[list[Listed]]:
        bucket, prefix = split_url(source) if scheme_of(source) == "s3" else (None, "")
        if bucket != self._bucket:
            raise UsageError(
                printable(f"{self._name} is of the bucket {self._bucket}, and {source} lies elsewhere.")
            )
        for key in self._keys:
            name = printable(f"The inventory's file {key}")
            with remote.borrowed(self._location_of(key), self._access, name) as path:
                try:
                    for batch in self._read(path):
                        yield self._page(batch, prefix)
                except (pa.ArrowException, OSError, ValueError) as error:
                    cause = printable(str(error)[:200])
                    raise BadIndexError(
                        f"{name} is damaged ({cause}). Use another day's inventory."
                    ) from None

    def _location_of(self, key: str) -> str | Path:
        """A downloaded manifest may have its files beside it, or in `data` as in the bucket."""
        name = key.rpartition("/")[2]
        places = [self._folder, self._folder / "data", self._folder.parent / "data"] if self._folder else []
        found = (place / name for place in places if os.path.isfile(place / name))
        return next(found, f"s3://{self._destination}/{key}")

    def _csv(self, path: Path) -> Iterator[pa.RecordBatch]:
        types = {name: _TYPES[type(default)] for name, default in _DEFAULTS.items() if name in self._fields}
        with open(path, "rb") as file:
            packing = "gzip" if file.read(2) == b"\x1f\x8b" else None
        with pa.input_stream(path, compression=packing) as stream:
            yield from pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(column_names=self._fields),
                convert_options=pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
            )

    def _page(self, batch: pa.RecordBatch, prefix: str) -> list[Listed]:
        found = dict(zip(map(_plain, batch.schema.names), batch.columns, strict=True))
        if not {"key", "size"} <= found.keys():
            raise BadIndexError(f"{self._name} has no Size field. Add Size and ETag to its configuration.")
        self.has_etags = "etag" in found
        columns: list[list[Any]] = [
            found[name].cast(_TYPES[type(default)]).fill_null(default).to_pylist()
            if name in found
            else [default] * len(batch)
            for name, default in _DEFAULTS.items()
        ]
        if self._format == "csv":
            columns[0] = [unquote_plus(key, errors="strict") for key in columns[0]]
        return [
            Listed(key[len(prefix) :], size, clean_etag(etag), storage in ARCHIVED or tier in ARCHIVED)
            for key, size, etag, storage, tier, is_latest, is_deleted in zip(*columns, strict=True)
            if key.startswith(prefix) and is_latest and not is_deleted
        ]


def _plain(field: str) -> str:
    """CSV says IsLatest where the others say is_latest."""
    return field.strip().lower().replace("_", "")


def _parquet(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path) as file:
        wanted = [name for name in file.schema_arrow.names if _plain(name) in _DEFAULTS]
        yield from file.iter_batches(columns=wanted)


def _orc(path: Path) -> Iterator[pa.RecordBatch]:
    from pyarrow import orc  # Here, as not every build of pyarrow has it.

    with open(path, "rb") as opened:
        file = orc.ORCFile(opened)
        wanted = [name for name in file.schema.names if _plain(name) in _DEFAULTS]
        for stripe in range(file.nstripes):
            yield from pa.table(file.read_stripe(stripe, wanted)).to_batches(1 << 16)
