"""Parsing one HTTP response as its bytes arrive, with httptools (llhttp)."""

import httptools

_MAX_HEADER_BYTES = 1 << 18


class NotHttpError(Exception):
    """The server speaks another protocol than HTTP."""


class HttpResponse:
    """An HTTP response that is being received. The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self.status = 0
        """Zero until all headers have arrived."""
        self.headers: dict[str, str] = {}
        """The names are in lower case."""
        self.body_bytes = self._header_bytes = 0
        self.is_complete = self.keep_alive = False
        self._chunks: list[bytes] = []
        self._raw_headers: dict[bytes, bytes] = {}
        self.on_header = self._raw_headers.__setitem__  # No Python code runs for each header.
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: memoryview) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.keep_alive = False
            if not self.is_complete:
                raise (ConnectionResetError if self.status else NotHttpError) from None
        if not self.status:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                raise NotHttpError

    @property
    def is_success(self) -> bool:
        return self.status in (200, 206)

    def body(self) -> bytes:
        return b"".join(self._chunks)

    def ends_with_connection(self) -> bool:
        """Return whether the server marks the end of the body only by closing the connection."""
        return self.status > 0 and not self.headers.keys() & {"content-length", "transfer-encoding"}

    def close(self) -> None:
        del self._parser  # It refers to this object, so the body would stay until a garbage collection.

    def on_message_begin(self) -> None:
        self.keep_alive = False  # A surplus response must never be taken for the answer to the next request.
        self._raw_headers.clear()

    def on_headers_complete(self) -> None:
        if not self.status and (status := self._parser.get_status_code()) >= 200:
            self.status = status
            self.headers = {
                name.decode("latin-1").lower(): value.decode("latin-1").strip()
                for name, value in self._raw_headers.items()
            }

    def on_body(self, chunk: bytes) -> None:
        if not self.is_complete:
            self._chunks.append(chunk)
            self.body_bytes += len(chunk)

    def on_message_complete(self) -> None:
        if self.status and not self.is_complete:
            self.is_complete, self.keep_alive = True, self._parser.should_keep_alive()
