"""Crops that fuse with decoding, and normalisation that waits for the batch."""

from s3stream.transforms.crops import CenterCrop, RandomResizedCrop
from s3stream.transforms.normalize import Normalize

__all__ = ["CenterCrop", "Normalize", "RandomResizedCrop"]
