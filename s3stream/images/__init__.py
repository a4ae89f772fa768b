"""From bytes to pixels."""

from s3stream.images.decoding import ImageDecoder, Pixels, pixels_of
from s3stream.images.resizing import Box, filter_name, resize

__all__ = ["Box", "ImageDecoder", "Pixels", "filter_name", "pixels_of", "resize"]
