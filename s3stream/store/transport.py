"""GETs to one origin, over connections that are kept and reused.

A general HTTP client costs about twice the CPU per request; docs/architecture.md has the figures.
"""

from __future__ import annotations

import asyncio
import time

from s3stream.store.connection import Connection, NotHttp, OnSuccess, Reply
from s3stream.store.dialing import Dialer
from s3stream.store.failure import Failure
from s3stream.store.replies import not_s3
from s3stream.store.route import Route
from s3stream.store.signers import Signed

# NAT gateways forget idle connections without a word, and a request on one would wait out its silence.
_IDLE_SECONDS = 15.0


class Transport:
    """Made and used on the event loop. The gate bounds how many connections there are."""

    def __init__(self, origin: str, route: Route) -> None:
        self._route = route
        self._dialer = Dialer(origin, route)
        self._opening = f"GET {origin}" if self._dialer.forwards else "GET "
        self._closing = "accept-encoding: identity\r\nuser-agent: s3stream\r\n"
        self._closing += f"{self._dialer.proxy_headers if self._dialer.forwards else ''}\r\n"
        self._connections: set[Connection] = set()
        self._idle: list[Connection] = []

    async def get(self, signed: Signed, silence: float, most: int, on_success: OnSuccess) -> Reply:
        """See `Connection.request`. Redirects are not followed, and bodies are not decompressed."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in signed.headers.items()])
        head = f"{self._opening}{signed.target} HTTP/1.1\r\n{lines}{self._closing}".encode()
        try:
            connection = self._take_idle() or await self._dial(silence)
            reply = await connection.request(head, silence, most, on_success)
        except asyncio.TimeoutError:
            raise self._dialer.silent() from None
        except NotHttp:
            raise not_s3(self._route, "its reply is not HTTP") from None
        except OSError:
            # S3 closes connections that are idle or have served about a hundred requests.
            cause = f"the connection to {self._dialer.peer} broke before the reply was whole"
            raise Failure(cause, at_once=3) from None
        if connection.reusable:
            self._idle.append(connection)
        return reply

    def close(self) -> None:
        for connection in list(self._connections):
            connection.close()

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.reusable and time.monotonic() < connection.heard_at + _IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _dial(self, silence: float) -> Connection:
        connection = await self._dialer.dial(lambda: Connection(self._connections.discard), silence)
        if connection.reusable:
            self._connections.add(connection)
        return connection
