"""Signing requests: with our own code for ordinary buckets, and with the AWS SDK for special ones."""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from aiobotocore.config import AioConfig
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as SdkConnectionError

from s3stream.errors import UsageError
from s3stream.store.failure import AttemptFailure
from s3stream.store.options import S3Options
from s3stream.store.s3 import sigv4
from s3stream.store.s3.credentials import CredentialChain
from s3stream.store.s3.responses import failure_for
from s3stream.store.s3.route import BucketEndpoint, host_header

_SDK_PARAMETERS = {
    "prefix": "Prefix",
    "continuation-token": "ContinuationToken",
    "start-after": "StartAfter",
    "encoding-type": "EncodingType",
}


class UnsignedRequest(Protocol):
    """The parts of a GET that its signature covers. `key` is empty for a listing."""

    key: str
    query: Mapping[str, str]
    asks_restore_status: bool


class SignedRequest(NamedTuple):
    """A GET that is ready to be sent. `target` is its quoted path and query."""

    origin: str
    target: str
    header_lines: str

    def redact(self, text: str) -> str:
        """Remove this request's credentials from a server's message, since some servers echo them."""
        for value in re.findall(r"(?m)^(?:authorization|\S*-token): (.+)\r", self.header_lines):
            for secret in (value, *re.findall(r"(?:Credential|Signature)=([^/,]{8,})", value)):
                text = text.replace(secret, "...")
        return text


class FastSigV4Signer:
    """Signs requests to ordinary buckets, at a small part of the SDK's cost."""

    def __init__(self, options: S3Options, credentials: CredentialChain) -> None:
        self._anonymous, self._credentials = options.anonymous, credentials
        self._headers = {"x-amz-request-payer": "requester"} if options.request_payer else {}
        self._template: sigv4.SigV4Template
        self._template_inputs: object = None

    def try_sign(
        self, request: UnsignedRequest, route: BucketEndpoint, clock_offset: float
    ) -> SignedRequest | None:
        """Sign a request at once. Return None if the credentials have to be loaded first."""
        key, query, extra = request.key, request.query, self._headers
        if request.asks_restore_status:
            extra = {**extra, "x-amz-optional-object-attributes": "RestoreStatus"}
        path = f"{route.path}/{sigv4.quote_key(key)}" if key else route.path or "/"
        quoted_query = sigv4.quote_query(query) if query else ""
        if self._anonymous:
            header_lines = sigv4.format_headers({"host": route.host, **extra})
        elif identity := self._credentials.current():
            second = int(time.time() + clock_offset)
            if (inputs := (second, identity, route, extra)) != self._template_inputs:
                headers = {"host": route.host, **extra}
                self._template = sigv4.SigV4Template(headers, identity.keys, route.region, second)
                self._template_inputs = inputs
            header_lines = self._template.sign(path, quoted_query)
        else:
            return None
        return SignedRequest(route.origin, f"{path}?{quoted_query}" if query else path, header_lines)

    async def sign(
        self, request: UnsignedRequest, route: BucketEndpoint, clock_offset: float
    ) -> SignedRequest:
        while not (signed := self.try_sign(request, route, clock_offset)):
            await self._credentials.load()
        return signed

    async def close(self) -> None:
        pass


class SdkSigner:
    """Signs requests with the AWS SDK, for access points and directory buckets (S3 Express)."""

    def __init__(self, options: S3Options, credentials: CredentialChain) -> None:
        self._options, self._credentials = options, credentials
        self._client: Any = None
        self._client_inputs: object = None
        self._client_lock = asyncio.Lock()
        self._exit_stack = contextlib.AsyncExitStack()

    def try_sign(self, *_: object) -> None:
        """Always return None, so that the caller awaits `sign`. The SDK can sign only in a coroutine."""

    async def sign(
        self, request: UnsignedRequest, route: BucketEndpoint, clock_offset: float
    ) -> SignedRequest:
        arguments: dict[str, object] = {
            _SDK_PARAMETERS[name]: value for name, value in request.query.items() if name != "list-type"
        }
        if request.asks_restore_status:
            arguments["OptionalObjectAttributes"] = ["RestoreStatus"]
        if self._options.request_payer:
            arguments["RequestPayer"] = "requester"
        try:
            return await self._capture(await self._client_for(route), route.bucket, request.key, arguments)
        except ClientError as error:  # CreateSession was refused.
            reply, fields = error.response["ResponseMetadata"], error.response["Error"]
            raise failure_for(reply["HTTPStatusCode"], reply["HTTPHeaders"], fields, route, False) from None
        except (SdkConnectionError, HTTPClientError) as error:
            raise AttemptFailure(
                f"no session could be opened at {route.origin} ({type(error).__name__})"
            ) from None
        except BotoCoreError as error:
            raise AttemptFailure(
                str(error), "Check the bucket's name and region", UsageError, max_attempts=1
            ) from None

    async def close(self) -> None:
        await self._exit_stack.aclose()

    async def _capture(
        self, client: Any, bucket: str, key: str, arguments: dict[str, object]
    ) -> SignedRequest:
        try:
            if key:
                await client.get_object(Bucket=bucket, Key=key, **arguments)
            else:
                await client.list_objects_v2(Bucket=bucket, **arguments)
        except _RequestCapturedFromSdk as intercepted:
            return SignedRequest(*intercepted.args)
        except BaseException:
            # Before aiobotocore 3.9, a client keeps a failed or cancelled CreateSession for good.
            if client is self._client:
                self._client_inputs = None
            raise
        raise AssertionError("the SDK sent a request that it should only have signed")

    async def _client_for(self, route: BucketEndpoint) -> Any:
        session = (await self._credentials.load()).session
        async with self._client_lock:
            if self._client_inputs != (session, route):
                await self._exit_stack.aclose()
                endpoint, config = self._options.endpoint_url, AioConfig(retries={"total_max_attempts": 1})
                client = session.create_client("s3", route.region, endpoint_url=endpoint, config=config)
                self._client = await self._exit_stack.enter_async_context(client)
                for operation in ("GetObject", "ListObjectsV2"):
                    self._client.meta.events.register(f"before-send.s3.{operation}", _intercept)
                self._client_inputs = (session, route)
            return self._client


class _RequestCapturedFromSdk(Exception):
    """Raised from an SDK hook to capture a signed request, which our own HTTP client then sends."""


def _intercept(request: Any, **_: object) -> None:
    url = urlsplit(request.url)
    headers = {"host": host_header(url)}
    for name, value in request.headers.items():
        headers[name.lower()] = value.decode() if isinstance(value, bytes) else value
    headers.pop("user-agent", None)
    origin = f"{url.scheme}://{url.netloc}"
    raise _RequestCapturedFromSdk(origin, request.url.removeprefix(origin), sigv4.format_headers(headers))
