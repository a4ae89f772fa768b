"""The connection pool. A general HTTP client would cost several times the CPU for each request."""

import asyncio
import time

from s3stream.store.failure import AttemptFailure
from s3stream.store.http.connection import HttpConnection, HttpResponseHandler
from s3stream.store.http.connector import HttpConnector
from s3stream.store.http.response import NotHttpError
from s3stream.store.request import RequestAttempt

# NAT gateways drop idle connections silently, and a request on one would wait for its read timeout.
_MAX_IDLE_SECONDS = 15.0
# More than one read from a socket (256 KiB) can decrypt to, so that nothing is left in the TLS layer.
_BUFFER_BYTES = 1 << 19


class ConnectionPool:
    """Sends GETs to one origin over reused connections. The `ConcurrencyLimiter` bounds their number."""

    def __init__(self, origin: str, ca_bundle: str) -> None:
        self._connector = connector = HttpConnector(origin, ca_bundle)
        self._request_start = f"GET {origin}" if connector.is_forwarded else "GET "
        proxy_headers = connector.proxy_headers if connector.is_forwarded else ""
        self._request_end = f"accept-encoding: identity\r\nuser-agent: s3stream\r\n{proxy_headers}\r\n"
        # Each read is parsed before the next one begins, so all connections can share one buffer.
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._connections: set[HttpConnection] = set()
        self._idle: list[HttpConnection] = []

    def get(
        self, target: str, header_lines: str, attempt: RequestAttempt, handler: HttpResponseHandler
    ) -> None:
        """Send a GET. Redirects are not followed, and the body is not decompressed."""
        request = f"{self._request_start}{target} HTTP/1.1\r\n{header_lines}{self._request_end}".encode()
        if connection := self._take_idle():
            attempt.on_cancel = connection.close
            connection.send(request, handler)
        else:
            attempt.run(self._connect_and_send(request, attempt, handler))

    def failure_for(self, error: OSError) -> AttemptFailure:
        """Return the retryable `AttemptFailure` for a timeout or a break of an open connection."""
        if isinstance(error, TimeoutError):
            return self._connector.timeout_failure()
        # S3 closes connections that are idle or have served about a hundred requests.
        cause = f"the connection to {self._connector.peer} broke before the reply was whole"
        return AttemptFailure(cause, immediate_retries=3)

    def close(self) -> None:
        for connection in list(self._connections):
            connection.close()

    def _take_idle(self) -> HttpConnection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.is_open and time.monotonic() < connection.last_active + _MAX_IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _connect_and_send(
        self, request: bytes, attempt: RequestAttempt, handler: HttpResponseHandler
    ) -> None:
        def on_timeout() -> None:
            self._connector.forget_tls_sessions()
            attempt.abort(self._connector.timeout_failure())

        # `wait_for` is not used, because before Python 3.12 it can swallow a cancellation.
        timeout = handler.read_timeout
        timer = asyncio.get_running_loop().call_later(timeout, on_timeout)
        try:
            connection = await self._connector.connect(HttpConnection(self._buffer, self._on_change), timeout)
        except NotHttpError as error:  # The proxy's answer to CONNECT.
            handler.on_error(error)
            return
        except AttemptFailure:
            self._connector.forget_tls_sessions()
            raise
        finally:
            timer.cancel()
        if connection.is_open:
            self._connections.add(connection)
        attempt.on_cancel = connection.close
        connection.send(request, handler)

    def _on_change(self, connection: HttpConnection) -> None:
        if connection.is_open:
            self._idle.append(connection)
        else:
            self._connections.discard(connection)
