"""Azure Blob Storage. Data Lake Storage accounts are read through the same API."""

import os
import re
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.etree import ElementTree

from s3stream.errors import BucketError, CredentialsError, MissingObjectError, UsageError
from s3stream.store.checks import clean_etag
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.response import HttpResponse
from s3stream.store.options import S3Options
from s3stream.store.protocol import ListedObject
from s3stream.store.web import responses
from s3stream.store.web.credentials import Authorization
from s3stream.store.web.service import FolderListingPage, WebService
from s3stream.store.web.upload import send_file
from s3stream.store.web.web_address import WebAddress

_API_VERSION = "2023-11-03"
_SCOPE = "https://storage.azure.com/.default"
_SIGNATURE_SECONDS = 3600
_CONNECTION_STRING = "AZURE_STORAGE_CONNECTION_STRING"
_REJECTED = ("AuthenticationFailed", "InvalidAuthenticationInfo", "NoAuthenticationInformation")


class AzureBlobStorage(WebService):
    """An `az://container/prefix/` or `abfs://container@account.dfs.core.windows.net/prefix/` source.

    It reads the same environment variables as adlfs, in the same order.
    """

    header_lines = f"x-ms-version: {_API_VERSION}\r\n"
    how_to_sign_in = (
        f"Run `az login`, or set AZURE_STORAGE_SAS_TOKEN, AZURE_STORAGE_ACCOUNT_KEY or {_CONNECTION_STRING}. "
        "For a public container, use --no-sign-request or S3Options(anonymous=True)"
    )

    def __init__(self, source: str, options: S3Options) -> None:
        super().__init__(source, options)
        authority, _, path = source.partition("://")[2].partition("/")
        container, _, host = authority.partition("@")
        if re.search(r"\.(dfs|blob)\.", container):
            host, (container, _, path) = container, path.partition("/")
        if not container:
            raise UsageError("The URL names no container. Write it as az://container/prefix.")
        self._container, self._prefix = container, path
        self._account = host.partition(".")[0] or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
        self._uses_connection_string = False
        self.endpoint = self._find_endpoint(host)
        self._root = f"{self.endpoint.target}/{quote(container, '$')}"
        if not options.anonymous:
            self.require("azure", "azure.identity", "azure.storage.blob")

    def authorize(self) -> Authorization:
        if self.options.anonymous:
            return Authorization()
        if self._uses_connection_string:
            client = _client_of_connection_string()
            if key := getattr(client.credential, "account_key", None):
                return _sign_with_key(client.account_name, key)
            return Authorization(query=client.url.partition("?")[2])
        if key := os.environ.get("AZURE_STORAGE_ACCOUNT_KEY"):
            return _sign_with_key(self._account, key)
        if signature := os.environ.get("AZURE_STORAGE_SAS_TOKEN"):
            return Authorization(query=signature.strip().removeprefix("?"))
        is_anonymous = os.environ.get("AZURE_STORAGE_ANON", "").lower() not in ("false", "0", "f", "")
        return (
            Authorization()
            if is_anonymous and not os.environ.get("AZURE_STORAGE_CLIENT_ID")
            else _get_token()
        )

    def object_target(self, key: str) -> str:
        return f"{self._root}/{quote(self._prefix + key)}"

    def listing_target(self, folder: str) -> str:
        prefix = f"&prefix={quote(self._prefix + folder, '')}" if self._prefix + folder else ""
        return f"{self._root}?restype=container&comp=list&delimiter=%2F{prefix}"

    def parse_listing(self, folder: str, headers: Mapping[str, str], body: bytes) -> FolderListingPage:
        page, objects, subfolders = ElementTree.fromstring(body), [], []
        if page.tag != "EnumerationResults":
            raise ValueError(page.tag)
        for entry in page.iterfind("Blobs/*"):
            name = next(entry.iterfind("Name"), entry)
            text = name.text or ""
            key = (unquote(text) if name.get("Encoded") == "true" else text)[len(self._prefix) :]
            if entry.tag == "BlobPrefix":
                subfolders.append(key)
            elif key != folder:  # That blob only marks the folder.
                size, etag = (
                    entry.findtext("Properties/Content-Length", ""),
                    entry.findtext("Properties/Etag", ""),
                )
                is_archived = entry.findtext("Properties/AccessTier") == "Archive"
                objects.append(ListedObject(key, int(size), clean_etag(etag), is_archived))
        marker = page.findtext("NextMarker")
        next_target = f"{self.listing_target(folder)}&marker={quote(marker, '')}" if marker else None
        return FolderListingPage(objects, subfolders, next_target)

    def version_in(self, etag: str) -> str:
        return "" if ":" in etag else etag  # That is a time, from a version of adlfs that listed no ETags.

    def failure_for(self, response: HttpResponse, is_listing: bool) -> AttemptFailure | None:
        # Only the code is quoted, because the message repeats parts of the signature.
        status, code = response.status, response.headers.get("x-ms-error-code", "")[:60]
        if code == "ContainerNotFound":
            cause = f"the container '{self._container}' does not exist in the account '{self._account}'"
            return AttemptFailure(cause, "Check both names", BucketError, max_attempts=1)
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            remedy = "Rehydrate it, or index again"
            return AttemptFailure("the object is archived", remedy, MissingObjectError, max_attempts=1)
        if code in _REJECTED:
            return responses.rejected_credentials(code, self.how_to_sign_in)
        # A private container claims not to exist for those who are not signed in.
        if code in ("ResourceNotFound", "PublicAccessNotPermitted"):
            return responses.denied(
                f"{code}: the container is not public, or does not exist", self.how_to_sign_in
            )
        if status == 403:
            remedy = "Check the account's firewall, and that these credentials are a Storage Blob Data Reader"
            return responses.denied(code or "403", remedy)
        return None

    def upload(self, path: Path, key: str, authorization: Authorization) -> None:
        headers = {"x-ms-version": _API_VERSION, "x-ms-blob-type": "BlockBlob"}
        send_file("PUT", self.endpoint.origin, self.object_target(key), headers, path, authorization)

    def _find_endpoint(self, host: str) -> WebAddress:
        if os.environ.get(_CONNECTION_STRING):
            self.require("azure", "azure.storage.blob")
            client = _client_of_connection_string()
            if not host or client.account_name in (None, self._account):
                self._account, self._uses_connection_string = client.account_name, True
                return WebAddress.of_endpoint(client.url, _CONNECTION_STRING)
        if not host and (url := os.environ.get("AZURE_STORAGE_SERVICE_ENDPOINT")):
            return WebAddress.of_endpoint(url, "AZURE_STORAGE_SERVICE_ENDPOINT")
        if not self._account:
            raise UsageError(
                "The URL names no storage account. Set AZURE_STORAGE_ACCOUNT_NAME, or write it as "
                "abfs://container@account.dfs.core.windows.net/prefix."
            )
        host = host.replace(".dfs.", ".blob.", 1) if "." in host else f"{self._account}.blob.core.windows.net"
        return WebAddress.of_endpoint(f"https://{host}", "The storage account's name")


def _client_of_connection_string() -> Any:
    from azure.storage.blob import BlobServiceClient

    try:
        return BlobServiceClient.from_connection_string(os.environ[_CONNECTION_STRING].strip())
    except (ValueError, KeyError):
        raise UsageError(
            f"{_CONNECTION_STRING} is malformed. Copy it again from the account's page."
        ) from None


def _sign_with_key(account: str, key: str) -> Authorization:
    """Return a shared access signature for an hour. Unlike the key itself, it needs no work for each GET."""
    from azure.storage.blob import generate_account_sas

    expires_at = time.time() + _SIGNATURE_SECONDS
    expiry = datetime.fromtimestamp(expires_at, timezone.utc)
    try:
        signature = generate_account_sas(account, key.strip(), "co", "rwl", expiry)
    except ValueError:
        cause = "the storage account's key is malformed"
        raise AttemptFailure(cause, "Copy it again", CredentialsError, max_attempts=1) from None
    return Authorization(query=signature, expires_at=expires_at)


def _get_token() -> Authorization:
    from azure.identity import ClientSecretCredential, DefaultAzureCredential

    tenant, client, secret = (
        os.environ.get(f"AZURE_STORAGE_{name}", "") for name in ("TENANT_ID", "CLIENT_ID", "CLIENT_SECRET")
    )
    credential: Any = ClientSecretCredential(tenant, client, secret) if client else DefaultAzureCredential()
    with credential:
        token = credential.get_token(_SCOPE)
    return Authorization({"authorization": f"Bearer {token.token}"}, expires_at=token.expires_on)
