"""Getting and listing objects. The layers above see blocking calls, futures and our own errors."""

from s3stream.store.access import StoreFactory
from s3stream.store.base import ListAgain, Listed, ObjectRef, Store, Timed
from s3stream.store.location import as_folder, beside, scheme_of, split_url
from s3stream.store.options import S3Options
from s3stream.store.replies import ARCHIVED, clean_etag
from s3stream.store.s3 import S3Store

__all__ = [
    "ARCHIVED",
    "ListAgain",
    "Listed",
    "ObjectRef",
    "S3Options",
    "S3Store",
    "Store",
    "StoreFactory",
    "Timed",
    "as_folder",
    "beside",
    "clean_etag",
    "scheme_of",
    "split_url",
]
