"""Rows in, samples out."""

from s3stream.dataset.images import S3ImageDataset

__all__ = ["S3ImageDataset"]
