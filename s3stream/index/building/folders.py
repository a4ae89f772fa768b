"""Class folders, which give the same classes and order as torchvision's ImageFolder."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError
from s3stream.index import schema
from s3stream.index.building.listing import Columns, take_rows
from s3stream.index.building.summary import IndexBuildSummary, SkipReason, abbreviate_list
from s3stream.index.building.templates import key_part


def label_by_folder(
    objects: Columns, folders: set[str], classes: list[str] | None, summary: IndexBuildSummary, *, sort: bool
) -> list[str]:
    """Label `objects` by their top-level folder, and return the class names.

    `folders` become classes even if they hold no image. `classes` comes from --classes-from.
    """
    in_folder = pc.greater(pc.find_substring(objects["key"], "/"), 0)
    if not pc.any(in_folder).as_py():
        if classes is not None:
            raise BadIndexError("The source has no class folders. Index it without --classes-from.")
        if sort:
            take_rows(objects, pc.sort_indices(objects["key"]))
        objects.update(schema.label_columns(pa.nulls(len(in_folder), pa.int32()), []))
        return []
    if len(at_root := objects["key"].filter(pc.invert(in_folder))):
        summary.skip(SkipReason.AT_ROOT, pc.min(at_root).as_py(), len(at_root))
        take_rows(objects, pc.indices_nonzero(in_folder))
    encoded = key_part(objects["key"], "dir").dictionary_encode()
    directories, directory_of_row = encoded.dictionary, encoded.indices
    top_folders = pc.list_element(pc.split_pattern(directories, "/", max_splits=1), 0)
    with_images = set(pc.unique(top_folders).to_pylist())
    if classes is None:
        classes, summary.empty_classes = sorted(folders | with_images), sorted(folders - with_images)
    advice = "Leave them out with --exclude 'NAME/*', or use an index that has them all."
    refuse_unknown_classes(with_images.difference(classes), advice)
    if sort:
        # S3 lists cat-big/ before cat/, and c/a/b.jpg before c/z.jpg. ImageFolder reverses both.
        directory_ranks = pa.array(np.argsort(_argsort(top_folders, directories).to_numpy()))
        order = _argsort(directory_ranks.take(directory_of_row), objects["key"])
        directory_of_row = directory_of_row.take(order)
        take_rows(objects, order)
    labels = pc.index_in(top_folders, pa.array(classes, top_folders.type)).take(directory_of_row)
    objects.update(schema.label_columns(labels, classes))
    return classes


def refuse_unknown_classes(unknown: set[str], advice: str) -> None:
    if unknown:
        names = abbreviate_list(sorted(unknown))
        raise BadIndexError(f"There are classes that the index in --classes-from lacks: {names}. {advice}")


def _argsort(primary: pa.Array, secondary: pa.Array) -> pa.Array:
    columns = pa.record_batch({"primary": primary, "secondary": secondary})
    return pc.sort_indices(columns, [("primary", "ascending"), ("secondary", "ascending")])
