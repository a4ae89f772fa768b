"""Parsing one page of an S3 listing."""

import re
from typing import NamedTuple
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from s3stream.store.checks import clean_etag
from s3stream.store.failure import AttemptFailure
from s3stream.store.protocol import ListedObject
from s3stream.store.s3.responses import ARCHIVED_CLASSES, not_s3
from s3stream.store.s3.route import BucketEndpoint

_FIELDS = ("Key", "Size", "ETag", "StorageClass")
_PLAIN_FIELDS = [
    re.compile(r"<Key>([^<&\r]*)</Key>"),
    re.compile(r"<Size>(\d+)</Size>"),
    re.compile(r'<ETag>(?:"|&quot;|&#34;)?([^<&"]*)(?:"|&quot;|&#34;)?</ETag>'),
    re.compile(r"<StorageClass>(\w*)</StorageClass>"),
]
_BETWEEN_ENTRIES = re.compile(r"</Contents>\s*<Contents>")


class ListingPage(NamedTuple):
    """One page of a listing. The last page has no `next_token`."""

    objects: list[ListedObject]
    next_token: str | None


def parse_page(body: bytes, prefix: str, route: BucketEndpoint) -> ListingPage:
    """Parse a ListObjectsV2 response. The keys in the result are relative to `prefix`."""
    try:
        envelope, columns = _extract_columns(body)
        root = ElementTree.fromstring(envelope)
        namespace = root.tag.removesuffix("ListBucketResult")
        if namespace == root.tag:
            raise ValueError("no listing")
        entries = root.findall(f"{namespace}Contents")
        keys, sizes, etags, storage = columns or (
            [entry.findtext(namespace + tag, "") for entry in entries] for tag in _FIELDS
        )
        if root.findtext(f"{namespace}EncodingType") == "url":
            keys = [unquote_plus(key, errors="strict") if "%" in key or "+" in key else key for key in keys]
        if not all(key.startswith(prefix) for key in keys):
            raise ValueError("a key outside the prefix")
        relative_keys = [key[len(prefix) :] for key in keys]
        archived = list(map(ARCHIVED_CLASSES.__contains__, storage))
        for row, entry in enumerate(entries):
            if entry.findtext(f"{namespace}RestoreStatus/{namespace}RestoreExpiryDate"):
                archived[row] = False
        objects = list(map(ListedObject, relative_keys, map(int, sizes), map(clean_etag, etags), archived))
    except (ElementTree.ParseError, ValueError):
        if b"ListBucketResult" in body[:1000]:
            raise AttemptFailure(f"{route.origin} sent a broken listing", "Try later") from None
        raise not_s3(route, "its reply is no listing") from None
    if root.findtext(f"{namespace}IsTruncated", "").lower() != "true":
        return ListingPage(objects, None)
    if token := root.findtext(f"{namespace}NextContinuationToken"):
        return ListingPage(objects, token)
    cause = "the listing breaks off with no way to continue"
    raise AttemptFailure(cause, "The server must support ListObjectsV2", max_attempts=3)


def _extract_columns(body: bytes) -> tuple[bytes | str, list[list[str]] | None]:
    """Split a listing page into its outer XML and the columns Key, Size, ETag and StorageClass.

    If regexes cannot read every entry, return the whole XML and None. A parser is five times slower.
    """
    text = body.decode(errors="replace")
    start, end, count = text.find("<Contents>"), text.rfind("</Contents>"), text.count("<Contents>")
    is_plain = body.isascii() and "<!" not in text and "<RestoreExpiryDate" not in text
    if count and is_plain and len(_BETWEEN_ENTRIES.findall(text)) == count - 1:
        columns = [field.findall(text, start, end) for field in _PLAIN_FIELDS]
        if all(len(column) == count for column in columns):
            return text[:start] + text[end + len("</Contents>") :], columns
    return body, None
