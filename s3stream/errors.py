"""s3stream's errors. Each takes one string, because torch rebuilds a worker's error from its message."""


class S3StreamError(Exception):
    """The base of every error that s3stream raises."""


class S3StreamWarning(UserWarning):
    """The category of every warning that s3stream gives."""


class UsageError(S3StreamError, ValueError):
    """An argument or a setting is invalid."""


class RowError(S3StreamError, IndexError):
    """A row number is out of range, or is not an integer."""


class BadIndexError(S3StreamError):
    """An index cannot be built, read or written."""


class AccessError(S3StreamError):
    """The object store was reached, but it denied access."""


class CredentialsError(AccessError):
    """Credentials are missing, expired or rejected."""


class BucketError(AccessError):
    """The bucket does not exist at that endpoint or in that region."""


class UnreachableError(S3StreamError):
    """The object store gave no usable response in time."""


class UnknownHostError(UnreachableError):
    """The host name of the endpoint or of the proxy cannot be resolved."""


class TlsError(UnreachableError):
    """The server's certificate is not trusted, or the server does not support TLS."""


class RefusedError(UnreachableError):
    """The object store rejected a request in a way that a retry cannot fix."""


class ChangedObjectError(S3StreamError):
    """An object has been overwritten since the index was built."""


class BadSampleError(S3StreamError):
    """One object is missing or cannot be decoded. `on_error` handles only this kind of error."""

    is_skipped = False
    """Whether the dataset has `on_error="skip"`, so that a batch goes on without the sample."""


class MissingObjectError(BadSampleError):
    """An indexed object was deleted or archived."""


class DecodeError(BadSampleError):
    """An object's bytes cannot be decoded."""


def printable(text: str) -> str:
    """Escape control characters, so that a key or a server's message cannot control a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
