"""From a source to an index: list it, label it, pair it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from s3stream.errors import BadIndexError, S3StreamWarning, UsageError, printable
from s3stream.index import files, remote, schema
from s3stream.index.building import listing
from s3stream.index.building.folders import label_by_folder
from s3stream.index.building.inventory import Inventory
from s3stream.index.building.pairs import PairOption, parse_pairs
from s3stream.index.building.selection import IMAGE_EXTENSIONS, Globs, Selection
from s3stream.index.building.summary import Summary
from s3stream.index.index import Index
from s3stream.index.labels import LabelOptions, Labels
from s3stream.index.remote import Location
from s3stream.store import S3Options, StoreFactory, scheme_of


@dataclass(frozen=True, kw_only=True)
class Recipe:
    include: Globs
    exclude: Globs
    classes_from: Index | Location | None
    inventory: Location | None
    pair: PairOption
    labels: Any
    label_options: LabelOptions


def build_index(
    source: Location,
    output: Location | None = None,
    *,
    include: Globs = None,
    exclude: Globs = None,
    classes_from: Index | Location | None = None,
    inventory: Location | None = None,
    pair: PairOption = None,
    labels: Any = None,
    key_column: str | int | None = None,
    label_column: str | int | None = None,
    key_template: str | None = None,
    label_separator: str | None = None,
    s3: S3Options | None = None,
    filesystem: Any = None,
) -> Index:
    """List `source`, and write the index to `output` if one is given.

    Args:
        source: `s3://bucket/prefix`, a local folder or any fsspec URL.
        output: A path or a URL.
        include, exclude: Globs over the keys below the source.
        classes_from: Number the classes as that index does, so that a split which lacks one keeps its labels.
        inventory: An S3 Inventory's manifest.json, which is read in place of listing.
        pair: Each image's partners, such as `{"mask": "masks/{stem}.png"}`.
        labels: A label file or a DataFrame, in place of class folders.
        key_column, label_column: Where they are not found by themselves. The label column may be "none".
        key_template: Makes a key of the key column's value, as `"train/{}.jpg"` does.
        label_separator: Stands between a row's several labels.
        s3: The endpoint, the profile and so on.
        filesystem: One of fsspec's, to serve the URLs of its protocol.
    """
    recipe = Recipe(
        include=include,
        exclude=exclude,
        classes_from=classes_from,
        inventory=inventory,
        pair=pair,
        labels=labels,
        label_options=LabelOptions(key_column, label_column, key_template, label_separator),
    )
    access = StoreFactory(s3, filesystem)
    index, summary = index_source(source, output, recipe, access)
    if surprises := summary.surprises():
        summary.doubts.insert(0, f"Indexing {access.source(source)} {'; '.join(surprises)}.")
    if summary.doubts:
        warnings.warn(printable(" ".join(summary.doubts)), S3StreamWarning, stacklevel=2)
    return index


def index_source(
    location: Location,
    output: Location | None,
    recipe: Recipe,
    access: StoreFactory,
    on_page: Callable[[int], object] = lambda _: None,
) -> tuple[Index, Summary]:
    """`build_index`, with its progress and summary. What can fail is tried before the long listing."""
    source = access.source(location)
    if output is not None:
        check_writable(output, access)
        if isinstance(recipe.labels, str | os.PathLike) and os.path.realpath(
            recipe.labels
        ) == os.path.realpath(output):
            raise UsageError("The index would overwrite the label file. Give it another name.")
    classes = None if recipe.classes_from is None else _classes_of(recipe.classes_from, access)
    if recipe.labels is None and recipe.label_options != LabelOptions():
        raise UsageError("The key and label options describe a label file. Give that in --labels.")
    labels = None if recipe.labels is None else Labels(recipe.labels, recipe.label_options, access)
    pairs = parse_pairs(recipe.pair, source, labels.columns if labels else [])
    selection = Selection(recipe.include, recipe.exclude, [pair.pattern for pair in pairs if pair.pattern])
    inventory = None if recipe.inventory is None else Inventory(recipe.inventory, access)
    pages = inventory.pages if inventory else listing.listing(access)

    # Only plain class folders keep a label for one that is empty, as ImageFolder does.
    objects, folders, summary = listing.gather(pages, source, selection, on_page, not (labels or pairs))
    if not len(objects["key"]):
        raise BadIndexError(_why_empty(source, summary))
    if inventory and not inventory.has_etags:
        summary.doubts.append("The inventory has no ETag field, so the objects cannot be cached.")
    named = labels.attach(objects, source, classes, summary) if labels else None
    if named is None:
        named = label_by_folder(objects, folders, classes, summary, sort=labels is None)
    for pair in pairs:
        pair.attach(objects, pages, summary)

    objects["source"] = schema.repeated(source, len(objects["key"]))
    table = pa.table({name: objects[name] for name in (*schema.COLUMNS, *objects)})
    index = Index.from_table(schema.with_classes(table, named))
    if output is not None:
        index.save(output, s3=access.s3, filesystem=access.filesystem)
    return index, summary


def open_index(index: Index | Location, access: StoreFactory) -> Index:
    """A dataset's `index` argument: an index, its file, or a folder, which is listed now."""
    if isinstance(index, Index):
        return index
    is_url, text = remote.is_url(index), os.fspath(index)
    if text.endswith("/") or (not is_url and os.path.isdir(os.path.expanduser(text))):
        return build_index(text, s3=access.s3, filesystem=access.filesystem)
    if is_url and (text.count("/") == 2 or "." not in text.rpartition("/")[2]):
        raise UsageError(f"To list the prefix {remote.shown(text)}, end it with a slash.")
    return Index.open(index, s3=access.s3, filesystem=access.filesystem)


def check_writable(output: Location, access: StoreFactory) -> None:
    if remote.is_url(output):
        with access.file(str(output)):
            pass  # Only an upload shows whether one is allowed.
    else:
        files.check_writable(files.local_path(output))


def _classes_of(other: Index | Location, access: StoreFactory) -> list[str]:
    index = (
        other if isinstance(other, Index) else Index.open(other, s3=access.s3, filesystem=access.filesystem)
    )
    if classes := index.classes:
        return classes
    raise UsageError("The index in --classes-from has no classes. Give the index of the training set.")


def _why_empty(source: str, summary: Summary) -> str:
    if not summary.listed:
        return (
            f"There are no objects under {printable(source)}. Check the prefix: it names a folder, "
            "takes no wildcard, and letter case matters."
        ) + ("" if scheme_of(source) else " A bucket is written as s3://bucket/prefix.")
    advice = f"Images end in {', '.join(IMAGE_EXTENSIONS)}; take other files with, say, --include '*.npy'."
    return (
        f"There are no images under {printable(source)}. Left out: {'; '.join(summary.explain())}. "
        f"{summary.glob_advice() if summary.unmatched_globs else advice}"
    )
