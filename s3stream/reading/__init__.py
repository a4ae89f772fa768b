"""Reading objects by row: from the cache or else the store, with a bounded number in flight."""

from s3stream.reading.decode_plan import DecodeSteps
from s3stream.reading.reader import ObjectReader

__all__ = ["DecodeSteps", "ObjectReader"]
