"""The checks that every store makes of an object against its row in the index."""

from s3stream.errors import BadSampleError, ChangedObjectError, RefusedError
from s3stream.store.failure import AttemptFailure
from s3stream.store.protocol import ObjectRef

# Objects are held in memory whole, several at a time.
MAX_OBJECT_BYTES = 1 << 30
INDEX_AGAIN = "Run `s3stream index` again"


def check_size_limit(ref: ObjectRef) -> None:
    if ref.length > MAX_OBJECT_BYTES:
        cause = f"it has {ref.length:,} bytes, and the limit is 1 GiB"
        raise AttemptFailure(cause, "Leave it out with --exclude", BadSampleError, max_attempts=1)


def check_unchanged(ref: ObjectRef, size: int, etag: str) -> None:
    if size != ref.size:
        difference = f"it had {ref.size:,} bytes and now has {size:,}"
    elif etag != ref.etag and etag and ref.etag and etag != clean_etag(ref.etag):
        difference = f"its ETag was {ref.etag} and now is {etag}"
    else:
        return
    cause = f"the object changed after indexing ({difference})"
    raise AttemptFailure(cause, INDEX_AGAIN, ChangedObjectError, max_attempts=1)


def check_complete(ref: ObjectRef, body: bytes, remedy: str) -> None:
    if len(body) != ref.length:
        raise AttemptFailure(
            f"{len(body):,} bytes arrived instead of {ref.length:,}", remedy, immediate_retries=1
        )


def range_ignored() -> AttemptFailure:
    """Return the failure for a server that sent a whole archive when a part of it was requested."""
    cause = "the server ignored the Range header, and archives are read in byte ranges"
    remedy = "Check the server and any proxy in front of it, or unpack the archive"
    return AttemptFailure(cause, remedy, RefusedError, max_attempts=3)


def clean_etag(etag: str) -> str:
    """Return the ETag without its quotes and its mark for a weak ETag."""
    return etag.removeprefix("W/").strip('"')
