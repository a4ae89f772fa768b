"""What S3's answers mean. No I/O."""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Mapping
from xml.etree import ElementTree

from s3stream.errors import (
    AccessError,
    BadSampleError,
    BucketError,
    ChangedObjectError,
    CredentialsError,
    MissingObjectError,
    RefusedError,
)
from s3stream.store.base import MAX_OBJECT_BYTES, ObjectRef
from s3stream.store.failure import Failure
from s3stream.store.route import Route

_THROTTLED = {
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "KMS.ThrottlingException",
}
_PASSING = {"RequestTimeout", "InternalError", "OperationAborted"}
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired"}
_WRONG_KEYS = {"InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"}
ARCHIVED = {"GLACIER", "DEEP_ARCHIVE", "ARCHIVE"}
"""Storage classes, and Intelligent-Tiering's tiers, that must be restored before a GET."""
_MD5 = re.compile("[0-9a-f]{32}")
_INDEX_AGAIN = "Run `s3stream index` again"


def error_fields(body: bytes) -> dict[str, str]:
    """`Code`, `Message` and the like. Empty if the body is not one of S3's errors."""
    try:
        return _fields(ElementTree.fromstring(body))
    except ElementTree.ParseError:
        return {}


def judge_refusal(
    status: int, headers: Mapping[str, str], said: Mapping[str, str], route: Route, of_object: bool
) -> Failure:
    code = said.get("Code", "")[:60]
    answer = f"{route.origin} answered {status} {code}".rstrip()
    region = headers.get("x-amz-bucket-region") or said.get("Region")
    if status in (301, 302, 307, 400) and region and region != route.region:
        cause = f"the bucket is in the region {region}"
        return Failure(cause, "Give that region", tries=3, at_once=1, signal="region", detail=region)
    if code in _THROTTLED or status in (429, 503):
        return Failure(answer, "Try later, or lower S3Options(concurrency=...)", signal="slow down")
    if code in _PASSING or status == 408 or (status >= 500 and status != 501):
        return Failure(answer, "Try later, or raise S3Options(retry_for=...)")
    if code == "RequestTimeTooSkewed":
        cause, date = "this machine's clock is too far from the server's", headers.get("date", "")
        return Failure(
            cause, "Set the clock", CredentialsError, tries=3, at_once=1, signal="clock", detail=date
        )
    if code in _EXPIRED:
        cause, remedy = f"the AWS credentials have expired ({code})", "Renew them, as with `aws sso login`"
        return Failure(cause, remedy, CredentialsError, early_seconds=1, at_once=1, signal="credentials")
    if code in _WRONG_KEYS:
        # Tried again, in case the keys were rotated under a running job.
        cause = f"{route.origin} rejected the AWS credentials ({code})"
        remedy = "Check the access key, the secret key and the profile, and that they belong to this endpoint"
        return Failure(cause, remedy, CredentialsError, tries=5, signal="credentials")
    return _judge_final(status, code, said.get("Message", ""), route, of_object)


def _judge_final(status: int, code: str, message: str, route: Route, of_object: bool) -> Failure:
    if code == "NoSuchBucket":
        cause = f"the bucket '{route.bucket}' does not exist at {route.origin}"
        return Failure(cause, "Check its name and the endpoint URL", BucketError, tries=1)
    if code == "NoSuchKey" and of_object:
        return Failure("the object no longer exists", _INDEX_AGAIN, MissingObjectError, tries=1)
    if code == "InvalidObjectState":
        return Failure("the object is archived", "Restore it, or index again", MissingObjectError, tries=1)
    if code in ("PermanentRedirect", "TemporaryRedirect", "IllegalLocationConstraintException"):
        cause = f"the bucket is not in the region {route.region} ({code})"
        return Failure(cause, "Give its region in --region or S3Options(region=...)", BucketError, tries=1)
    if not code:
        return not_s3(route, f"status {status} and no S3 error code")
    words = f"{code}: {message[:300].rstrip('.')}" if message and message != code else code
    if status not in (401, 403):
        return Failure(f"{route.origin} answered {status} {words}", error=RefusedError, tries=1)
    cause = f"access was denied ({words})"
    remedy = (
        f"Check that these credentials have s3:{'GetObject' if of_object else 'ListBucket'} on it. "
        "A Requester Pays bucket needs --request-payer or S3Options(request_payer=True)"
    )
    if of_object:
        cause += ", or the object no longer exists: S3 says the same of both to those who may not list"
    return Failure(cause, remedy, AccessError, tries=1)


def not_s3(route: Route, evidence: str) -> Failure:
    """A mistake at first contact. Later it is a proxy or a gateway having a bad moment."""
    cause = f"{route.origin} does not answer like S3 ({evidence})"
    return Failure(cause, "Check the endpoint URL and its port, and any proxy", early_seconds=1)


def check_version(ref: ObjectRef, headers: Mapping[str, str], route: Route) -> None:
    """Made before the body is read."""
    etag, length = clean_etag(headers.get("etag", "")), headers.get("content-length", str(ref.size))
    if not etag and int(length) != ref.size:
        raise not_s3(route, "a reply with no ETag, of another size than the object")
    check_unchanged(ref, int(length), etag)


def check_size(ref: ObjectRef) -> None:
    if ref.size > MAX_OBJECT_BYTES:
        cause = f"it has {ref.size:,} bytes, and the limit is 1 GiB"
        raise Failure(cause, "Leave it out with --exclude", BadSampleError, tries=1)


def check_unchanged(ref: ObjectRef, size: int, etag: str) -> None:
    if size != ref.size:
        difference = f"it had {ref.size:,} bytes and now has {size:,}"
    elif etag and ref.etag and etag != clean_etag(ref.etag):
        difference = f"its ETag was {ref.etag} and now is {etag}"
    else:
        return
    raise Failure(
        f"the object changed after indexing ({difference})", _INDEX_AGAIN, ChangedObjectError, tries=1
    )


def check_md5(body: bytes, headers: Mapping[str, str], route: Route) -> None:
    etag = clean_etag(headers.get("etag", "")).lower()
    etag_is_md5 = (
        _MD5.fullmatch(etag)
        and not headers.get("x-amz-server-side-encryption", "").startswith("aws:kms")
        and "x-amz-server-side-encryption-customer-algorithm" not in headers
        and not route.is_directory_bucket
    )
    if etag_is_md5 and hashlib.md5(body, usedforsecurity=False).hexdigest() != etag:
        remedy = "Upload the object again, or turn verify_md5 off if this server's ETags are not MD5s"
        raise Failure("the body's MD5 does not match its ETag", remedy, tries=9, at_once=1)


def unpack(body: bytes, headers: Mapping[str, str]) -> bytes:
    """Undo `Content-Encoding: gzip`. Upload tools also set that header on files that are not packed."""
    if "gzip" not in headers.get("content-encoding", "").lower() or not body.startswith(b"\x1f\x8b"):
        return body
    parts, room = [], MAX_OBJECT_BYTES
    try:
        while body.startswith(b"\x1f\x8b"):
            member = zlib.decompressobj(wbits=31)
            parts.append(member.decompress(body, room + 1))
            room -= len(parts[-1])
            if not member.eof or room < 0:
                raise zlib.error("it is cut short, or unpacks to more than 1 GiB")
            body = member.unused_data
    except zlib.error as error:
        cause = f"its gzip encoding is unusable ({error})"
        raise Failure(cause, "Upload it again", BadSampleError, tries=2) from None
    return b"".join(parts)


def clean_etag(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def _fields(element: ElementTree.Element) -> dict[str, str]:
    return {child.tag.rpartition("}")[2]: child.text or "" for child in element}
