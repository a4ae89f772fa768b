"""One bounded store that serves as RAM tier and as disk tier, and a dataset's use of the two."""

from s3stream.cache.dataset_cache import DatasetCache, resolve_budgets
from s3stream.cache.entry import EntryBody
from s3stream.cache.options import Cache
from s3stream.cache.plan import EntryKeys, PixelForm
from s3stream.cache.session import CacheHit, CacheSession

__all__ = [
    "Cache",
    "CacheHit",
    "CacheSession",
    "DatasetCache",
    "EntryBody",
    "EntryKeys",
    "PixelForm",
    "resolve_budgets",
]
