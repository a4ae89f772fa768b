"""Turning a request into a URL and headers: lean for ordinary buckets, through the SDK for special ones."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from aiobotocore.config import AioConfig
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as SdkConnectionError

from s3stream.errors import UsageError
from s3stream.store import sigv4
from s3stream.store.credentials import CredentialChain
from s3stream.store.failure import Failure
from s3stream.store.options import S3Options
from s3stream.store.replies import judge_refusal
from s3stream.store.route import Route, host_of


class Request(NamedTuple):
    """A GET of `key`, or of a page of keys where `key` is empty."""

    key: str
    query: Mapping[str, str]


class Signed(NamedTuple):
    origin: str
    target: str
    """The path and the query, quoted."""
    headers: dict[str, str]

    def censor(self, text: str) -> str:
        """Remove this request's credentials from a server's words, since some servers echo them."""
        for name, value in self.headers.items():
            if name == "authorization" or name.endswith("-token"):
                for secret in (value, *re.findall(r"(?:Credential|Signature)=([^/,]{8,})", value)):
                    text = text.replace(secret, "...")
        return text


class LeanSigner:
    def __init__(self, options: S3Options, chain: CredentialChain) -> None:
        self._options, self._chain = options, chain

    async def sign(self, request: Request, route: Route, clock_offset: float) -> Signed:
        path = f"{route.path}/{sigv4.quote_key(request.key)}" if request.key else route.path or "/"
        query = sigv4.quote_query(request.query) if request.query else ""
        headers = {"host": route.host}
        if self._options.request_payer:
            headers["x-amz-request-payer"] = "requester"
        if not self._options.anonymous:
            keys = (await self._chain.identity()).keys
            headers = sigv4.sign(path, query, headers, keys, route.region, time.time() + clock_offset)
        return Signed(route.origin, f"{path}?{query}" if query else path, headers)

    async def close(self) -> None:
        pass


class _Prepared(Exception):
    """Carries a signed request out of the SDK, so that it is sent, retried and checked like any other."""


def _intercept(request: Any, **_: object) -> None:
    url = urlsplit(request.url)
    headers = {name.lower(): v.decode() if isinstance(v, bytes) else v for name, v in request.headers.items()}
    headers.setdefault("host", host_of(url))
    headers.pop("user-agent", None)
    origin = f"{url.scheme}://{url.netloc}"
    raise _Prepared(Signed(origin, request.url.removeprefix(origin), headers))


_LIST_PARAMETERS = {
    "prefix": "Prefix",
    "continuation-token": "ContinuationToken",
    "start-after": "StartAfter",
    "encoding-type": "EncodingType",
}


class SdkSigner:
    """For directory buckets, which sign with a session of their own, and for access points."""

    def __init__(self, options: S3Options, chain: CredentialChain) -> None:
        self._options, self._chain = options, chain
        self._client: Any = None
        self._made_for: object = None
        self._making = asyncio.Lock()
        self._closing = contextlib.AsyncExitStack()

    async def sign(self, request: Request, route: Route, clock_offset: float) -> Signed:
        arguments = {"Bucket": route.bucket}
        if self._options.request_payer:
            arguments["RequestPayer"] = "requester"
        try:
            client = await self._client_for(route)
            if request.key:
                await client.get_object(Key=request.key, **arguments)
            else:
                arguments |= {_LIST_PARAMETERS[n]: v for n, v in request.query.items() if n != "list-type"}
                await client.list_objects_v2(**arguments)
        except _Prepared as prepared:
            signed: Signed = prepared.args[0]
            return signed
        except ClientError as error:  # CreateSession was refused.
            reply, said = error.response["ResponseMetadata"], error.response["Error"]
            raise judge_refusal(reply["HTTPStatusCode"], reply["HTTPHeaders"], said, route, False) from None
        except (SdkConnectionError, HTTPClientError) as error:
            raise Failure(f"no session could be opened at {route.origin} ({type(error).__name__})") from None
        except BotoCoreError as error:
            raise Failure(str(error), "Check the bucket's name and region", UsageError, tries=1) from None
        raise AssertionError("the SDK sent a request that it should only have signed")

    async def _client_for(self, route: Route) -> Any:
        session = (await self._chain.identity()).session
        async with self._making:
            if self._made_for != (session, route):
                await self._closing.aclose()
                self._client = await self._closing.enter_async_context(
                    session.create_client(
                        "s3",
                        route.region,
                        endpoint_url=self._options.endpoint_url,
                        config=AioConfig(retries={"total_max_attempts": 1}),
                    )
                )
                for operation in ("GetObject", "ListObjectsV2"):
                    self._client.meta.events.register(f"before-send.s3.{operation}", _intercept)
                self._made_for = (session, route)
            return self._client

    async def close(self) -> None:
        await self._closing.aclose()
