"""The cache: a folder of entries with a budget, which serves as both the RAM tier and the disk tier."""

from s3stream.cache.dataset_cache import DatasetCache, resolve_budgets
from s3stream.cache.dataset_entries import PixelForm
from s3stream.cache.entry import Allocator, CacheKey, EntryBody
from s3stream.cache.options import Cache
from s3stream.cache.session import CacheHit, CacheSession

__all__ = [
    "Allocator",
    "Cache",
    "CacheHit",
    "CacheKey",
    "CacheSession",
    "DatasetCache",
    "EntryBody",
    "PixelForm",
    "resolve_budgets",
]
