"""Reading a page of a listing. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from s3stream.store.base import Listed
from s3stream.store.failure import Failure
from s3stream.store.replies import ARCHIVED, clean_etag, not_s3
from s3stream.store.route import Route

_FIELDS = ("Key", "Size", "ETag", "StorageClass")
_PLAIN_FIELDS = [
    re.compile(r"<Key>([^<&\r]*)</Key>"),
    re.compile(r"<Size>(\d+)</Size>"),
    re.compile(r'<ETag>(?:"|&quot;|&#34;)?([^<&"]*)(?:"|&quot;|&#34;)?</ETag>'),
    re.compile(r"<StorageClass>(\w*)</StorageClass>"),
]
_JOINT = re.compile(r"</Contents>\s*<Contents>")


class Page(NamedTuple):
    objects: list[Listed]
    next_token: str | None


def parse_page(body: bytes, prefix: str, route: Route) -> Page:
    """Keys come back relative to `prefix`."""
    try:
        envelope, columns = _skimmed(body)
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
        below = [key[len(prefix) :] for key in keys]
        objects = list(
            map(Listed, below, map(int, sizes), map(clean_etag, etags), map(ARCHIVED.__contains__, storage))
        )
    except (ElementTree.ParseError, ValueError):
        if b"ListBucketResult" in body[:1000]:
            raise Failure(f"{route.origin} sent a broken listing", "Try later") from None
        raise not_s3(route, "its reply is no listing") from None
    if root.findtext(f"{namespace}IsTruncated", "").lower() != "true":
        return Page(objects, None)
    if token := root.findtext(f"{namespace}NextContinuationToken"):
        return Page(objects, token)
    raise Failure(
        "the listing breaks off with no way to continue", "The server must support ListObjectsV2", tries=3
    )


def _skimmed(body: bytes) -> tuple[bytes | str, list[list[str]] | None]:
    """The page without its entries, and their fields, where each entry has all four in plain form.

    A tree of a thousand entries takes five times as long, and would bound the speed of a listing.
    """
    text = body.decode(errors="replace")
    start, end, count = text.find("<Contents>"), text.rfind("</Contents>"), text.count("<Contents>")
    if count and body.isascii() and "<!" not in text and len(_JOINT.findall(text)) == count - 1:
        columns = [field.findall(text, start, end) for field in _PLAIN_FIELDS]
        if all(len(column) == count for column in columns):
            return text[:start] + text[end + len("</Contents>") :], columns
    return body, None
