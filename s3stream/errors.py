"""Our errors. Each is built from one string, because torch rebuilds a worker's error from its text."""


class S3StreamError(Exception):
    """The base of every error that s3stream raises."""


class S3StreamWarning(UserWarning):
    """The category of every warning that s3stream gives."""


class UsageError(S3StreamError, ValueError):
    """An argument or a setting cannot work."""


class RowError(S3StreamError, IndexError):
    """A row number is out of range, or is no whole number."""


class BadIndexError(S3StreamError):
    """An index cannot be built, read or written."""


class AccessError(S3StreamError):
    """The store answers, and does not let us read."""


class CredentialsError(AccessError):
    """Credentials are missing, expired or rejected."""


class BucketError(AccessError):
    """There is no such bucket, at that endpoint or in that region."""


class UnreachableError(S3StreamError):
    """The store gave no usable answer in time."""


class UnknownHostError(UnreachableError):
    """The endpoint's name, or the proxy's, has no address."""


class TlsError(UnreachableError):
    """The server's certificate was refused, or it speaks no TLS."""


class RefusedError(UnreachableError):
    """The store understood a request, and will not carry out one like it."""


class ChangedObjectError(S3StreamError):
    """An object is no longer the one that was indexed."""


class BadSampleError(S3StreamError):
    """One object is unusable. `on_error="replace"` covers this kind and no other."""


class MissingObjectError(BadSampleError):
    """An indexed object was deleted or archived."""


class DecodeError(BadSampleError):
    """An object's bytes are not what the decoder expects."""


def printable(text: str) -> str:
    """Escape control characters, so that a key or a server's words cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
