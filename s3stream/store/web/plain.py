"""Any web server, which can be read but not listed."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from s3stream.errors import UsageError
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.response import HttpResponse
from s3stream.store.options import S3Options
from s3stream.store.web import responses
from s3stream.store.web.credentials import Authorization
from s3stream.store.web.service import WebService
from s3stream.store.web.web_address import WebAddress

_PLAIN_CHARACTERS = "/!$&'()*,;=:@"


class PlainWebServer(WebService):
    """An `https://host/folder/` source. A file's version is its ETag, or else the time of its last change."""

    may_redirect, has_ranges = True, False
    how_to_sign_in = "To send credentials, pass fsspec's HTTPFileSystem as filesystem="

    def __init__(self, source: str, options: S3Options) -> None:
        super().__init__(source, options)
        scheme, _, host, self._prefix = source.split("/", 3)
        self.endpoint = WebAddress.of_endpoint(f"{scheme}//{host}", "The web address")

    def object_target(self, key: str) -> str:
        # People copy web addresses with their escapes, so those of the folder stay as they are.
        folder = re.sub("%(?![0-9A-Fa-f]{2})", "%25", quote(self._prefix, _PLAIN_CHARACTERS + "%"))
        return f"/{folder}{quote(key, _PLAIN_CHARACTERS)}"

    def listing_target(self, folder: str) -> str:
        raise UsageError(
            "A web address cannot be listed. Name its archives, as in https://host/shards/{000..099}.tar, "
            "or write the source as s3://bucket/prefix; a server other than AWS goes in --endpoint-url or "
            "S3Options(endpoint_url=...)."
        )

    def etag_of(self, headers: Mapping[str, str]) -> str:
        modified = headers.get("last-modified")
        return super().etag_of(headers) or (f"Last-Modified:{modified}" if modified else "")

    def failure_for(self, response: HttpResponse, is_listing: bool) -> AttemptFailure | None:
        return responses.denied("401", self.how_to_sign_in) if response.status == 401 else None

    def upload(self, path: Path, key: str, authorization: Authorization) -> None:
        raise AttemptFailure("a web address is read-only", "Save it elsewhere", UsageError, max_attempts=1)
