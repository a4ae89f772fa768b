"""Interpreting S3's responses: its errors, and the checks of an object."""

import dataclasses
import hashlib
import re
import zlib
from collections.abc import Mapping
from xml.etree import ElementTree

from s3stream.errors import (
    AccessError,
    BucketError,
    ChangedObjectError,
    CredentialsError,
    DecodeError,
    MissingObjectError,
    RefusedError,
)
from s3stream.store.checks import INDEX_AGAIN, MAX_OBJECT_BYTES, check_unchanged, clean_etag, range_ignored
from s3stream.store.failure import AttemptFailure
from s3stream.store.protocol import ObjectRef
from s3stream.store.s3.route import BucketEndpoint

_THROTTLED = {
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "KMS.ThrottlingException",
}
_TRANSIENT = {"RequestTimeout", "InternalError", "OperationAborted"}
EXPIRED = {"ExpiredToken", "TokenRefreshRequired"}
WRONG_KEYS = {"InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"}
_REDIRECTS = {"PermanentRedirect", "TemporaryRedirect", "IllegalLocationConstraintException"}
ARCHIVED_CLASSES = {"GLACIER", "DEEP_ARCHIVE"}
"""The storage classes that must be restored before a GET. Google's class ARCHIVE can be read at once."""
ARCHIVED = {*ARCHIVED_CLASSES, "ARCHIVE"}
"""Those classes, and Intelligent-Tiering's archive tiers as an inventory names them."""
_MD5 = re.compile("[0-9a-f]{32}")


def error_fields(body: bytes) -> dict[str, str]:
    """Return the fields of an S3 error, such as `Code` and `Message`. Another body gives no fields."""
    try:
        return {field.tag.rpartition("}")[2]: field.text or "" for field in ElementTree.fromstring(body)}
    except ElementTree.ParseError:
        return {}


def failure_for(
    status: int, headers: Mapping[str, str], fields: Mapping[str, str], route: BucketEndpoint, is_object: bool
) -> AttemptFailure:
    """Return the failure, with its retry rules, for a response that is not a success."""
    code = fields.get("Code", "")[:60]
    answer = f"{route.origin} answered {status} {code}".rstrip()
    region = _named_region(headers, fields)
    if status in (301, 302, 307, 400) and region and region != route.region:
        cause, remedy = f"the bucket is in the region {region}", "Give that region"
        return AttemptFailure(
            cause, remedy, max_attempts=3, immediate_retries=1, kind="region", detail=region
        )
    if code in _THROTTLED or status in (429, 503):
        return AttemptFailure(answer, "Try later, or lower S3Options(concurrency=...)", kind="throttled")
    if code in _TRANSIENT or status == 408 or (status >= 500 and status != 501):
        return AttemptFailure(answer, "Try later, or raise S3Options(retry_for=...)")
    if code == "RequestTimeTooSkewed":
        cause = "this machine's clock is too far from the server's"
        failure = AttemptFailure(
            cause, "Set the clock", CredentialsError, max_attempts=3, immediate_retries=1
        )
        return dataclasses.replace(failure, kind="clock", detail=headers.get("date", ""))
    if code in EXPIRED:
        cause, remedy = f"the AWS credentials have expired ({code})", "Renew them, as with `aws sso login`"
        failure = AttemptFailure(
            cause, remedy, CredentialsError, first_contact_seconds=1, immediate_retries=1
        )
        return dataclasses.replace(failure, kind="credentials")
    if code in WRONG_KEYS:
        # This is retried, in case the keys were rotated under a running job.
        cause = f"{route.origin} rejected the AWS credentials ({code})"
        remedy = "Check the access key, the secret key and the profile, and that they belong to this endpoint"
        return AttemptFailure(cause, remedy, CredentialsError, max_attempts=5, kind="credentials")
    return _final_failure(status, code, fields, route, is_object)


def is_redirect_without_region(headers: Mapping[str, str], fields: Mapping[str, str]) -> bool:
    return fields.get("Code") in _REDIRECTS and not _named_region(headers, fields)


def _named_region(headers: Mapping[str, str], fields: Mapping[str, str]) -> str | None:
    return headers.get("x-amz-bucket-region") or fields.get("Region")


def _final_failure(
    status: int, code: str, fields: Mapping[str, str], route: BucketEndpoint, is_object: bool
) -> AttemptFailure:
    if code == "NoSuchBucket":
        cause = f"the bucket '{route.bucket}' does not exist at {route.origin}"
        return AttemptFailure(cause, "Check its name and the endpoint URL", BucketError, max_attempts=1)
    if code == "NoSuchKey" and is_object:
        return AttemptFailure("the object no longer exists", INDEX_AGAIN, MissingObjectError, max_attempts=1)
    if status == 416:
        cause = "the object changed after indexing (it is shorter now)"
        return AttemptFailure(cause, INDEX_AGAIN, ChangedObjectError, max_attempts=1)
    if code == "InvalidObjectState":
        cause, remedy = "the object is archived", "Restore it, or index again"
        if fields.get("AccessTier") or fields.get("StorageClass") == "INTELLIGENT_TIERING":
            cause += " by Intelligent-Tiering"
            remedy = (
                "Restore it with `aws s3api restore-object`. A listing does not show the tier, so to leave "
                "such objects out, index with an --inventory that has the access tier"
            )
        return AttemptFailure(cause, remedy, MissingObjectError, max_attempts=1)
    if code in _REDIRECTS:
        cause = f"the bucket is not in the region {route.region} ({code})"
        remedy = "Give its region in --region or S3Options(region=...)"
        return AttemptFailure(cause, remedy, BucketError, max_attempts=1)
    if not code:
        return not_s3(route, f"status {status} and no S3 error code")
    message = fields.get("Message", "")
    text = f"{code}: {message[:300].rstrip('.')}" if message and message != code else code
    if status not in (401, 403):
        return AttemptFailure(
            f"{route.origin} answered {status} {text}", error_type=RefusedError, max_attempts=1
        )
    cause = f"access was denied ({text})"
    remedy = (
        f"Check that these credentials have s3:{'GetObject' if is_object else 'ListBucket'} on it. "
        "A Requester Pays bucket needs --request-payer or S3Options(request_payer=True)"
    )
    if is_object:
        cause += ", or the object no longer exists: S3 says the same of both to those who may not list"
    return AttemptFailure(cause, remedy, AccessError, max_attempts=1)


def not_s3(route: BucketEndpoint, evidence: str) -> AttemptFailure:
    """Return the failure for a response that S3 would not give: a wrong endpoint, or a gateway's fault."""
    cause = f"{route.origin} does not answer like S3 ({evidence})"
    return AttemptFailure(
        cause, "Check the endpoint URL and its port, and any proxy", first_contact_seconds=1
    )


def check_version(ref: ObjectRef, headers: Mapping[str, str], route: BucketEndpoint) -> None:
    """Check from the headers alone that the object is the version in the index."""
    etag, length = clean_etag(headers.get("etag", "")), headers.get("content-length", str(ref.size))
    if content_range := headers.get("content-range"):
        sent, _, total = content_range.removeprefix("bytes ").partition("/")
        check_unchanged(ref, int(total) if total.isdecimal() else ref.size, etag)
        if sent != range_text(ref.byte_range or (0, ref.size)):
            raise not_s3(route, "a reply with another byte range than was requested")
        return
    if not etag and int(length) != ref.size:
        raise not_s3(route, "a reply with no ETag, of another size than the object")
    if ref.length != ref.size and int(length) == ref.length:
        raise not_s3(route, "a reply to a range request with no Content-Range")
    check_unchanged(ref, int(length), etag)
    if ref.length != ref.size:
        raise range_ignored()


def may_be_transcoded(ref: ObjectRef, headers: Mapping[str, str]) -> bool:
    """Return whether the server may have packed or unpacked the object, which would explain a wrong size."""
    etag = headers.get("etag", "")
    is_other_version = etag and ref.etag and clean_etag(etag) != clean_etag(ref.etag)
    return "content-range" not in headers and (not is_other_version or shows_transcoding(headers))


def shows_transcoding(headers: Mapping[str, str]) -> bool:
    """Return whether the headers hint that the body is not the stored bytes."""
    is_weak = headers.get("etag", "").startswith("W/")
    return is_weak or headers.get("x-goog-stored-content-encoding") == "gzip"


def range_text(byte_range: tuple[int, int]) -> str:
    """Return an offset and a length as HTTP writes them: the first and the last byte."""
    offset, length = byte_range
    return f"{offset}-{offset + length - 1}"


def check_md5(body: bytes, headers: Mapping[str, str], route: BucketEndpoint) -> None:
    etag = clean_etag(headers.get("etag", "")).lower()
    etag_is_md5 = (
        _MD5.fullmatch(etag)
        and not headers.get("x-amz-server-side-encryption", "").startswith("aws:kms")
        and "x-amz-server-side-encryption-customer-algorithm" not in headers
        and not route.is_directory_bucket
    )
    if etag_is_md5 and hashlib.md5(body, usedforsecurity=False).hexdigest() != etag:
        remedy = "Upload the object again, or turn verify_md5 off if this server's ETags are not MD5s"
        raise AttemptFailure(
            "the body's MD5 does not match its ETag", remedy, max_attempts=9, immediate_retries=1
        )


def is_gzipped(body: bytes, headers: Mapping[str, str]) -> bool:
    """Return whether `Content-Encoding: gzip` applies. Upload tools also set it on files that are plain."""
    return "gzip" in headers.get("content-encoding", "").lower() and body.startswith(b"\x1f\x8b")


def decompress(body: bytes) -> bytes:
    parts, bytes_left = [], MAX_OBJECT_BYTES
    try:
        while body.startswith(b"\x1f\x8b"):
            member = zlib.decompressobj(wbits=31)
            parts.append(member.decompress(body, bytes_left + 1))
            bytes_left -= len(parts[-1])
            if not member.eof or bytes_left < 0:
                raise zlib.error("it is cut short, or unpacks to more than 1 GiB")
            body = member.unused_data
    except zlib.error as error:
        raise DecodeError(f"its gzip encoding is unusable ({error})") from None
    return b"".join(parts)
