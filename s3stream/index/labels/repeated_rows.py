"""Several rows of a label file that name the same image, such as its captions or its boxes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.index.schema import IntArray


class LabelRowsByImage:
    """Groups rows by the object that they name. The groups are in the order of their first rows."""

    def __init__(self, objects: IntArray) -> None:
        _, firsts, group = np.unique(objects, return_index=True, return_inverse=True)
        self._first_of_row = firsts[group]
        self.firsts: IntArray = np.sort(firsts)
        self.repeats: IntArray = np.flatnonzero(self._first_of_row != np.arange(len(objects)))

    def group_of_row(self) -> IntArray:
        return np.searchsorted(self.firsts, self._first_of_row)

    def first_difference(self, values: pa.Array) -> tuple[int, int] | None:
        """Return the first two rows of one image that differ in `values`, if there are any."""
        if not len(self.repeats):
            return None
        if pa.types.is_floating(values.type):  # NaN would differ from itself.
            values = pc.if_else(pc.is_nan(values), pa.scalar(None, values.type), values)
        originals = self._first_of_row[self.repeats]
        left, right = values.take(originals), values.take(self.repeats)
        if left.equals(right):
            return None
        i = next(i for i in range(len(left)) if not left[i : i + 1].equals(right[i : i + 1]))
        return int(originals[i]), int(self.repeats[i])

    def as_lists(self, columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
        """Turn each column into a list for each image. The lists of one image are equally long.

        A row that is empty in all of `columns` adds nothing, so an image with no box gets empty lists.
        """
        rows = np.flatnonzero(np.logical_or.reduce(list(map(_is_filled, columns.values()))))
        groups = self.group_of_row()[rows]
        order = np.argsort(groups, kind="stable")
        offsets = np.searchsorted(groups[order], np.arange(len(self.firsts) + 1))
        return {
            name: pa.LargeListArray.from_arrays(offsets, v.take(rows[order])) for name, v in columns.items()
        }


def _is_filled(values: pa.Array) -> "np.typing.NDArray[np.bool_]":
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        return np.asarray(pc.not_equal(values, "").fill_null(False))
    return ~np.asarray(values.is_null(nan_is_null=True))
