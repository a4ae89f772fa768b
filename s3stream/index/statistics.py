"""An index in figures. It contacts nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from s3stream.index import Index, schema
from s3stream.index.rows import Rows, parts_of
from s3stream.store import scheme_of

DOLLARS_PER_GET = 0.0004 / 1000
"""S3 Standard in us-east-1."""
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def figures_of(index: Index) -> dict[str, Any]:
    table = index.table
    parts, classes = parts_of(index), index.classes
    if is_multi_label := schema.has_several_labels(table.schema):
        sets = schema.whole(table["labels"])
        labels, unlabelled = (
            sets.flatten().to_numpy(),
            (sets.value_lengths().fill_null(0).to_numpy() == 0).sum(),
        )
    else:
        labels = parts[""].labels[parts[""].labels != schema.UNLABELLED]
        unlabelled = len(index) - len(labels)
    counts = np.bincount(labels, minlength=len(classes)).tolist()
    ours = {*schema.our_columns(table.column_names), *(schema.SEVERAL_LABELS if is_multi_label else ())}
    gets = sum(map(_rows_in_s3, parts.values()))
    return {
        "rows": len(index),
        **_objects(parts[""]),
        "multi_label": is_multi_label,
        "classes": [{"name": name, "rows": count} for name, count in zip(classes, counts, strict=True)],
        "unlabelled": int(unlabelled),
        "pairs": {pair: _objects(rows) for pair, rows in parts.items() if pair},
        "columns": [name for name in table.column_names if name not in ours],
        "epoch": {
            "objects": len(index) * len(parts),
            "bytes": sum(int(rows.sizes.sum()) for rows in parts.values()),
            "s3_requests": gets,
            "dollars": round(gets * DOLLARS_PER_GET, 9),
        },
    }


def _objects(rows: Rows) -> dict[str, Any]:
    marks: Any = (
        np.percentile(rows.sizes, list(PERCENTILES.values()), method="nearest") if len(rows.sizes) else []
    )
    sizes = dict(zip(PERCENTILES, map(int, marks), strict=False))
    return {"sources": rows.sources, "bytes": int(rows.sizes.sum()), "sizes": sizes}


def _rows_in_s3(rows: Rows) -> int:
    counts = np.bincount(rows.source_numbers, minlength=len(rows.sources)).tolist()
    return sum(count for source, count in zip(rows.sources, counts, strict=True) if scheme_of(source) == "s3")
