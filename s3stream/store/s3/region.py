"""Asking a bucket for its region, when a redirect does not name it."""

import asyncio
import contextlib
from functools import partial

from botocore.awsrequest import AWSRequest
from botocore.exceptions import BotoCoreError
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from s3stream.store.s3.route import BucketEndpoint
from s3stream.store.threads import DaemonThreadPool

_TIMEOUT_SECONDS = 3


class RegionLookup:
    """Sends one HeadBucket for all the requests that were redirected from a route."""

    def __init__(self) -> None:
        self._lookups: dict[BucketEndpoint, asyncio.Future[str]] = {}

    async def find(self, route: BucketEndpoint) -> str:
        """Return the bucket's region, or an empty string if the server does not tell."""
        if route not in self._lookups:
            with contextlib.closing(DaemonThreadPool()) as threads:
                self._lookups[route] = asyncio.wrap_future(threads.submit(partial(_head_bucket, route)))
        if not (region := await asyncio.shield(self._lookups[route])):
            self._lookups.pop(route, None)  # The lookup may only have timed out.
        return region


def _head_bucket(route: BucketEndpoint) -> str:
    # S3 names the region even as it refuses the request, so this needs no signature.
    session = URLLib3Session(route.ca_bundle, get_environ_proxies(route.origin), _TIMEOUT_SECONDS)
    with contextlib.closing(session), contextlib.suppress(BotoCoreError):
        response = session.send(AWSRequest("HEAD", route.origin + (route.path or "/")).prepare())
        return str(response.headers.get("x-amz-bucket-region", ""))
    return ""
