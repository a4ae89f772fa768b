"""ImageFolder's classes and order."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError
from s3stream.index import schema
from s3stream.index.building.listing import Columns, reorder
from s3stream.index.building.summary import Reason, Summary, abbreviate_list
from s3stream.index.templates import part_of


def label_by_folder(
    objects: Columns, folders: set[str], classes: list[str] | None, summary: Summary, *, sort: bool
) -> list[str]:
    """Adds the labels to `objects`, and returns the classes."""
    in_folder = pc.greater(pc.find_substring(objects["key"], "/"), 0)
    if not pc.any(in_folder).as_py():
        if classes is not None:
            raise BadIndexError("There are no class folders to label. Index it without --classes-from.")
        if sort:
            reorder(objects, pc.sort_indices(objects["key"]))
        objects.update(schema.label_columns(pa.nulls(len(in_folder), pa.int32()), []))
        return []
    if len(at_root := objects["key"].filter(pc.invert(in_folder))):
        summary.leave_out(Reason.AT_ROOT, pc.min(at_root).as_py(), len(at_root))
        reorder(objects, pc.indices_nonzero(in_folder))
    encoded = part_of(objects["key"], "dir").dictionary_encode()
    directories, directory = encoded.dictionary, encoded.indices
    firsts = pc.list_element(pc.split_pattern(directories, "/", max_splits=1), 0)
    filled = set(pc.unique(firsts).to_pylist())
    if classes is None:
        classes, summary.empty_classes = sorted(folders | filled), sorted(folders - filled)
    refuse_unknown(
        filled, classes, "Leave them out with --exclude 'NAME/*', or use an index that has them all."
    )
    if sort:
        # S3 lists cat-big/ before cat/, and c/a/b.jpg before c/z.jpg. ImageFolder has both the other way.
        ranks = pa.array(np.argsort(_order(firsts, directories).to_numpy()))
        order = _order(ranks.take(directory), objects["key"])
        directory = directory.take(order)
        reorder(objects, order)
    codes = pc.index_in(firsts, pa.array(classes, firsts.type)).take(directory)
    objects.update(schema.label_columns(codes, classes))
    return classes


def refuse_unknown(found: set[str], classes: list[str], remedy: str) -> None:
    if unknown := sorted(found.difference(classes)):
        raise BadIndexError(
            f"There are classes that --classes-from's index lacks: {abbreviate_list(unknown)}. {remedy}"
        )


def _order(first: pa.Array, second: pa.Array) -> pa.Array:
    both = pa.record_batch({"first": first, "second": second})
    return pc.sort_indices(both, [(name, "ascending") for name in both.schema.names])
