"""The dataset's `target` argument: which values go with each image."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from s3stream.dataset.targets.layout import SampleLayout, Target
from s3stream.dataset.targets.lists import with_sample_lists
from s3stream.errors import UsageError, printable
from s3stream.index import Index, schema
from s3stream.index.object_columns import has_objects
from s3stream.indexing.summary import abbreviate_list

OBJECTS, ORIGINAL_SIZE, CROP_OFFSET = "objects", "original_size", "crop_offset"


class TargetLookup:
    """Looks up the target of a row: a label, another column of the index, a partner file, or several."""

    def __init__(self, index: Index, layout: SampleLayout) -> None:
        self._index, self._target, self.layout = index, layout.target, layout
        names = self.names_in(layout)
        table, pairs = index.table, schema.pair_names(index.table.column_names)
        objects = [OBJECTS] if has_objects(table.column_names) else []
        measured = [
            name for name in (ORIGINAL_SIZE, CROP_OFFSET) if name not in (*table.column_names, *pairs)
        ]
        known = [*pairs, *objects, "row", *measured, *dict.fromkeys(table.column_names)]
        for name in names:
            if not isinstance(name, str) or name not in known:
                advice = " For boxes, build the index with --boxes." if name == OBJECTS else ""
                choices = abbreviate_list(known, 60)
                raise UsageError(
                    f"The index has no target {name!r}. Give one, or a list, of: {choices}.{advice}"
                )
        self.names: list[str] = list(map(str, names))
        self.pairs = [name for name in pairs if name in self.names]
        self.has_objects = bool(objects) and OBJECTS in self.names
        self.measured = [name for name in measured if name in self.names]
        """The targets that reading a sample finds out. They are kept among its partners."""
        in_table = [name for name in self.names if name not in (*pairs, *objects, *measured)]
        self._getters = {name: self._getter(name) for name in in_table}

    @staticmethod
    def names_in(layout: SampleLayout) -> list[Any]:
        targets = layout.target.values() if isinstance(layout.target, Mapping) else [layout.target]
        return [] if layout.target is None else [name for target in targets for name in _names_in(target)]

    def of(self, row: int, partners: Mapping[str, Any]) -> Any:
        if isinstance(name := self._target, str):
            return partners[name] if name in partners else self._getters[name](row)

        def value(target: Target) -> Any:
            if isinstance(target, str):
                return partners[target] if target in partners else self._getters[target](row)
            return tuple(map(value, target))

        if isinstance(self._target, Mapping):
            return {key: value(target) for key, target in self._target.items()}
        return None if self._target is None else value(self._target)

    def __reduce__(self) -> tuple[Any, ...]:
        return TargetLookup, (self._index, self.layout)

    def _getter(self, name: str) -> Callable[[int], Any]:
        """Return the function that reads a row's value from a column, in a type that torch can collate."""
        table = self._index.table
        if name == "row":
            return int
        if name == "label" and schema.is_multilabel(table.schema):
            return partial(_multi_hot, schema.as_array(table["labels"]), len(schema.class_names(table)))
        is_scored = any(schema.is_score_column(field.name, field.type) for field in table.schema)
        if name == "label" and is_scored and not schema.class_names(table):
            name = "label_"
        values = schema.as_array(table.column(table.column_names.index(name)))
        dtype = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        if schema.is_list(dtype) and _is_number(dtype.value_type) and not values.null_count:
            return lambda row: torch.tensor(values[row].values.to_numpy(zero_copy_only=False))
        if pa.types.is_temporal(dtype):  # torch cannot collate dates.
            return lambda row: "" if (value := values[row].as_py()) is None else str(value)
        if pa.types.is_decimal(dtype) or (_is_number(dtype) and values.null_count):
            return lambda row: math.nan if (value := values[row].as_py()) is None else float(value)
        if pa.types.is_string(dtype) or pa.types.is_large_string(dtype):
            return lambda row: values[row].as_py() or ""
        if values.null_count:
            row = pc.index(values.is_null(), True).as_py()
            problem = printable(f"The target '{name}' is empty for {self._index.key(row)}.")
            raise UsageError(f"{problem} Fill it, or `select` other rows.")
        if pa.types.is_integer(values.type):
            return values.to_numpy().item  # type: ignore[no-any-return]
        return lambda row: with_sample_lists(values[row].as_py())


def multi_hot_matrix(index: Index) -> NDArray[np.int64]:
    """Return a matrix with a row for each sample, which has a 1 for each of the sample's classes."""
    labels = schema.as_array(index.table["labels"])
    matrix = np.zeros((len(labels), len(schema.class_names(index.table))), np.int64)
    matrix[schema.list_rows(labels), labels.flatten().to_numpy()] = 1
    matrix.flags.writeable = False
    return matrix


def _names_in(target: Any) -> list[Any]:
    return list(target) if isinstance(target, list | tuple) and target else [target]


def _is_number(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_boolean(dtype))


def _multi_hot(labels: pa.Array, classes: int, row: int) -> torch.Tensor:
    vector = np.zeros(classes, np.float32)
    vector[labels[row].as_py() or []] = 1
    return torch.from_numpy(vector)
