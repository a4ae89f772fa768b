"""Label files as people have them, joined to the listed objects."""

from s3stream.index.labels.joining import LabelOptions, Labels

__all__ = ["LabelOptions", "Labels"]
