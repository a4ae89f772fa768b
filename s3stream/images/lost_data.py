"""The warnings for files that `mode=None` cannot keep as they are stored, each with a decoder to paste."""

import io

from PIL import Image

_TIFF_DECODER = """\
import io, tifffile  # pip install tifffile imagecodecs
def decode(data):
    return tifffile.imread(io.BytesIO(data))"""
_OPENCV_DECODER = """\
import cv2, numpy as np  # pip install opencv-python-headless
def decode(data):
    array = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return array if array.ndim == 2 else array[..., [2, 1, 0, 3][: array.shape[2]]]"""
_FRAMES_DECODER = """\
import io, numpy as np, PIL.Image, PIL.ImageSequence
def decode(data):
    frames = PIL.ImageSequence.Iterator(PIL.Image.open(io.BytesIO(data)))
    return np.stack([np.array({}) for frame in frames])"""


def lost_data_warning(image: Image.Image, data: bytes, is_16_bit_colour: bool, is_partner: bool) -> str:
    """Return a warning if the PIL image lacks some of its file's bits or pages, and else ""."""
    if is_16_bit_colour:
        problem = "has 16-bit colour, of which Pillow keeps 8 bits"
        decoder = _TIFF_DECODER if image.format == "TIFF" else _OPENCV_DECODER
    elif _has_pages(image, data):
        problem = "has several pages or frames, of which only the first is read"
        # The first frame of a GIF has a palette, and the later ones have none.
        decoder = _FRAMES_DECODER.format('frame.convert("RGB")' if image.format == "GIF" else "frame")
    else:
        return ""
    if is_partner:
        return f"A {image.format} partner {problem}. To get all of it, save such partners as .npy files."
    return (
        f"A {image.format} file {problem}. To get all of it as an array, pass decoder=decode in place of "
        f"mode=None:\n\n{decoder}\n"
    )


def _has_pages(image: Image.Image, data: bytes) -> bool:
    if image.format != "GIF":
        # The further images in a camera's JPEG are previews, and those of a Photoshop file are its layers.
        return image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False)
    try:  # Pillow reads past the first frame to find out, and damage there must not spoil that frame.
        return getattr(Image.open(io.BytesIO(data)), "is_animated", False)
    except Exception:
        return False
