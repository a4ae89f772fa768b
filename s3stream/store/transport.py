"""HTTP over aiohttp: connections, proxies, TLS, and the translation of their errors."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
from collections.abc import Callable, Mapping
from typing import NamedTuple

import aiohttp
from botocore.httpsession import ProxyConfiguration
from botocore.utils import get_environ_proxies
from yarl import URL

from s3stream.errors import UsageError
from s3stream.store.failure import Failure
from s3stream.store.replies import not_s3
from s3stream.store.route import Route
from s3stream.store.signers import Signed

_LONGEST_ERROR_BODY = 1 << 16
_EARLY_SECONDS = 3.0


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Transport:
    """Made and used on the event loop, for one route."""

    def __init__(self, route: Route) -> None:
        self._route = route
        proxy = ProxyConfiguration(get_environ_proxies(route.origin)).proxy_url_for(route.origin)
        try:
            self._proxy = URL(proxy) if proxy else None
        except ValueError:
            # Not repeated, as it may hold a password.
            remedy = f"Mend {route.scheme.upper()}_PROXY"
            raise Failure("the proxy's address is not a URL", remedy, UsageError, tries=1) from None
        self._peer = route.origin + (f" through the proxy {self._proxy.host}" if self._proxy else "")
        uses_tls = route.scheme == "https" or (self._proxy and self._proxy.scheme == "https")
        # The gate bounds connections. aiohttp rotates new ones over the addresses that DNS gave.
        connector = aiohttp.TCPConnector(
            limit=0,
            ssl=_trust(route.ca_bundle) if uses_tls else True,
            resolver=aiohttp.ThreadedResolver(),  # aiodns, the default where installed, breaks across a fork.
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity", "User-Agent": "s3stream"},
            read_bufsize=1 << 20,
        )

    async def get(
        self, signed: Signed, silence: float, most: int, on_success: Callable[[Mapping[str, str]], None]
    ) -> Reply:
        """Reads at most a little over `most` bytes. `on_success` sees a 200's headers before its body."""
        try:
            async with self._session.get(
                URL(signed.url, encoded=True),
                headers=signed.headers,
                proxy=self._proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence),
            ) as response:
                if response.status == 200:
                    on_success(response.headers)
                else:
                    most = _LONGEST_ERROR_BODY
                chunks: list[bytes] = []
                while most >= 0 and (chunk := await response.content.readany()):
                    chunks.append(chunk)
                    most -= len(chunk)
                return Reply(response.status, response.headers, b"".join(chunks))
        except (
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            OSError,
            asyncio.TimeoutError,
        ) as error:
            # Neither chained nor quoted: aiohttp's errors carry the signed headers and the proxy's password.
            raise self._judge(error, silence) from None

    def _judge(self, error: Exception, silence: float) -> Failure:
        if isinstance(error, asyncio.TimeoutError):
            return Failure(f"{self._peer} was silent for {silence:.0f} s", at_once=True, signal="stalled")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            reason = getattr(error.certificate_error, "verify_message", "not trusted")
            cause = f"the TLS certificate of {self._peer} was refused ({reason})"
            return Failure(cause, "For a private CA, set AWS_CA_BUNDLE to its certificate", early_seconds=0)
        if isinstance(error, aiohttp.ClientSSLError):
            remedy = "If the server speaks plain HTTP, begin the endpoint URL with http://"
            return Failure(f"no TLS connection could be made to {self._peer}", remedy, early_seconds=1)
        if isinstance(error, aiohttp.ClientConnectorError):
            code = error.os_error.errno
            reason = os.strerror(code) if code else "no address answered"
            if isinstance(error.os_error, socket.gaierror):
                reason = "the host name is unknown"
            return Failure(
                f"no connection could be made to {self._peer} ({reason})", early_seconds=_EARLY_SECONDS
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            cause = f"the way to {self._peer} was refused with status {error.status}"
            return Failure(cause, "Check HTTPS_PROXY and NO_PROXY", early_seconds=1)
        if isinstance(error, aiohttp.ClientResponseError):
            return not_s3(self._route, "its reply is not HTTP")
        # S3 closes connections that are idle or have served about a hundred requests.
        return Failure(f"the connection to {self._peer} broke before the reply was whole", at_once=True)

    async def close(self) -> None:
        await self._session.close()


def _trust(ca_bundle: str) -> ssl.SSLContext:
    try:
        if os.path.isdir(ca_bundle):
            return ssl.create_default_context(capath=ca_bundle)
        return ssl.create_default_context(cafile=ca_bundle)
    except OSError as error:
        cause = f"the CA bundle {ca_bundle} cannot be read ({error.strerror})"
        raise Failure(cause, "Check AWS_CA_BUNDLE", UsageError, tries=1) from None
