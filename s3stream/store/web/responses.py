"""What HTTP's statuses and headers mean at any service."""

import contextlib
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from s3stream.errors import (
    AccessError,
    ChangedObjectError,
    CredentialsError,
    MissingObjectError,
    RefusedError,
)
from s3stream.store.checks import INDEX_AGAIN, check_unchanged, range_ignored
from s3stream.store.failure import AttemptFailure
from s3stream.store.protocol import ObjectRef

CHECK_NETWORK = "Check the network, the address and any proxy"
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")


def failure_for(status: int, headers: Mapping[str, str], origin: str, sign_in: str) -> AttemptFailure:
    """Return the failure, with its retry rules, for a status that is not a success."""
    answer = f"{origin} answered {status}"
    if status in (429, 503):
        remedy = "Try later, raise S3Options(retry_for=...), or lower S3Options(concurrency=...)"
        return AttemptFailure(answer, remedy, kind="throttled", retry_after=retry_after(headers))
    if status == 408 or (status >= 500 and status != 501):
        return AttemptFailure(answer, "Try later, or raise S3Options(retry_for=...)")
    if status == 401:
        return rejected_credentials(answer, sign_in)
    if status == 403:
        return denied(answer, sign_in)
    if status in (404, 410):
        return missing()
    if status == 416:
        cause = "the object changed after indexing (it is shorter now)"
        return AttemptFailure(cause, INDEX_AGAIN, ChangedObjectError, max_attempts=1)
    return AttemptFailure(answer, "Check the address", RefusedError, max_attempts=1)


def rejected_credentials(evidence: str, remedy: str) -> AttemptFailure:
    """Return the failure for credentials that may have expired. Each retry looks them up again."""
    cause = f"the credentials are missing, wrong or expired ({evidence})"
    return AttemptFailure(
        cause, remedy, CredentialsError, first_contact_seconds=1, immediate_retries=1, kind="credentials"
    )


def denied(evidence: str, remedy: str) -> AttemptFailure:
    return AttemptFailure(f"access was denied ({evidence})", remedy, AccessError, max_attempts=1)


def missing() -> AttemptFailure:
    return AttemptFailure("the object no longer exists", INDEX_AGAIN, MissingObjectError, max_attempts=1)


def unexpected(evidence: str) -> AttemptFailure:
    """Return the failure for a response that the service would not give, such as a gateway's."""
    return AttemptFailure(f"the server sent {evidence}", CHECK_NETWORK, first_contact_seconds=1)


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that `Retry-After`, or a `RateLimit` with nothing left, asks a client to wait."""
    used_up = _USED_UP.search(headers.get("ratelimit", ""))
    seconds, text = float(used_up[1]) if used_up else 0.0, headers.get("retry-after", "")
    if text.isdecimal():
        return max(seconds, float(text))
    with contextlib.suppress(ValueError):
        return max(seconds, parsedate_to_datetime(text).timestamp() - time.time())
    return seconds


def total_size(headers: Mapping[str, str]) -> int | None:
    """Return the size of the whole object, if the response gives it."""
    text = headers.get("content-range", "").partition("/")[2] or headers.get("content-length", "")
    return int(text) if text.isdecimal() else None


def check_extent(ref: ObjectRef, headers: Mapping[str, str]) -> None:
    """Check from the headers alone that the object has its indexed size, and that the right part follows."""
    size = total_size(headers)
    if content_range := headers.get("content-range"):
        check_unchanged(ref, ref.size if size is None else size, "")
        start = ref.byte_range[0] if ref.byte_range else 0
        if not content_range.startswith(f"bytes {start}-{start + ref.length - 1}/"):
            raise unexpected("another byte range than was requested")
    elif ref.length != ref.size and size == ref.length:
        raise unexpected("a reply to a range request with no Content-Range")
    else:
        check_unchanged(ref, ref.size if size is None else size, "")
        if ref.length != ref.size:
            raise range_ignored()
