"""Datasets on the Hugging Face Hub."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

from s3stream.errors import BucketError, UsageError, printable
from s3stream.store.checks import clean_etag
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.response import HttpResponse
from s3stream.store.options import S3Options
from s3stream.store.protocol import ListedObject
from s3stream.store.web import responses
from s3stream.store.web.credentials import Authorization
from s3stream.store.web.service import FolderListingPage, WebService
from s3stream.store.web.upload import refusal
from s3stream.store.web.web_address import WebAddress

HUB_DATASETS = "hf://datasets/"
_SOURCE = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?/(.*)",
    re.DOTALL | re.ASCII,
)
_GIT_ID = re.compile("[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next')


class HuggingFaceHub(WebService):
    """An `hf://datasets/owner/name@revision/folder/` source. A file's version is its id in git."""

    may_redirect = True
    how_to_sign_in = "Run `hf auth login`, or set HF_TOKEN"

    def __init__(self, source: str, options: S3Options) -> None:
        super().__init__(source, options)
        if not (match := _SOURCE.fullmatch(source)):
            raise UsageError(
                f"'{printable(source)}' names no dataset. Write it as hf://datasets/owner/name/folder."
            )
        self._repository, self._revision, self._prefix = match[1], unquote(match[2] or "main"), match[3]
        self.is_pinned = bool(_GIT_ID.fullmatch(self._revision))
        url = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        self.endpoint = WebAddress.of_endpoint(url, "HF_ENDPOINT")
        self._api = f"{self.endpoint.target}/api/datasets/{self._repository}"
        self._files = (
            f"{self.endpoint.target}/datasets/{self._repository}/resolve/{quote(self._revision, '')}/"
        )
        if not options.anonymous:
            self.require("hf", "huggingface_hub.utils")

    def authorize(self) -> Authorization:
        if self.options.anonymous:
            return Authorization()
        from huggingface_hub import constants, get_token

        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        return Authorization({"authorization": f"Bearer {token}"} if token else {})

    def commit_target(self) -> str:
        return f"{self._api}/revision/{quote(self._revision, '')}?expand=sha"

    def parse_pinned_source(self, headers: Mapping[str, str], body: bytes) -> str:
        """Return the source with the commit that the answer to `commit_target` names."""
        if not _GIT_ID.fullmatch(commit := json.loads(body)["sha"]):
            raise ValueError(commit)
        return f"{HUB_DATASETS}{self._repository}@{commit}/{self._prefix}"

    def object_target(self, key: str) -> str:
        return self._files + quote(self._prefix + key)

    def listing_target(self, folder: str) -> str:
        # One recursive listing takes far fewer of the Hub's limited API calls than one for each folder.
        path = f"/{quote(self._prefix[:-1], '')}" if self._prefix else ""
        return f"{self._api}/tree/{quote(self._revision, '')}{path}?recursive=true&expand=false"

    def parse_listing(self, folder: str, headers: Mapping[str, str], body: bytes) -> FolderListingPage:
        objects = [
            ListedObject(entry["path"][len(self._prefix) :], entry["size"], entry["oid"], False)
            for entry in json.loads(body)
            if entry["type"] == "file" and entry["path"].startswith(self._prefix)
        ]
        # Only the link's target is used, so that the token stays with the endpoint, which may be a mirror.
        link = _NEXT_PAGE.search(headers.get("link", ""))
        return FolderListingPage(objects, [], self.endpoint.join(link[1]).target if link else None)

    def etag_of(self, headers: Mapping[str, str]) -> str:
        etag = clean_etag(headers.get("etag", ""))
        return self.linked_etag_of(headers) or (etag if _GIT_ID.fullmatch(etag) else "")

    def linked_etag_of(self, headers: Mapping[str, str]) -> str:
        etag, size = clean_etag(headers.get("x-linked-etag", "")), headers.get("x-linked-size")
        if len(etag) != 64 or not size:
            return etag if _GIT_ID.fullmatch(etag) else ""
        # For a large file, git holds only this pointer, and a listing gives the pointer's id.
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{etag}\nsize {size}\n".encode()
        return hashlib.sha1(b"blob %d\0%b" % (len(pointer), pointer), usedforsecurity=False).hexdigest()

    def version_in(self, etag: str) -> str:
        return etag if not self.is_pinned and _GIT_ID.fullmatch(etag) else ""  # A commit cannot change.

    def cache_address(self) -> str:
        # A file's id names its bytes, so commits share the entries of the files that they have in common.
        return f"{HUB_DATASETS}{self._repository}/{self._prefix}" if self.is_pinned else self.source

    def failure_for(self, response: HttpResponse, is_listing: bool) -> AttemptFailure | None:
        status, code = response.status, response.headers.get("x-error-code", "")[:60]
        message = response.headers.get("x-error-message", "")[:300].rstrip(".")
        if code == "RevisionNotFound":
            cause = f"{self._repository} has no branch, tag or commit '{self._revision}'"
            remedy = "Check its name. If the history was rewritten, index again"
            return AttemptFailure(cause, remedy, BucketError, max_attempts=1)
        if code == "GatedRepo":
            return responses.denied(
                "the dataset is gated", f"Accept its terms on its page. {self.how_to_sign_in}"
            )
        if code == "RepoNotFound" or message == "Invalid username or password":
            cause = f"the dataset {self._repository} does not exist, or is private"
            return AttemptFailure(
                cause, f"Check its name. {self.how_to_sign_in}", BucketError, max_attempts=1
            )
        if status == 403 or code == "EgressLimitReached":
            return responses.denied(message or code or "403", "Check that the token may read this dataset")
        if status == 429:
            remedy = "Sign in, which raises the Hub's limits, and prefer Parquet or tar files to loose images"
            wait = responses.retry_after(response.headers)
            return AttemptFailure(
                "the Hub's rate limit is used up", remedy, kind="throttled", retry_after=wait
            )
        return None

    def upload(self, path: Path, key: str, authorization: Authorization) -> None:
        self.require("hf", "huggingface_hub")
        from huggingface_hub import HfApi

        token = authorization.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            HfApi(self.endpoint.origin + self.endpoint.target, token or False).upload_file(
                path_or_fileobj=path,
                path_in_repo=self._prefix + key,
                repo_id=self._repository,
                repo_type="dataset",
                revision=self._revision,
            )
        except Exception as error:  # Its text may hold a signed URL.
            status = getattr(getattr(error, "response", None), "status_code", None)
            failure = AttemptFailure(f"the upload failed ({type(error).__name__})", responses.CHECK_NETWORK)
            raise refusal(self.endpoint.origin, status) if status else failure from None
