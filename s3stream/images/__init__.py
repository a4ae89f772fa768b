"""Decoding and resizing of images, on the CPU and on a GPU."""

from s3stream.images.decoding import ImageDecoder, pixels_of
from s3stream.images.jpeg import Pixels
from s3stream.images.resizing import Box, copy_to_planes, filter_name, resize, resize_into

__all__ = [
    "Box",
    "ImageDecoder",
    "Pixels",
    "copy_to_planes",
    "filter_name",
    "pixels_of",
    "resize",
    "resize_into",
]
