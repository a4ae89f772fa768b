"""Remembering where files were redirected to, so that each range does not ask again."""

import asyncio
from collections import OrderedDict
from typing import NamedTuple

from s3stream.store.request import RequestAttempt
from s3stream.store.web.web_address import WebAddress

_MAX_FILES = 16_384  # A signed URL has about a kilobyte.
_POLL_SECONDS = 0.005


class RedirectTarget(NamedTuple):
    """Where a file's bytes are served, and its ETag if a redirect named that."""

    address: WebAddress
    linked_etag: str = ""


class RedirectCache:
    """The locations of the files that were read last. They are often signed, so they stay in memory."""

    def __init__(self) -> None:
        self._locations: OrderedDict[str, RedirectTarget] = OrderedDict()
        self._resolvers: dict[str, RequestAttempt] = {}
        self.get = self._locations.get

    def remember(self, target: str, location: RedirectTarget) -> None:
        self._locations[target] = location
        self._resolvers.pop(target, None)
        if len(self._locations) > _MAX_FILES:
            self._locations.popitem(last=False)

    def forget(self, target: str, location: RedirectTarget) -> None:
        """Drop a location that has stopped working, unless a newer one has replaced it."""
        if self._locations.get(target) is location:
            del self._locations[target]

    def try_to_resolve(self, target: str, attempt: RequestAttempt) -> bool:
        """Return whether `attempt` may ask where a file is, which it may not while another request does."""
        resolver = self._resolvers.get(target)
        if resolver and not resolver.is_done and resolver.request is not attempt.request:
            return False
        self._resolvers[target] = attempt
        return True

    async def wait_for_resolver(self, target: str) -> None:
        # An attempt can end in many ways, and polling misses none of them.
        while (resolver := self._resolvers.get(target)) and not resolver.is_done:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
