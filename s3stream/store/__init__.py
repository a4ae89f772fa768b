"""Reading and listing objects. The layers above see only blocking calls, futures and our own errors."""

from s3stream.store.checks import MAX_OBJECT_BYTES, clean_etag
from s3stream.store.factory import StoreFactory
from s3stream.store.future import LightFuture
from s3stream.store.options import S3Options
from s3stream.store.protocol import ListedObject, ObjectRef, ObjectStore, RestartListing, TimedDownload
from s3stream.store.s3.responses import ARCHIVED
from s3stream.store.s3.store import S3Store
from s3stream.store.urls import as_folder, at_commit_of, beside, scheme_of, split_url

__all__ = [
    "ARCHIVED",
    "MAX_OBJECT_BYTES",
    "LightFuture",
    "ListedObject",
    "ObjectRef",
    "ObjectStore",
    "RestartListing",
    "S3Options",
    "S3Store",
    "StoreFactory",
    "TimedDownload",
    "as_folder",
    "at_commit_of",
    "beside",
    "clean_etag",
    "scheme_of",
    "split_url",
]  # fmt: skip
