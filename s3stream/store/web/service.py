"""What a service, such as Google Cloud Storage, has to tell the web store."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from s3stream.errors import UsageError
from s3stream.store.checks import clean_etag
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.response import HttpResponse
from s3stream.store.options import S3Options
from s3stream.store.protocol import ListedObject
from s3stream.store.web.credentials import Authorization
from s3stream.store.web.web_address import WebAddress


class FolderListingPage(NamedTuple):
    """One page of a folder's listing. Its keys are relative to the source."""

    objects: list[ListedObject]
    subfolders: list[str]
    """The folders that need a listing of their own. Each ends in a slash."""
    next_target: str | None


class WebService(ABC):
    """One source at one service. It is pickled, so it holds no credentials.

    A *target* is the path and query of a request. Only `authorize` and `upload` may block.
    """

    endpoint: WebAddress
    header_lines = ""
    """Headers for every request to the endpoint."""
    accept_encoding = "identity"
    may_redirect = False
    """Whether a file's bytes usually lie behind a redirect."""
    has_ranges = True
    """Whether the service is known to serve byte ranges, even if a response does not say so."""
    how_to_sign_in = ""

    def __init__(self, source: str, options: S3Options) -> None:
        self.source, self.options = source, options

    @property
    def account(self) -> tuple[object, ...]:
        """What decides, together with the environment, which credentials `authorize` finds."""
        return type(self), self.endpoint, self.options.anonymous, self.options.request_payer

    def authorize(self) -> Authorization:
        """Look up fresh credentials. This runs on a thread, and may raise its library's errors."""
        return Authorization()

    @abstractmethod
    def object_target(self, key: str) -> str: ...

    @abstractmethod
    def listing_target(self, folder: str) -> str: ...

    def parse_listing(self, folder: str, headers: Mapping[str, str], body: bytes) -> FolderListingPage:
        raise NotImplementedError

    def etag_of(self, headers: Mapping[str, str]) -> str:
        """Return what an index records as the ETag of the object in a response."""
        return clean_etag(headers.get("etag", ""))

    def linked_etag_of(self, headers: Mapping[str, str]) -> str:
        """Return the object's ETag if a redirect names it. It then counts instead of the next server's."""
        return ""

    def version_in(self, etag: str) -> str:
        """Return the part of an ETag that changes with the object's bytes, or "" if it says nothing."""
        return etag

    def cache_address(self) -> str:
        """Return the cache's prefix. It is the same as with fsspec's drivers, so their entries stay valid."""
        return self.source

    def failure_for(self, response: HttpResponse, is_listing: bool) -> AttemptFailure | None:
        """Return the failure for an error that means more at this service than its status says."""
        return None

    @abstractmethod
    def upload(self, path: Path, key: str, authorization: Authorization) -> None:
        """Store a local file as `key`, or raise an `AttemptFailure`."""

    def require(self, extra: str, *modules: str) -> None:
        """Import the service's library now. A fork during a later import on a thread could hang a worker."""
        try:
            for module in modules:
                importlib.import_module(module)
        except ImportError:
            raise UsageError(
                f"{self.source.partition(':')[0]}:// needs a library for its credentials. "
                f"Run: pip install 's3stream[{extra}]'. For public data, you can instead use "
                "--no-sign-request or S3Options(anonymous=True)."
            ) from None
