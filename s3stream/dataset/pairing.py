"""Keeping an image and its partner in line with each other."""

from __future__ import annotations

import re
import sys

import numpy as np
import torch
from PIL import Image

from s3stream.dataset.targets import Targets
from s3stream.index import Index, schema


def as_mask_for(transforms: object, name: str, partner: object) -> object:
    """torchvision's v2 transforms would take a bare mask for a second image, and blend its values."""
    is_v2 = type(transforms).__module__.startswith("torchvision.transforms.v2")
    if is_v2 and isinstance(partner, Image.Image) and _is_mask(name, partner):
        planes = np.atleast_3d(np.asarray(partner)).transpose(2, 0, 1)
        kind = np.uint8 if planes.itemsize == 1 else np.float32 if planes.dtype.kind == "f" else np.int32
        return sys.modules["torchvision.tv_tensors"].Mask(torch.from_numpy(planes.astype(kind, order="C")))
    return partner


def misfit(image: object, name: str, partner: object) -> str:
    """What to say if a partner has another shape than its image, or a mask another size."""
    if (
        not isinstance(image, Image.Image)
        or not isinstance(partner, Image.Image)
        or image.size == partner.size
    ):
        return ""
    is_alike = abs(image.width * partner.height - image.height * partner.width) <= 2 * max(
        *image.size, *partner.size
    )
    if is_alike and "mask" not in name.lower():
        return ""
    return (
        f"is {image.width}x{image.height} and its {name} {partner.width}x{partner.height}, so they may not "
        "line up. If one lies sideways, change exif_transpose; else resize them alike in `transforms`."
    )


def slip(index: Index, targets: Targets, transform: object, transforms: object) -> str:
    """What to say if the arguments look like a slip of the pen."""
    if targets.pairs and (
        moves := re.search(r"Random\w*(Crop|Flip|Rotation|Affine|Perspective)", repr(transform))
    ):
        return f"The {moves[0]} in `transform` moves the image and not its partner. Pass it in `transforms`."
    if transforms and targets.names == ["label"] and (pairs := schema.pairs_in(index.table.column_names)):
        return f"`transforms` gets the label, not the partner. For that, pass target={pairs[0]!r}."
    return ""


def _is_mask(name: str, partner: Image.Image) -> bool:
    return len(partner.getbands()) == 1 or "mask" in name.lower()
