"""Opening connections: DNS, proxies and TLS, with botocore's settings for the last two."""

from __future__ import annotations

import asyncio
import base64
import itertools
import os
import random
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, cast
from urllib.parse import unquote, urlsplit

import aiohappyeyeballs
from botocore.httpsession import ProxyConfiguration
from botocore.utils import get_environ_proxies

from s3stream.errors import TlsError, UnknownHostError, UsageError
from s3stream.store.connection import Connection
from s3stream.store.failure import Failure
from s3stream.store.route import Route
from s3stream.store.watch import Watch

# S3's names give other addresses every few seconds, and it serves more to those who use many of them.
_DNS_SECONDS = 5.0
_EARLY_SECONDS = 3.0


class Dialer:
    """Reaches one origin, such as `https://bucket.s3.amazonaws.com`."""

    def __init__(self, origin: str, route: Route) -> None:
        self._target = self._hop = urlsplit(origin)
        self.peer = origin
        """How messages call the other end. Never with the proxy's password."""
        self.proxy_headers = ""
        if proxy := ProxyConfiguration(get_environ_proxies(origin)).proxy_url_for(origin):
            self._use_proxy(proxy)
        self.forwards = self._hop is not self._target and self._target.scheme == "http"
        """Whether the proxy reads the requests, instead of tunnelling them."""
        self._tls = _trust(route.ca_bundle) if "https" in (self._hop.scheme, self._target.scheme) else None
        self._lookup: asyncio.Future[list[Any]] | None = None
        self._looked_up_at = 0.0
        self._turn = itertools.count(random.SystemRandom().randrange(1000))

    async def dial(self, make: Callable[[], Connection], silence: float) -> Connection:
        # Not `wait_for`, which before Python 3.12 can swallow a cancellation.
        watch: Watch[Connection] = Watch()
        watch.timer = asyncio.get_running_loop().call_later(silence, watch.end, self.silent())
        try:
            return await watch.run(self._dial(make, silence))
        except (asyncio.TimeoutError, TimeoutError):
            raise self.silent() from None
        except ssl.SSLCertVerificationError as error:
            cause = f"the TLS certificate of {self.peer} was refused ({error.verify_message})"
            remedy = "For a private CA, set AWS_CA_BUNDLE to its certificate"
            raise Failure(cause, remedy, TlsError, early_seconds=0) from None
        except ssl.SSLError:
            remedy = "If the server speaks plain HTTP, begin the endpoint URL with http://"
            raise Failure(
                f"no TLS connection could be made to {self.peer}", remedy, TlsError, early_seconds=1
            ) from None
        except (socket.gaierror, UnicodeError):
            cause = f"no connection could be made to {self.peer} (the host name is unknown)"
            raise Failure(cause, error=UnknownHostError, early_seconds=_EARLY_SECONDS) from None
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else "refused or dropped"
            cause = f"no connection could be made to {self.peer} ({reason})"
            raise Failure(cause, early_seconds=_EARLY_SECONDS) from None

    def silent(self) -> Failure:
        return Failure(f"{self.peer} was silent for too long", at_once=1, signal="stalled")

    async def _dial(self, make: Callable[[], Connection], silence: float) -> Connection:
        loop = asyncio.get_running_loop()
        addresses = await self._addresses()
        first = next(self._turn) % len(addresses)
        sock = await aiohappyeyeballs.start_connection(
            addresses[first:] + addresses[:first], happy_eyeballs_delay=0.25
        )
        tls = self._tls if self._hop.scheme == "https" else None
        _, connection = await loop.create_connection(
            make, sock=sock, ssl=tls, server_hostname=self._hop.hostname if tls else None
        )
        if self._hop is not self._target and not self.forwards:
            try:
                await self._tunnel(connection, silence)
            except BaseException:
                connection.close()
                raise
        return connection

    async def _addresses(self) -> list[Any]:
        """One look-up serves all the connections that a batch opens."""
        if self._lookup is None or time.monotonic() > self._looked_up_at + _DNS_SECONDS:
            port = self._hop.port or (443 if self._hop.scheme == "https" else 80)
            lookup = asyncio.get_running_loop().getaddrinfo(self._hop.hostname, port, type=socket.SOCK_STREAM)
            self._lookup, self._looked_up_at = asyncio.ensure_future(lookup), time.monotonic()
            self._lookup.add_done_callback(self._forget_if_failed)
        return await asyncio.shield(self._lookup)

    def _forget_if_failed(self, lookup: asyncio.Future[list[Any]]) -> None:
        if lookup.cancelled() or lookup.exception():
            self._lookup = None

    async def _tunnel(self, connection: Connection, silence: float) -> None:
        target = self._target.netloc + ("" if self._target.port else ":443")
        head = f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n{self.proxy_headers}\r\n"
        reply = await connection.request(head.encode(), silence, None, lambda _: None)
        if reply.status != 200:
            cause = f"the way to {self.peer} was refused with status {reply.status}"
            raise Failure(cause, "Check HTTPS_PROXY and NO_PROXY", early_seconds=1)
        assert self._tls is not None
        secured = await asyncio.get_running_loop().start_tls(
            connection.transport, connection, self._tls, server_hostname=self._target.hostname
        )
        connection.transport = cast(asyncio.Transport, secured)

    def _use_proxy(self, url: str) -> None:
        try:
            self._hop = urlsplit(url)
            if not self._hop.hostname or self._hop.port == 0:
                raise ValueError
        except ValueError:
            remedy = f"Write {self._target.scheme.upper()}_PROXY as http://host:port"
            raise Failure("the proxy's address is not a URL", remedy, UsageError, tries=1) from None
        self.peer += f" through the proxy {self._hop.hostname}"
        if self._hop.username:
            login = f"{unquote(self._hop.username)}:{unquote(self._hop.password or '')}"
            self.proxy_headers = f"proxy-authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n"


def _trust(ca_bundle: str) -> ssl.SSLContext:
    try:
        if os.path.isdir(ca_bundle):
            return ssl.create_default_context(capath=ca_bundle)
        return ssl.create_default_context(cafile=ca_bundle)
    except OSError as error:
        cause = f"the CA bundle {ca_bundle} cannot be read ({error.strerror})"
        raise Failure(cause, "Check AWS_CA_BUNDLE", UsageError, tries=1) from None
