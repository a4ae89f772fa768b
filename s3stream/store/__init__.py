"""Reading and listing objects. The layers above see only blocking calls, futures and our own errors."""

from s3stream.store.checks import clean_etag
from s3stream.store.factory import StoreFactory
from s3stream.store.options import S3Options
from s3stream.store.protocol import ListAgain, Listed, ObjectRef, Store, Timed
from s3stream.store.s3.responses import ARCHIVED
from s3stream.store.s3.store import S3Store
from s3stream.store.urls import as_folder, beside, scheme_of, split_url

__all__ = [
    "ARCHIVED", "ListAgain", "Listed", "ObjectRef", "S3Options", "S3Store", "Store", "StoreFactory", "Timed",
    "as_folder", "beside", "clean_etag", "scheme_of", "split_url",
]  # fmt: skip
