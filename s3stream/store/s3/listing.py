"""Listing a prefix with several requests in flight."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from s3stream.errors import RefusedError, UnreachableError, printable
from s3stream.store.completion import CompletedFutureQueue
from s3stream.store.protocol import ListedObject, RestartListing
from s3stream.store.s3.key_ranges import KeyRangeSplitter, ListingKeyRange
from s3stream.store.s3.pages import ListingPage


def list_in_parallel(
    list_page: Callable[[str | None, str | None], Future[ListingPage]], listers: int, source: str
) -> Iterator[list[ListedObject]]:
    """Yield all pages. `list_page` takes a continuation token, or else a key to start after."""
    splitter, seen_tokens = KeyRangeSplitter(listers), set[tuple[ListingKeyRange, str]]()
    with contextlib.closing(CompletedFutureQueue[ListingKeyRange, ListingPage]()) as requests:
        requests.add(ListingKeyRange(), list_page(None, None))
        for key_range, future in requests:
            if key_range.after is not None and isinstance(future.exception(), RefusedError):
                raise RestartListing  # The server may not support `start-after`.
            objects, token = future.result()
            if token is not None:
                if (key_range, token) in seen_tokens:
                    raise UnreachableError(
                        f"Cannot list {printable(source)}: the server repeats a page without end. "
                        "It must support ListObjectsV2."
                    )
                seen_tokens.add((key_range, token))
            keys = [listed.key for listed in objects]
            in_range, next_ranges = splitter.add_page(key_range, keys, token is not None)
            for next_range in next_ranges:
                position = (token, None) if next_range is key_range else (None, next_range.after)
                requests.add(next_range, list_page(*position))
            yield objects[:in_range]
