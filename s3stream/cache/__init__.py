"""One bounded store that serves as RAM tier and as disk tier, and a dataset's use of the two."""

from s3stream.cache.dataset_cache import DatasetCache, resolve
from s3stream.cache.entry import Pieces
from s3stream.cache.options import Cache
from s3stream.cache.plan import PixelForm, Slot
from s3stream.cache.session import Session

__all__ = ["Cache", "DatasetCache", "Pieces", "PixelForm", "Session", "Slot", "resolve"]
