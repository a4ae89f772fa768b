"""The `--boxes` option: it finds the annotations, and joins them to the listed images."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import AccessError, BadIndexError, UsageError, printable
from s3stream.index import object_columns as columns
from s3stream.index import schema
from s3stream.index.class_names import PLACEHOLDER_PREFIX, with_placeholders
from s3stream.index.files import remote
from s3stream.index.files.remote import Location
from s3stream.index.files.unpacked_size import MAX_FILE_BYTES
from s3stream.index.schema import IntArray
from s3stream.indexing.archives.member_table import members_below
from s3stream.indexing.archives.samples import ArchiveSamples
from s3stream.indexing.boxes import voc, yolo
from s3stream.indexing.boxes.annotations import Annotations
from s3stream.indexing.boxes.coco import CocoObjects
from s3stream.indexing.boxes.files import read_file, read_files, read_first
from s3stream.indexing.coco import CocoFile
from s3stream.indexing.inventory import Inventory
from s3stream.indexing.labels.class_list import ClassList, GivenClasses, ids_of
from s3stream.indexing.labels.table import normalise_name
from s3stream.indexing.listing import Columns, take_rows
from s3stream.indexing.pairs import FoundPartners, PairRule
from s3stream.indexing.paths import NO_MATCH, ImagePaths
from s3stream.indexing.summary import SkipReason, Summary, abbreviate_list
from s3stream.indexing.templates import KeyTemplate
from s3stream.indexing.user_files import home_of
from s3stream.store import RestartListing, StoreFactory, beside

YAML_EXTENSIONS = (".yaml", ".yml")
_MAX_SMALL_FILE_BYTES = 16 << 20
_SETTINGS_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_SETTINGS_LEVELS = 3  # `labels/train/` has its data.yaml two folders up.
_USAGE = (
    "--boxes takes a COCO file, or a template for each image's own file, such as 'labels/{stem}.txt' (YOLO) "
    "or 'Annotations/{stem}.xml' (Pascal VOC)."
)
_TEMPLATE_ADVICE = (
    "Fix the template of --boxes. For YOLO it is usually '../labels/{path}.txt' if the source is "
    "train/images, or '../../labels/train/{path}.txt' if it is images/train."
)
_MAX_LISTED_PAGES = 1000


class ImagesToAnnotate(NamedTuple):
    """The rows that are to get their objects, and where they were found."""

    objects: Columns
    source: str
    paths: ImagePaths
    samples: ArchiveSamples | None
    lister: StoreFactory | Inventory
    is_subset: bool
    """A label file has chosen some of the images, so annotations are expected to be left over."""


class AnnotationReader(Protocol):
    pattern: str | None
    """Keys below the source that match this regular expression are annotation files."""

    def attach(self, images: ImagesToAnnotate, summary: Summary) -> Sequence[str]:
        """Add the objects' columns to the images, drop any with no annotations, and return the classes."""


def parse_boxes(
    boxes: Location,
    source: str,
    output: Location | None,
    stores: StoreFactory,
    classes: list[str] | None,
    in_archive: bool,
) -> AnnotationReader:
    """Return the reader for `--boxes`. `classes` come from --classes-from."""
    remote.is_url(boxes)  # This refuses anything but a path or a URL.
    text = os.fspath(boxes)
    if "{" in text and text.lower().endswith((".txt", ".xml")):
        return _YoloOrVocReader(text, source, stores, classes, in_archive)
    if text.lower().endswith(".xml"):
        raise UsageError(f"{_USAGE} One XML file for all images is CVAT's own format. {voc.CVAT_ADVICE}")
    if "{" in text or not text.lower().endswith(".json"):
        raise UsageError(f"{_USAGE} {remote.describe(text)} is neither.")
    if output is not None and os.path.realpath(output) == os.path.realpath(text):
        raise UsageError("The index would overwrite the COCO file. Give it another name.")
    return _CocoReader(text, stores, classes)


class YamlClasses(GivenClasses):
    """The classes of a data.yaml that --classes-from names."""

    def __init__(self, location: str, stores: StoreFactory) -> None:
        self.settings = yolo.parse_settings(read_file(location, stores, _MAX_SMALL_FILE_BYTES), location)
        super().__init__(with_placeholders(self.settings.names, max(self.settings.names, default=-1) + 1))


class _CocoReader:
    pattern: str | None = None

    def __init__(self, location: str, stores: StoreFactory, classes: list[str] | None) -> None:
        self._subject, self._classes = f"The COCO file {remote.describe(location)}", classes
        self._file = CocoObjects(CocoFile(read_file(location, stores, MAX_FILE_BYTES), self._subject))
        self._home = home_of(location, stores)

    def attach(self, images: ImagesToAnnotate, summary: Summary) -> Sequence[str]:
        objects, names = images.objects, self._file.file_names
        _check_names_are_free(objects, columns.IMAGE_ID)
        matches = images.paths.match(names, schema.constant_column(self._home, len(names)))
        if not len(found := np.flatnonzero(matches != NO_MATCH)):
            raise BadIndexError(
                f"{self._subject} names none of the images. It has {abbreviate_list(names[:3].to_pylist())}, "
                f"and the source has {abbreviate_list(objects['key'][:3].to_pylist())}. Check both paths."
            )
        if sharing := _first_to_share(matches[found]):
            rows = found[sharing]
            one, other = self._file.image_ids.take(rows).to_pylist()
            message = (
                f"{self._subject} lists {objects['key'][matches[rows[0]]]} twice, with the ids {one!r} and "
                f"{other!r}. If it is one image, give all its annotations one id. If they are two, give each "
                "its own file_name."
            )
            raise BadIndexError(printable(message))
        if len(found) < len(names) and not images.is_subset:
            summary.skip(
                SkipReason.COCO_IMAGE_MISSING, names[int(matches.argmin())].as_py(), len(names) - len(found)
            )
        if len(unnamed := np.setdiff1d(np.arange(len(objects["key"])), matches)):
            summary.skip(SkipReason.NOT_ANNOTATED, objects["key"][unnamed[0]].as_py(), len(unnamed))
        take_rows(objects, matches[found])
        objects[columns.IMAGE_ID] = self._file.image_ids.take(found)
        annotations = self._file.annotations(found, summary)
        if self._classes is not None:
            annotations.renumber(self._classes)
        return annotations.attach(objects, summary)


class _YoloOrVocReader:
    def __init__(
        self,
        template: str,
        source: str,
        stores: StoreFactory,
        classes: list[str] | None,
        in_archive: bool,
    ) -> None:
        KeyTemplate(template, "--boxes", [])  # This checks the template, and names our flag in its errors.
        self._rule = PairRule("annotation", template, source, [], is_optional=True, in_archive=in_archive)
        self.pattern, self._extension = self._rule.pattern, template[-4:]
        self._stores, self._classes, self._is_yolo = stores, classes, self._extension.lower() == ".txt"

    def attach(self, images: ImagesToAnnotate, summary: Summary) -> Sequence[str]:
        objects = images.objects
        _check_names_are_free(objects)
        found = self._rule.find(objects, images.lister, self._stores, images.samples)
        self._check_matches(found, images, summary)
        has_file, files = np.asarray(found.matches.is_valid()), dict(found.columns)
        take_rows(files, found.matches.drop_null())
        contents = read_files(found.source, files, self._stores, _MAX_SMALL_FILE_BYTES)
        with contextlib.closing(contents):
            if self._is_yolo:  # An image with no label file, or an empty one, is a background.
                annotations = self._read_yolo(
                    yolo.YoloRows(contents), _folders_above(found.source, files), summary
                )
                counts, annotations.counts = annotations.counts, np.zeros(len(has_file), np.int64)
                annotations.counts[has_file] = counts
            else:
                annotations = voc.read_voc(contents, self._classes)
                if missing := found.matches.null_count:
                    summary.skip(
                        SkipReason.NOT_ANNOTATED, objects["key"][int(has_file.argmin())].as_py(), missing
                    )
                    take_rows(objects, np.flatnonzero(has_file))
        return annotations.attach(objects, summary)

    def _check_matches(self, found: FoundPartners, images: ImagesToAnnotate, summary: Summary) -> None:
        if found.archived:
            raise BadIndexError(printable(f"Files in {found.folder} are archived (GLACIER). Restore them."))
        keys = images.objects["key"]
        if found.matches.null_count == len(keys):
            listed = abbreviate_list(found.columns["key"][:3].to_pylist()) or "nothing"
            message = (
                f"No image has an annotation file. One image is {keys[0]}, and {found.folder} has {listed}."
            )
            raise BadIndexError(printable(f"{message} {_TEMPLATE_ADVICE}"))
        matches = found.matches.drop_null().to_numpy()
        if sharing := _first_to_share(matches):
            one, other = keys.filter(found.matches.is_valid()).take(sharing).to_pylist()
            raise BadIndexError(
                printable(f"{one} and {other} would get the same annotation file. Use {{path}} in --boxes, ")
                + "which keeps their folders, or leave one out with --exclude."
            )
        candidates = found.columns["key"]
        if images.samples and found.source == images.source:
            members = images.samples.members
            sizes = members.columns["size"].to_numpy() * members.has_verdict(SkipReason.PARTNER)
            named_alike = members.keys(np.flatnonzero(sizes))
            candidates = pc.unique(pa.concat_arrays([candidates, named_alike]))
        is_used = pc.is_in(candidates, found.columns["key"].take(matches))
        unused = candidates.filter(pc.and_not(pc.ends_with(candidates, self._extension), is_used)).to_pylist()
        unused = [key for key in unused if not key.endswith(_SETTINGS_NAMES)]
        if unused and not images.is_subset:
            summary.skip(SkipReason.UNUSED_ANNOTATION, min(unused), len(unused))

    def _read_yolo(self, rows: yolo.YoloRows, folders: list[str], summary: Summary) -> Annotations:
        given, own = self._classes, self._find_settings(folders, _SETTINGS_NAMES, summary)
        point_size = given.settings.point_size if isinstance(given, YamlClasses) else own.point_size
        if point_size is None and rows.may_be_poses:
            described = self._find_any_yaml(folders, summary)
            own, point_size = own if own.names else described, described.point_size
            if point_size is None and rows.may_be_polygons:
                raise BadIndexError(
                    "The label files could hold polygons, or boxes with keypoints. Pass the dataset's YAML "
                    "file with --classes-from. It has `kpt_shape` if they are keypoints."
                )
            point_size = rows.likely_point_size if point_size is None else point_size
        if not (own.names or given):
            summary.notes.append(("names", "no data.yaml was found; name it with --classes-from"))
        annotations = rows.annotations(own.names, point_size or 0)
        if given is not None and _shares_a_name(given, own.names.values()):
            annotations.renumber(given)
        elif given is not None:
            _name_numbers(annotations, given)
        return annotations

    def _find_settings(self, folders: list[str], names: Sequence[str], summary: Summary) -> yolo.YoloSettings:
        """Read the nearest data.yaml or list of names."""
        urls = [folder + name for folder, name in itertools.product(folders, names)]
        with contextlib.suppress(AccessError):  # The user may have no right to read the folders above.
            if found := read_first(urls, self._stores, _MAX_SMALL_FILE_BYTES):
                settings = yolo.parse_settings(found[1], found[0])
                summary.notes.append(("names", f"from {found[0]}"))
                if settings.point_size is None and (others := [name for name in names if _is_yaml(name)]):
                    with contextlib.suppress(BadIndexError):
                        described = self._find_settings(folders, others, Summary())
                        return settings._replace(point_size=described.point_size)
                return settings
        return yolo.YoloSettings({})

    def _find_any_yaml(self, folders: list[str], summary: Summary) -> yolo.YoloSettings:
        """Read the nearest YAML file of any name that has classes. That takes a listing."""
        for folder in folders:
            for name in sorted(filter(_is_yaml, _file_names(folder, self._stores))):
                with contextlib.suppress(BadIndexError):
                    return self._find_settings([folder], [name], summary)
        return yolo.YoloSettings({})


def _is_yaml(name: str) -> bool:
    return name.lower().endswith(YAML_EXTENSIONS)


def _shares_a_name(given: list[str], names: Iterable[str]) -> bool:
    fields = given.candidates if isinstance(given, ClassList) else [given]
    real_names = {normalise_name(name) for name in names if not name.startswith(PLACEHOLDER_PREFIX)}
    return not real_names.isdisjoint(map(normalise_name, itertools.chain(*fields)))


def _name_numbers(annotations: Annotations, given: list[str]) -> None:
    """Name YOLO's numbers by --classes-from, if nothing else says which of its classes they mean."""
    numbers = ids_of(given)
    if numbers and numbers != list(range(len(numbers))):
        annotations.names = dict(zip(numbers, given, strict=False))
        annotations.renumber(given)
        return
    starts_with_background = not isinstance(given, YamlClasses) and normalise_name(given[0]) == "background"
    if starts_with_background and (annotations.labels == 0).any():
        raise BadIndexError(
            "The label files have objects of class 0, which --classes-from calls the background. To renumber "
            "them, name the files' own classes in a data.yaml or a classes.txt beside the label files."
        )
    annotations.names = dict(enumerate(given))


def _first_to_share(matches: IntArray) -> list[int]:
    """Return the positions of two equal `matches`, or none if all differ."""
    shared = matches[np.bincount(matches)[matches] > 1]
    return np.flatnonzero(matches == shared[0])[:2].tolist() if len(shared) else []


def _file_names(folder: str, stores: StoreFactory) -> list[str]:
    """Return the names of the files in a folder, which may lie in an archive. A long listing is cut off."""
    keys: list[str] = []
    if archived := members_below(folder, stores):
        keys = [(archived[0] + key).removeprefix(folder) for key in archived[1]["key"].to_pylist()]
    else:
        with stores.opened(folder) as store, contextlib.suppress(AccessError, UsageError, RestartListing):
            for page in itertools.islice(store.pages(lambda _: False), _MAX_LISTED_PAGES):
                keys += [listed.key for listed in page]
    return [key for key in keys if "/" not in key]


def _folders_above(source: str, files: Columns) -> list[str]:
    """Return the folder of the label files, and the folders above it that may hold a data.yaml."""
    key, archive = files["key"][0].as_py(), files["archive"][0].as_py() if "archive" in files else None
    first = source + (f"{archive}/{key}" if archive and not key.startswith(f"{archive}/") else key)
    return list(
        filter(None, (beside(first[: first.rfind("/") + 1], "../" * up) for up in range(_SETTINGS_LEVELS)))
    )


def _check_names_are_free(objects: Columns, *more: str) -> None:
    if taken := [name for name in (*columns.TYPES, *more) if name in objects]:
        raise UsageError(f"The labels or archives already have a column '{taken[0]}', which --boxes needs.")
