"""What a worker sends in place of a batch's images."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.transforms.crops import Geometry

JPEG, PIXELS, RESIDENT = range(3)

_SOURCE = ("kind", "part", "row", "start", "length", "stored_height", "stored_width", "orientation", "shrink")
ORDER = np.dtype([(name, np.int64) for name in (*_SOURCE, "base_height", "base_width", *Geometry._fields)])
"""One sample: where it lies, its shape once it is upright and at `short_side`, and the crop of that."""

Orders = NDArray[Any]


class Parcel:
    """No tuple or dataclass, or its JPEGs would be copied to the device with the batch's other tensors."""

    def __init__(
        self, orders: Orders, jpegs: torch.Tensor, pixels: torch.Tensor, size: tuple[int, int], is_cubic: bool
    ) -> None:
        self.orders, self.jpegs, self.pixels, self.size, self.is_cubic = orders, jpegs, pixels, size, is_cubic
