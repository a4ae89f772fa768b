"""The dataset, and `SampleSource`, through which the loader and the profiling code see any dataset."""

from s3stream.dataset.image_dataset import S3ImageDataset
from s3stream.dataset.source import SampleSource

__all__ = ["S3ImageDataset", "SampleSource"]
