"""Keeps a dataset from using pixels that version 0.1 cached for files that are now decoded differently.

That version ignored the declared depth of TIFF and PNG files. Its entries have the same names as today's, so
that an old cache still gives hits, but they have no notes. Such an entry is judged by its key and its pixels.
"""

from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from s3stream.dataset.column import DatasetFileSource
from s3stream.dataset.decoded import DecodedFile
from s3stream.dataset.preprocessor import Preprocessor
from s3stream.errors import DecodeError
from s3stream.images.bit_depth import is_high_depth_grey
from s3stream.index.rows import ObjectLocations
from s3stream.reading import DecodeSteps

_EIGHT_BIT_EXTENSIONS = (".jpg", ".jpeg", ".webp", ".bmp")


class ImageFileSource(DatasetFileSource):
    """The `DatasetFileSource` of a dataset's images. It replaces cached pixels that may be outdated."""

    def read(self, plan: DecodeSteps, row: int, *, needs_full_shape: bool = False) -> Any:
        if self.caches_pixels:
            plan = plan._replace(finish=partial(self._check, row, needs_full_shape, plan.finish))
        return super().read(plan, row)

    def _check(self, row: int, needs_full_shape: bool, finish: Any, decoded: DecodedFile) -> Any:
        if decoded.warnings is None and (needs_full_shape or self._is_outdated(row, decoded.value)):
            raise DecodeError("its cached pixels are outdated")  # The reader then fetches the object.
        return finish(decoded) if finish else decoded

    def _is_outdated(self, row: int, value: Any) -> bool:
        key = self.rows.keys[row].as_py().lower()
        if self.preprocessor.custom_decoder or key.endswith(_EIGHT_BIT_EXTENSIONS):
            return False
        if _is_always_outdated(self.preprocessor, key):
            return True
        if isinstance(value, Image.Image) and is_high_depth_grey(value):
            return True  # The entry lacks the depth, which our crops need.
        if not isinstance(value, Image.Image | np.ndarray) or self.preprocessor.runs_user_code:
            return False
        # Values of 15 bits or fewer were scaled as if they had 16.
        return bool(np.atleast_3d(np.asarray(value))[..., :3].max() < 128)


def are_all_outdated(preprocessor: Preprocessor, rows: ObjectLocations) -> bool:
    """Return whether a sample of the rows can use no old pixels, so that entries had better get new names.

    Misses are fetched together, whereas outdated entries are found and fetched one at a time.
    """
    keys = (rows.keys[row].as_py().lower() for row in range(0, len(rows), len(rows) // 100 + 1))
    return preprocessor.custom_decoder is None and all(_is_always_outdated(preprocessor, key) for key in keys)


def _is_always_outdated(preprocessor: Preprocessor, key: str) -> bool:
    """Return whether the pixels cannot show if they are right: those of a TIFF, or after `preprocess`."""
    return key.endswith((".tif", ".tiff")) or (preprocessor.runs_user_code and key.endswith(".png"))
