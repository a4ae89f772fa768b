"""The default collation of our loader: torch's where that works, and lists where it does not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from s3stream import internals


@dataclass(frozen=True)
class Collator:
    """Collates samples. Values that cannot be stacked, such as images of different sizes, stay in a list."""

    stack: Callable[[list[Any]], torch.Tensor | None]
    has_objects: bool = False
    """Whether a target is "objects". Those always stay in a list, even if each image has as many."""

    def __call__(self, values: Sequence[Any], is_sample: bool = True) -> Any:
        if self._suits_torch(values):
            return internals.collate_with(values, self.stack)
        first = values[0]
        if not self._have_same_fields(values):
            return list(values)
        if isinstance(first, Mapping):
            return {key: self([value[key] for value in values], False) for key in first}
        if isinstance(first, tuple) or is_sample:
            fields = [self(field, False) for field in zip(*values, strict=True)]
            return type(first)(*fields) if hasattr(first, "_fields") else fields
        return list(values)

    def _suits_torch(self, values: Sequence[Any]) -> bool:
        first = values[0]
        if isinstance(first, int | float | str | bytes):
            is_text = isinstance(first, str | bytes)  # torch leaves text in a list, whatever follows it.
            return is_text or not any(isinstance(value, str | dict | list | None) for value in values)
        if internals.has_registered_collation(first):
            return True
        if isinstance(first, torch.Tensor | np.ndarray):
            return all(getattr(value, "shape", None) == first.shape for value in values)
        if isinstance(first, Mapping | Sequence):
            if not self._have_same_fields(values):
                return False
            keys = first if isinstance(first, Mapping) else range(len(first))
            return all(self._suits_torch([value[key] for value in values]) for key in keys)
        return not isinstance(first, Image.Image | None)

    def _have_same_fields(self, values: Sequence[Any]) -> bool:
        """Return whether the values are dicts with the same keys, or sequences of the same length."""
        first = values[0]
        if isinstance(first, Mapping):
            is_objects = self.has_objects and not isinstance(first.get("boxes", {}), Mapping)
            return not is_objects and all(
                isinstance(value, Mapping) and value.keys() == first.keys() for value in values
            )
        return all(
            isinstance(value, Sequence) and not isinstance(value, str | bytes) and len(value) == len(first)
            for value in values
        )
