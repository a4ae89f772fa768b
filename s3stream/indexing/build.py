"""`build_index`, which lists a source, labels its objects and finds their partners."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, S3StreamWarning, UsageError, printable
from s3stream.index import schema
from s3stream.index.files import parquet, remote
from s3stream.index.files.remote import Location
from s3stream.index.index import Index
from s3stream.index.sizes import ORIENTATION
from s3stream.indexing.archives import sources
from s3stream.indexing.archives.contents import ScanOptions
from s3stream.indexing.archives.member_labels import LabellingOptions
from s3stream.indexing.boxes.files import read_files
from s3stream.indexing.boxes.option import YAML_EXTENSIONS, ImagesToAnnotate, YamlClasses, parse_boxes
from s3stream.indexing.columns.json_columns import MAX_JSON_BYTES, JsonFields
from s3stream.indexing.columns.sizes import add_sizes
from s3stream.indexing.contents import find_contents
from s3stream.indexing.folders import IS_OTHER_IMAGE, check_class_depth, label_by_folder
from s3stream.indexing.inventory import Inventory
from s3stream.indexing.labels.class_list import CLASS_LIST_EXTENSIONS, GivenClasses, ids_of, read_class_list
from s3stream.indexing.labels.formats import LabelFileOptions
from s3stream.indexing.labels.label_file import LabelFile
from s3stream.indexing.listing import Columns
from s3stream.indexing.pairs import PairOption, parse_pairs
from s3stream.indexing.paths import ImagePaths
from s3stream.indexing.selection import Globs, KeyFilter
from s3stream.indexing.summary import Summary
from s3stream.indexing.update import Update, classes_to_keep
from s3stream.store import VERSION_MARK, S3Options, StoreFactory, scheme_of

_NO_LABEL_FILE = "The key and label options describe a label file. Pass that file with --labels."


class BuildOptions(NamedTuple):
    """The arguments of `build_index` that choose the objects, their labels and their partners."""

    include: Globs
    exclude: Globs
    classes_from: Index | Location | None
    inventory: Location | None
    pair: PairOption
    labels: Any
    label_options: LabelFileOptions
    class_depth: int | None = None
    archives: Globs = None
    optional_pair: PairOption = None
    append_classes: bool = False
    boxes: Location | None = None
    sizes: bool = False
    json_columns: str | Iterable[str] | None = None
    versions: bool = False
    update: Index | Location | None = None


def build_index(
    source: Location,
    output: Location | None = None,
    *,
    include: Globs = None,
    exclude: Globs = None,
    archives: Globs = None,
    class_depth: int | None = None,
    classes_from: Index | Location | None = None,
    append_classes: bool = False,
    inventory: Location | None = None,
    pair: PairOption = None,
    optional_pair: PairOption = None,
    boxes: Location | None = None,
    labels: Any = None,
    key_column: str | int | None = None,
    label_column: str | int | None = None,
    key_template: str | None = None,
    label_separator: str | None = None,
    sizes: bool = False,
    json_columns: str | Iterable[str] | None = None,
    versions: bool = False,
    update: Index | Location | None = None,
    s3: S3Options | None = None,
    filesystem: Any = None,
) -> Index:
    """List the images under `source`, and return an index of them.

    Images are the files with an extension that Pillow opens. Empty and archived objects are left out. Class
    folders follow ImageFolder: only jpg, jpeg, png, ppm, bmp, pgm, tif, tiff and webp count, classes and
    samples are sorted by name, and a folder with no image still takes a label. Anything unexpected is
    reported in one `S3StreamWarning`.

    In a tar, members that share a name up to the first dot are one sample, and links are followed. Of several
    members with one name, the last counts. Files that operating systems leave in archives are ignored.

    Args:
        source: `s3://bucket/prefix`, a local folder or any fsspec URL. It may also be a tar, zip or Parquet
            file, or a pattern for several, such as `shards/{000..099}.tar` or `data/train-*.parquet`.
        output: A path or a URL to save the index to.
        include, exclude: Globs that match the keys below the source. `exclude` wins, and "tmp/" means
            "tmp/*". An `include` such as "cat/*" picks among the images, and one such as "*.npy" or "*" takes
            files of any kind.
        archives: Globs for the archives to look into, such as "*.zip", if loose images lie beside them.
        class_depth: How many folders name the class. The default is 1. With 0, images have no classes.
        classes_from: An index, or a text file of class names, whose class numbers to use. That matters if a
            split lacks some classes.
        append_classes: Number the classes that `classes_from` lacks after its own, instead of refusing them.
        inventory: The manifest.json of an S3 Inventory, to read instead of listing the source.
        pair: Templates for the keys of each image's partners, such as `{"mask": "masks/{stem}.png"}`.
        optional_pair: Like `pair`, but an image with no such partner is kept, and gets None for it.
        boxes: Annotations for detection: a COCO file, or a template for each image's own file, such as
            `"labels/{stem}.txt"` (YOLO) or `"Annotations/{stem}.xml"` (Pascal VOC).
        labels: A label file, a list or glob of them, or a DataFrame, to use instead of class folders.
        key_column, label_column: The label file's columns, if they are not detected. The label column may be
            "none", or a column of the Parquet files that hold the images.
        key_template: A template that turns a value of the key column into a key, such as `"train/{}.jpg"`.
        label_separator: The text between the labels of a row that has several, such as "|".
        sizes: Add the columns `width` and `height`, which are read from the images' headers.
        json_columns: Fields of each sample's `.json` partner to copy into columns, such as "caption,score".
        versions: Record each object's version, so that it can still be read after it is overwritten. The
            bucket, at S3 or Google, must keep versions.
        update: An earlier index of this source, with the same options. Its unchanged rows keep their order
            and their labels, and new rows and classes follow them. Unchanged archives are not read again.
        s3: The endpoint, the profile and other S3 settings.
        filesystem: An fsspec filesystem, which serves the URLs of its protocol.
    """
    label_options = LabelFileOptions(key_column, label_column, key_template, label_separator)
    options = BuildOptions(
        include,
        exclude,
        classes_from,
        inventory,
        pair,
        labels,
        label_options,
        class_depth,
        archives,
        optional_pair,
        append_classes,
        boxes,
        sizes,
        json_columns,
        versions,
        update,
    )
    stores = StoreFactory(s3, filesystem)
    index, summary = build_with_summary(source, output, options, stores)
    if warning := summary.as_warning(stores.source(source)):
        warnings.warn(warning, S3StreamWarning, stacklevel=2)
    return index


def build_with_summary(
    location: Location,
    output: Location | None,
    options: BuildOptions,
    stores: StoreFactory,
    progress: Callable[..., object] = lambda *_: None,
) -> tuple[Index, Summary]:
    """Build an index, and return it with its summary.

    `progress` receives the name of a stage, such as "keys", the amount that is done, and the total if known.
    """
    # The listing may take long, so everything that can be checked without it is checked first.
    source = stores.source(location)
    check_class_depth(options.class_depth)
    if output is not None:
        check_writable(output, stores)
    old = None if options.update is None else _as_index(options.update, stores)
    adds_columns = False
    if old is not None:
        options, adds_columns = _like_earlier(options, old)
    classes = _given_classes(options, old, stores)
    class_ids = ids_of(classes)
    label_column = options.label_options.label_column
    if options.labels is None and options.label_options != LabelFileOptions(label_column=label_column):
        raise UsageError(_NO_LABEL_FILE)
    labels = None if options.labels is None else LabelFile(options.labels, options.label_options, stores)
    if labels and output is not None and os.path.realpath(output) in map(os.path.realpath, labels.locations):
        raise UsageError("The index would overwrite the label file. Give it another name.")
    source = stores.pinned(source)
    listing_stores = stores.with_versions() if options.versions else stores
    named, given_source = sources.find_named_archives(source, listing_stores), source
    source = named.folder if named else source
    pairs = parse_pairs(
        options.pair, options.optional_pair, source, labels.column_names if labels else [], bool(named)
    )
    boxes = None
    if options.boxes is not None:
        if options.class_depth:
            raise UsageError("The annotations give the classes. Drop --class-depth.")
        boxes, classes = parse_boxes(options.boxes, source, output, stores, classes, bool(named)), None
    patterns = [rule.pattern for rule in (*pairs, boxes) if rule and rule.pattern]
    key_filter = KeyFilter(options.include, options.exclude, patterns, None if named else options.archives)
    inventory = None if options.inventory is None else Inventory(options.inventory, stores, options.versions)
    json_fields = JsonFields(options.json_columns) if options.json_columns else None
    chooses_archives = named or options.archives or options.include or labels or boxes
    rereads = bool(labels or pairs or boxes or adds_columns)
    update = None if old is None else Update(old, source, key_filter, rereads, relabels=bool(labels))
    scan_options = ScanOptions(options.sizes, json_fields, update, one_split=not chooses_archives)
    on_page, on_scan = partial(progress, "keys"), partial(progress, "bytes")

    # An empty folder gets a label, as in ImageFolder, only if there is no label file and no pair.
    with_folders = not (labels or pairs)
    objects, folders, summary, samples = find_contents(
        named or source, key_filter, listing_stores, inventory, with_folders, scan_options, on_page, on_scan
    )
    if label_column is not None and not (labels or samples):
        raise UsageError(_NO_LABEL_FILE)
    if samples and output is not None:
        archives = samples.members.keys_with_members() + (update.unscanned if update else [])
        _check_spares_archives(output, source, archives, stores)
    if not len(objects["key"]) and update and update.unscanned:
        return _saved(update.merge(None, summary), output, stores), summary
    if not len(objects["key"]):
        raise BadIndexError(_explain_empty_listing(given_source, summary))
    if inventory and not inventory.has_etags:
        summary.warnings.append("The inventory has no ETag field, so the objects cannot be cached.")

    def image_paths() -> ImagePaths:
        if named and named.is_single:
            return ImagePaths(objects["key"], given_source)
        return ImagePaths(objects["key"], source, samples.inner_names(objects) if samples else None)

    if not labels:
        objects[IS_OTHER_IMAGE] = key_filter.are_other_images(objects["key"])
    class_names: Sequence[str] | None
    class_names, depth, sort = None, options.class_depth, labels is None
    if labels:
        class_names = labels.attach(objects, image_paths(), classes, summary, depth)
        # A list's columns are known only now.
        pairs = parse_pairs(options.pair, options.optional_pair, source, labels.column_names, bool(named))
    if boxes and class_names:
        raise UsageError("The annotations give the classes. To only choose images, add --label-column none.")
    if class_names is None:
        depth = 0 if boxes else depth
        if samples:
            earlier = update.inner_names if update else []
            request = LabellingOptions(
                None if labels else label_column, depth, classes, folders, sort, earlier
            )
            class_names = samples.label(objects, request)
        else:
            class_names = label_by_folder(objects, folders, classes, summary, sort=sort, class_depth=depth)
    objects.pop(IS_OTHER_IMAGE, None)
    for pair in pairs:
        pair.attach(objects, inventory or listing_stores, summary, listing_stores, samples)
    if boxes:
        images = ImagesToAnnotate(
            objects, source, image_paths(), samples, inventory or stores, is_subset=bool(labels)
        )
        class_names = boxes.attach(images, summary)
    if samples:
        samples.finish(objects)
    if json_fields and not json_fields.is_done:
        _add_json_columns(objects, json_fields, stores, summary)
    if options.sizes:
        if update:
            update.lend_sizes(objects)
        add_sizes(objects, source, stores, summary, partial(progress, "headers"))

    objects["source"] = schema.constant_column(source, len(objects["key"]))
    table = pa.table({name: objects[name] for name in (*schema.COLUMNS, *objects)})
    table = schema.with_classes(table, class_names, class_ids)
    if update:
        table = update.merge(Index.from_table(table).table, summary)
    return _saved(table, output, stores), summary


def _like_earlier(options: BuildOptions, old: Index) -> tuple[BuildOptions, bool]:
    """Return `options` with the sizes and versions that `old` has, and whether they add anything to it."""
    columns = old.table.column_names
    has_sizes = ORIENTATION in columns
    has_versions = bool(pc.any(pc.match_substring(old.table["etag"], VERSION_MARK)).as_py())
    fields = JsonFields(options.json_columns).names if options.json_columns else []
    adds_fields = not set(fields).issubset(name.rstrip("_") for name in columns)
    adds_more = adds_fields or (options.sizes and not has_sizes) or (options.versions and not has_versions)
    options = options._replace(sizes=options.sizes or has_sizes, versions=options.versions or has_versions)
    return options, adds_more


def _given_classes(options: BuildOptions, old: Index | None, stores: StoreFactory) -> GivenClasses | None:
    """Return the classes of --classes-from, or else those of the index in --update."""
    if options.classes_from is not None:
        classes = _classes_of(options.classes_from, stores)
        classes.may_grow = options.append_classes
    elif old is not None:
        classes = GivenClasses(classes_to_keep(old), schema.class_ids(old.table))
        classes.may_grow = True
    elif options.append_classes:
        raise UsageError("--append-classes adds to the classes of --classes-from. Pass that too.")
    else:
        return None
    return classes or None


def _saved(table: pa.Table, output: Location | None, stores: StoreFactory) -> Index:
    index = Index.from_table(table)
    if output is not None:
        index.save(output, s3=stores.s3, filesystem=stores.filesystem)
    return index


def _as_index(index: Index | Location, stores: StoreFactory) -> Index:
    return (
        index if isinstance(index, Index) else Index.open(index, s3=stores.s3, filesystem=stores.filesystem)
    )


def open_index(index: Index | Location, stores: StoreFactory, **listing_options: Any) -> Index:
    """Resolve a dataset's `index` argument: an Index, an index file, or a folder or archives to index now.

    `listing_options` are arguments of `build_index`. They must be None unless a folder is listed.
    """
    is_url, text = (False, "") if isinstance(index, Index) else (remote.is_url(index), os.fspath(index))
    if is_url:
        is_folder = text.count("/") == 2 or "." not in text.rpartition("/")[2]
    else:
        is_folder = text.endswith("/") or os.path.isdir(os.path.expanduser(text))
    if is_folder or sources.reads_like_archives(text):
        return build_index(text, s3=stores.s3, filesystem=stores.filesystem, **listing_options)
    if given := [name for name, value in listing_options.items() if value is not None]:
        raise UsageError(f"{given[0]} applies when a prefix is listed. Pass it when you build the index.")
    if isinstance(index, Index):
        return index
    return Index.open(index, s3=stores.s3, filesystem=stores.filesystem)


def check_writable(output: Location, stores: StoreFactory) -> None:
    """Raise an error now, before a long listing, if an index clearly cannot be saved to `output`."""
    if remote.is_url(output):
        with stores.file(str(output)):
            pass  # This checks only the URL. Only an upload would show whether uploads are allowed.
    else:
        parquet.check_writable(Path(output).expanduser())


def _add_json_columns(objects: Columns, fields: JsonFields, stores: StoreFactory, summary: Summary) -> None:
    """Fetch the partners of the first pair of `.json` files, and copy their `fields` into columns."""
    for pair in schema.pair_names(list(objects)):
        keys = objects[schema.pair_column(pair, "key")]
        if (is_json := pc.ends_with(keys, ".json", ignore_case=True)).true_count:
            break
    else:
        raise UsageError(
            "--json-columns needs a .json partner for each image. Outside tar files, name it with "
            "--pair json='{path}.json'."
        )
    roles = [role for role in ("key", "size", "etag", *schema.MEMBER_COLUMNS) if f"{pair}_{role}" in objects]
    files = {role: objects[schema.pair_column(pair, role)].filter(is_json) for role in roles}
    source = objects[schema.pair_column(pair, "source")][0].as_py()
    texts = [fields.pick(data) for _, data in read_files(source, files, stores, MAX_JSON_BYTES)]
    text = pa.large_string()
    picked = pc.replace_with_mask(pa.nulls(len(keys), text), is_json, pa.array(texts, text))
    for name, values in fields.columns(picked, keys, summary).items():
        objects[schema.free_name(name, objects)] = values


def _check_spares_archives(output: Location, source: str, keys: list[str], stores: StoreFactory) -> None:
    """Refuse to save the index over a file of images. Both may well be called train.parquet."""

    def resolve(url: str) -> str:
        return url if scheme_of(url) else os.path.realpath(url)

    target = (
        stores.pinned(stores.source(output))[:-1] if remote.is_url(output) else os.path.expanduser(output)
    )
    if resolve(target) in (resolve(source + key) for key in keys):
        raise UsageError("The index would overwrite an archive that holds its images. Give it another name.")


def _classes_of(index: Index | Location, stores: StoreFactory) -> GivenClasses:
    if not isinstance(index, Index):
        if str(index).lower().endswith(CLASS_LIST_EXTENSIONS):
            return read_class_list(index, stores)
        if str(index).lower().endswith(YAML_EXTENSIONS):
            return YamlClasses(os.fspath(index), stores)
    index = _as_index(index, stores)
    if index.classes:
        return GivenClasses(index.classes, schema.class_ids(index.table))
    raise UsageError("The index in --classes-from has no classes. Pass the index of the training set.")


def _explain_empty_listing(source: str, summary: Summary) -> str:
    if not summary.listed:
        return (
            f"There are no objects under {printable(source)}. Check the prefix: it must name a folder "
            "or archives, and letter case matters."
        ) + ("" if scheme_of(source) else " A bucket is written as s3://bucket/prefix.")
    advice = "An image has an extension that Pillow opens. To index other files, use --include '*.npy'."
    return (
        f"There are no images under {printable(source)}. Left out: {'; '.join(summary.describe_skipped())}. "
        f"{summary.glob_advice() if summary.unmatched_globs else advice}"
    )
