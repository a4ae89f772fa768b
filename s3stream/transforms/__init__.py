"""Crops that the dataset can combine with decoding, and normalisation of whole batches."""

from s3stream.transforms.crops import CenterCrop, RandomResizedCrop
from s3stream.transforms.normalize import Normalize

__all__ = ["CenterCrop", "Normalize", "RandomResizedCrop"]
