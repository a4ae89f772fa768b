"""Statistics of an index, for `s3stream info` and the doctor. They need no request to the store."""

from typing import Any

import numpy as np

from s3stream.index import Index, schema
from s3stream.index.rows import ObjectLocations, rows_by_pair
from s3stream.store import scheme_of

DOLLARS_PER_GET = 0.0004 / 1000  # This is the price of S3 Standard in us-east-1.
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def index_statistics(index: Index) -> dict[str, Any]:
    """Return the statistics that `s3stream info --json` prints."""
    table, parts, classes = index.table, rows_by_pair(index), index.classes
    standard = set(schema.standard_columns(table.column_names))
    if is_multi_label := schema.is_multilabel(table.schema):
        standard.update(schema.MULTI_LABEL_COLUMNS)
        lists = schema.as_array(table["labels"])
        labels = lists.flatten().to_numpy()
        unlabelled = (lists.value_lengths().fill_null(0).to_numpy() == 0).sum()
    else:
        labels = parts[""].labels[parts[""].labels != schema.UNLABELLED]
        unlabelled = len(index) - len(labels)
    counts = np.bincount(labels, minlength=len(classes)).tolist()
    gets = sum(map(_count_rows_in_s3, parts.values()))
    return {
        "rows": len(index),
        **_object_statistics(parts[""]),
        "multi_label": is_multi_label,
        "classes": [{"name": name, "rows": count} for name, count in zip(classes, counts, strict=True)],
        "unlabelled": int(unlabelled),
        "pairs": {pair: _object_statistics(rows) for pair, rows in parts.items() if pair},
        "columns": [name for name in table.column_names if name not in standard],
        "epoch": {
            "objects": len(index) * len(parts),
            "bytes": sum(int(rows.sizes.sum()) for rows in parts.values()),
            "s3_requests": gets,
            "dollars": round(gets * DOLLARS_PER_GET, 9),
        },
    }


def _object_statistics(rows: ObjectLocations) -> dict[str, Any]:
    sizes = {}
    if len(rows.sizes):
        percentiles = np.percentile(rows.sizes, list(_PERCENTILES.values()), method="nearest")
        sizes = dict(zip(_PERCENTILES, map(int, percentiles), strict=True))
    return {"sources": rows.sources, "bytes": int(rows.sizes.sum()), "sizes": sizes}


def _count_rows_in_s3(rows: ObjectLocations) -> int:
    counts = np.bincount(rows.source_numbers, minlength=len(rows.sources)).tolist()
    return sum(count for source, count in zip(rows.sources, counts, strict=True) if scheme_of(source) == "s3")
