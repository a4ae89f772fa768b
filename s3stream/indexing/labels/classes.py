"""The encoding of a label file's labels as class numbers."""

import re
import unicodedata
from collections.abc import Callable, Set
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, printable
from s3stream.index.class_names import NumberedClasses, shortest_form
from s3stream.index.schema import MAX_CLASSES, UNLABELLED
from s3stream.indexing.labels.class_list import fit_classes, ids_of, may_grow, refuse_unknown_classes
from s3stream.indexing.labels.column_roles import name_in_index
from s3stream.indexing.labels.table import MISSING_MARKERS
from s3stream.indexing.summary import Summary, abbreviate_list

EMPTY_LABELS = ("", "#N/A")

# `3.0` is a whole number, but `1.000` and `1,000` may mean a thousand, so they do not match.
_INTEGER = re.compile(r"([-+]?\d{1,30})(?:[.,](?:0{0,2}|0{4,}))?", re.ASCII)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?", re.ASCII)
_UNLIKELY_CLASSES = set(MISSING_MARKERS) - {"none"}

_Encoding = tuple[dict[str, int], list[str]]  # Each label's class number, and the class names.


@dataclass
class LabelEncoder:
    """Turns labels into class numbers. Integers keep their values, and names are numbered in sort order.

    Both choices count the labels `elsewhere` too, so that all splits of one file get the same numbers.
    """

    labels: pa.Array
    classes: list[str] | None  # The classes of --classes-from, if it was given.
    column: str
    describe_row: Callable[[int], str]  # Says where a position of `labels` is in the file, as in "line 3".
    summary: Summary
    is_chosen: bool  # The user has named the column with --label-column.
    elsewhere: Set[str] = frozenset()  # The labels of the file's rows that have no image here.

    def warn(self, message: str) -> None:
        self.summary.warnings.append(message)

    def doubt(self, problem: str, remedy: str) -> None:
        """Refuse labels that are likely to be misread, unless the user has vouched for them."""
        if not self.is_chosen and self.classes is None:
            escape = f"If the classes are right as they are, pass --label-column '{self.column}'."
            raise BadIndexError(printable(f"{problem} {remedy} {escape}"))
        self.warn(f"{problem} {remedy}")

    def encode(self) -> tuple[pa.Array, list[str]]:
        """Return `(class number of each label, class names)`. An empty label's number is null."""
        encoded = self.labels.dictionary_encode()
        texts: list[str] = encoded.dictionary.to_pylist()
        in_file = {text for text in (*texts, *self.elsewhere) if text.lower() not in MISSING_MARKERS}
        present = [text for text in texts if text in in_file]
        integers = {text: int(match[1]) for text in in_file if (match := _INTEGER.fullmatch(text))}
        words = {text for text in in_file if not _NUMBER.fullmatch(text)}
        are_numbers = 2 * len(words) < len(in_file) and words.isdisjoint(present)
        if are_numbers and (invalid := [text for text in present if integers.get(text, -2) < UNLABELLED]):
            target = "label" if self.column == "label" else name_in_index(self.column)
            raise BadIndexError(
                f"The label {self._quote(invalid[0])} is negative or fractional, so it is not a class. To "
                f"predict it, pass --label-column none, and give the dataset target={target!r}."
            )
        if not are_numbers or max(integers.values(), default=0) >= MAX_CLASSES:
            numbers, classes = self._encode_names(set(texts).difference(EMPTY_LABELS), integers)
        elif present:
            numbers, classes = self._encode_integers({text: integers[text] for text in present})
        else:
            numbers, classes = {}, []
        return pa.array([numbers.get(text) for text in texts], pa.int32()).take(encoded.indices), classes

    def _encode_integers(self, integers: dict[str, int]) -> _Encoding:
        classes, highest = self.classes, max(integers, key=integers.__getitem__)
        count = integers[highest] + 1
        if unlabelled := [text for text, value in integers.items() if value == UNLABELLED]:
            self.warn(f"The label {self._quote(unlabelled[0])} keeps its value, which means 'no class'.")
        if classes is None:
            if count > 1001 + 10 * len(integers):
                result = f"there are {count:,} classes, most of them empty"
                self.warn(f"The label {self._quote(highest)} keeps its value, so {result}.")
            return integers, shortest_form(NumberedClasses(count), len(integers))  # type: ignore[return-value]
        ids = ids_of(classes)
        if ids or all(map(_INTEGER.fullmatch, classes)):  # Folders named 0, 1, 10, 2 have that order.
            matches = map(_INTEGER.fullmatch, [*map(str, ids), *classes[len(ids) :]])
            numbers = {int(match[1]): number for number, match in enumerate(matches) if match}
            numbers.setdefault(UNLABELLED, UNLABELLED)
            unknown = {text for text, value in integers.items() if value not in numbers}
            if may_grow(classes):
                added = sorted({integers[text] for text in unknown})
                numbers.update((value, number) for number, value in enumerate(added, len(classes)))
                classes, unknown = [*classes, *map(str, added)], set()
            refuse_unknown_classes(unknown)
            return {text: numbers[value] for text, value in integers.items()}, classes
        if set(integers) <= set(classes):
            return {name: number for number, name in enumerate(classes)}, classes
        if may_grow(classes):
            return integers, [*classes, *map(str, range(len(classes), count))]
        if count > len(classes):
            raise BadIndexError(
                f"The label {self._quote(highest)} is too high for the {len(classes):,} classes "
                f"in --classes-from. Fix the labels, or pass --append-classes."
            )
        return integers, classes

    def _encode_names(self, names: set[str], integers: dict[str, int]) -> _Encoding:
        """Return `({name: class number}, class names)`, in the order of `self.classes`, or else sorted.

        `integers` maps the file's whole numbers to their values. It is used only for warnings.
        """
        absent = self._absent_classes(names)
        words, result = sorted(names - integers.keys()), "treated as names, and numbered from 0"
        word_count = len((names | absent) - integers.keys())
        if integers and not word_count and self.classes is None:
            highest = max(integers, key=integers.__getitem__)
            self.warn(f"Labels as high as {self._quote(highest)} are {result}.")
        elif words and len(integers) > word_count:
            self.doubt(
                f"The labels are numbers, except for {self._quote(words[0])}, so all are {result}.",
                "Fix that cell, or index the other splits with --classes-from and this index.",
            )
        elif markers := list(filter(_may_mean_no_label, words)):
            advice = "If it means that there is no label, empty that cell, or pass --label-column none."
            self.doubt(f"The label {self._quote(markers[0])} is treated as a class.", advice)
        first_spellings: dict[str, str] = {}
        for word in words:
            if (first := first_spellings.setdefault(_normalise_spelling(word), word)) != word:
                both = f"{self._quote(first)} and {self._quote(word)}"
                self.doubt(
                    f"The labels {both} are spelt nearly alike, but are two classes.", "Spell them alike."
                )
                break
        if self.classes is None:
            # A split with no `NA` takes it for no label. At the end, such a class shifts no other.
            classes = sorted(names | absent, key=lambda name: (_may_mean_no_label(name), name))
        else:
            classes = fit_classes(self.classes, names)
        return {name: number for number, name in enumerate(classes) if name in names}, classes

    def _absent_classes(self, names: set[str]) -> set[str]:
        """Return the classes that only other splits have, and report them."""
        absent = set(self.elsewhere).difference(names, EMPTY_LABELS)
        markers = set() if any(map(_may_mean_no_label, names)) else set(filter(_may_mean_no_label, absent))
        if markers and self.is_chosen:
            self.warn(
                f"{abbreviate_list(sorted(markers))} is taken for no label, as no image here has it. "
                "If it is a class, pass --classes-from with the index of a split that has it."
            )
        if absent := absent - markers:
            note = f"these classes have no image here: {abbreviate_list(sorted(absent))}"
            self.summary.notes.append(("labels", note))
        return absent

    def _quote(self, label: str) -> str:
        position = pc.index(self.labels, label).as_py()
        place = self.describe_row(position) if position >= 0 else "in a row with no image here"
        return printable(f"'{label[:100]}' ({place})")


def _may_mean_no_label(text: str) -> bool:
    return text.lower() in _UNLIKELY_CLASSES


def _normalise_spelling(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).rstrip(".,;")
