"""From bytes to pixels."""

from s3stream.images.decoding import ImageDecoder, pixels_of
from s3stream.images.jpeg import Pixels
from s3stream.images.resizing import Box, filter_name, resize

__all__ = ["Box", "ImageDecoder", "Pixels", "filter_name", "pixels_of", "resize"]
