"""The list of a dataset's objects: its file format, and building it."""

from s3stream.index.building.build import build_index
from s3stream.index.index import Index

__all__ = ["Index", "build_index"]
