"""Google Cloud Storage, through its JSON API."""

import base64
import json
import math
import os
from collections.abc import Mapping
from datetime import timezone
from pathlib import Path
from urllib.parse import quote, urlencode

from s3stream.errors import BucketError, CredentialsError, RefusedError, UsageError
from s3stream.store.checks import clean_etag
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.response import HttpResponse
from s3stream.store.options import S3Options
from s3stream.store.protocol import ListedObject
from s3stream.store.s3.responses import decompress, is_gzipped
from s3stream.store.web import responses
from s3stream.store.web.credentials import Authorization
from s3stream.store.web.service import FolderListingPage, WebService
from s3stream.store.web.upload import send_file
from s3stream.store.web.web_address import WebAddress

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_FIELDS = "items(name,size,etag,generation),prefixes,nextPageToken"
_GENERATION = "generation:"


class GoogleCloudStorage(WebService):
    """A `gs://bucket/prefix/` source. An object's version is its generation."""

    accept_encoding = "gzip"  # Otherwise it unpacks an object that is stored with that encoding.
    how_to_sign_in = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
    _has_found_credentials = False

    def __init__(self, source: str, options: S3Options) -> None:
        super().__init__(source, options)
        self._bucket, _, self._prefix = source.partition("://")[2].partition("/")
        if not self._bucket:
            raise UsageError("The URL names no bucket. Write it as gs://bucket/prefix.")
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").removeprefix("default")
        url = (
            emulator
            or f"https://storage.{os.environ.get('GOOGLE_CLOUD_UNIVERSE_DOMAIN') or 'googleapis.com'}"
        )
        self.endpoint = WebAddress.of_endpoint(
            url if "://" in url else f"http://{url}", "STORAGE_EMULATOR_HOST"
        )
        self._objects = f"/storage/v1/b/{quote(self._bucket, '')}/o"
        # An emulator gets no credentials but those that were named.
        self._is_anonymous = options.anonymous or (
            emulator and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        )
        if not self._is_anonymous:
            self.require("gcs", "google.auth", "google.auth.transport.requests")

    def authorize(self) -> Authorization:
        if self._is_anonymous:
            return Authorization()
        import google.auth
        from google.auth.exceptions import DefaultCredentialsError
        from google.auth.transport.requests import Request

        try:
            credentials, project = google.auth.default([_SCOPE])
        except DefaultCredentialsError:
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                cause = "GOOGLE_APPLICATION_CREDENTIALS names no usable file"
                raise AttemptFailure(cause, "Check its path", CredentialsError, max_attempts=1) from None
            if self._has_found_credentials:  # The metadata server may be unreachable for a moment.
                raise AttemptFailure(
                    "the credentials cannot be found any more", self.how_to_sign_in
                ) from None
            # The bucket may be public. If it is not, its 401 makes us look again.
            return Authorization()
        self._has_found_credentials = True
        credentials.refresh(Request())
        headers: dict[str, str] = {}
        credentials.apply(headers)
        if self.options.request_payer and not headers.setdefault("x-goog-user-project", project):
            cause = "the credentials name no project that would pay for the requests"
            raise AttemptFailure(cause, "Set GOOGLE_CLOUD_PROJECT", CredentialsError, max_attempts=1)
        expiry = credentials.expiry
        return Authorization(
            headers, "", expiry.replace(tzinfo=timezone.utc).timestamp() if expiry else math.inf
        )

    def object_target(self, key: str) -> str:
        return f"{self.endpoint.target}/download{self._objects}/{quote(self._prefix + key, '')}?alt=media"

    def listing_target(self, folder: str) -> str:
        query = urlencode(
            {"prefix": self._prefix + folder, "delimiter": "/", "fields": _FIELDS}, quote_via=quote
        )
        return f"{self.endpoint.target}{self._objects}?{query}"

    def parse_listing(self, folder: str, headers: Mapping[str, str], body: bytes) -> FolderListingPage:
        page, start = json.loads(body), len(self._prefix)
        objects = [
            ListedObject(
                item["name"][start:], int(item["size"]), _etag(item["etag"], item["generation"]), False
            )
            for item in page.get("items") or ()
            if item["name"] != self._prefix + folder  # This object only marks the folder.
        ]
        token = page.get("nextPageToken")
        next_target = f"{self.listing_target(folder)}&pageToken={quote(token, '')}" if token else None
        return FolderListingPage(objects, [name[start:] for name in page.get("prefixes") or ()], next_target)

    def etag_of(self, headers: Mapping[str, str]) -> str:
        return _etag(clean_etag(headers.get("etag", "")), headers.get("x-goog-generation", ""))

    def version_in(self, etag: str) -> str:
        return etag.removeprefix(_GENERATION) if etag.startswith(_GENERATION) else _generation_in(etag)

    def failure_for(self, response: HttpResponse, is_listing: bool) -> AttemptFailure | None:
        status, message = response.status, _message_in(response)
        if status == 404 and (is_listing or "bucket does not exist" in message):
            cause = f"the bucket '{self._bucket}' does not exist"
            return AttemptFailure(cause, "Check its name", BucketError, max_attempts=1)
        if status == 403:
            return responses.denied(
                message or "403", "Check that these credentials are a Storage Object Viewer"
            )
        if status == 400:
            remedy = "Check the URL and the project"
            if "requester pays" in message.lower() and not self.options.request_payer:
                remedy = "Pass --request-payer requester, or S3Options(request_payer=True)"
            return AttemptFailure(
                f"the request was refused ({message})", remedy, RefusedError, max_attempts=1
            )
        return None

    def upload(self, path: Path, key: str, authorization: Authorization) -> None:
        query = f"uploadType=media&name={quote(self._prefix + key, '')}"
        target = f"{self.endpoint.target}/upload{self._objects}?{query}"
        send_file("POST", self.endpoint.origin, target, {}, path, authorization)


def _etag(etag: str, generation: str) -> str:
    """Return the ETag if it holds the generation, and else the generation.

    Indexes that were made through gcsfs have the ETag, and caches and saved states depend on it.
    """
    return etag if not generation or _generation_in(etag) == str(generation) else f"{_GENERATION}{generation}"


def _generation_in(etag: str) -> str:
    """Return the generation in an ETag, or "". An ETag is a protobuf of generation and metageneration."""
    try:
        data = base64.b64decode(etag)
    except ValueError:
        return ""
    if data[:1] == b"\x08":
        generation = 0
        for position, byte in enumerate(data[1:]):
            generation |= (byte & 0x7F) << 7 * position
            if byte < 0x80:
                return str(generation) if data[position + 2 : position + 3] == b"\x10" else ""
    return ""


def _message_in(response: HttpResponse) -> str:
    """Return the text of an error. It is JSON, except for a download."""
    if is_gzipped(body := response.body(), response.headers):
        body = decompress(body)
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return text[:400].strip().rstrip(".")
