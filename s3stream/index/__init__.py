"""The index, which lists a dataset's objects: its file format, its checks, and how it is built."""

from s3stream.index.building.build import build_index
from s3stream.index.index import Index

__all__ = ["Index", "build_index"]
