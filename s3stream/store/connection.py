"""One keep-alive HTTP/1.1 connection that carries a request at a time. httptools (llhttp) parses replies."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import httptools

_LONGEST_HEAD = _LONGEST_ERROR_BODY = 1 << 18

OnSuccess = Callable[[Mapping[str, str]], None]


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """Names in lower case."""
    body: bytes


class NotHttp(Exception):
    """The peer speaks another protocol."""


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_lost: Callable[[Connection], None]) -> None:
        self.reusable = True
        self.heard_at = 0.0
        self._on_lost = on_lost
        self._exchange: _Exchange | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def request(self, head: bytes, silence: float, most: int | None, on_success: OnSuccess) -> Reply:
        """Reads a little over `most` bytes of body at most, or with None (for CONNECT) only the head.

        `on_success` sees a 200's headers before its body is read, and may raise.
        """
        if not self.reusable:
            raise ConnectionResetError
        loop = asyncio.get_running_loop()
        exchange = self._exchange = _Exchange(loop.create_future(), most, on_success)
        self.heard_at = time.monotonic()
        self._timer = loop.call_later(silence, self._check_silence, exchange, silence)
        self.transport.write(head)
        try:
            return await exchange.outcome
        except BaseException:
            exchange.ended_cleanly = False
            raise
        finally:
            self._timer.cancel()
            self._exchange = exchange.parser = None
            # Whatever is left of a reply must never be taken for the start of the next one.
            if not exchange.ended_cleanly:
                self.close()

    def close(self) -> None:
        self.reusable = False
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        if self._exchange is None or self._exchange.outcome.done():
            self.close()
        else:
            self._exchange.feed(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.reusable = False
        self._on_lost(self)
        if self._exchange is not None:
            self._exchange.closed(orderly=error is None)

    def _check_silence(self, exchange: _Exchange, silence: float) -> None:
        left = self.heard_at + silence - time.monotonic()
        if left > 0.01:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_silence, exchange, silence)
        else:
            exchange.fail(asyncio.TimeoutError())


class _Exchange:
    """One reply, as it is parsed. The `on_` methods are the parser's callbacks."""

    def __init__(self, outcome: asyncio.Future[Reply], most: int | None, on_success: OnSuccess) -> None:
        self.outcome = outcome
        self.ended_cleanly = False
        self._most, self._on_success = most, on_success
        self._status = self._received = 0
        self._headers: dict[str, str] = {}
        self._chunks: list[bytes] = []
        self.parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        assert self.parser is not None
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.ended_cleanly = False
            self.fail(ConnectionResetError() if self._status else NotHttp())
        if not self._status:
            self._received += len(data)
            if self._received > _LONGEST_HEAD:
                self.fail(NotHttp())

    def closed(self, orderly: bool) -> None:
        framed = "content-length" in self._headers or "transfer-encoding" in self._headers
        if self._status and orderly and not framed:
            self._deliver()
        self.fail(ConnectionResetError())

    def fail(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # Not a trailer, nor a second reply.
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        assert self.parser is not None
        status = self.parser.get_status_code()
        if self.outcome.done():
            self.ended_cleanly = False
        elif status < 200:
            self._headers.clear()
        else:
            self._status, self._received = status, 0
            if self._most is None:
                self.ended_cleanly = status == 200
                self._deliver()
            elif status != 200:
                self._most = _LONGEST_ERROR_BODY
            else:
                try:
                    self._on_success(self._headers)
                except Exception as error:  # Goes to the caller, not into the parser.
                    self.fail(error)

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._received += len(chunk)
        if self._received > (self._most or 0):
            self._deliver()

    def on_message_complete(self) -> None:
        assert self.parser is not None
        if self._status and not self.outcome.done():
            self.ended_cleanly = self.parser.should_keep_alive()
            self._deliver()

    def _deliver(self) -> None:
        if not self.outcome.done():
            self.outcome.set_result(Reply(self._status, self._headers, b"".join(self._chunks)))
        self._chunks.clear()
