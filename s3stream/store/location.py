"""Reading s3:// URLs. They are plain text, as in the AWS CLI: `%`, `?` and `#` are part of the key."""

import re

from s3stream.errors import UsageError, printable

_BUCKET = (
    r"arn:[^:/]+:s3-outposts:[^:/]*:\d+:outpost[/:][^/:]+[/:]accesspoint[/:][^/]+"
    r"|arn:[^:/]+:s3[^:/]*:[^:/]*:\d+:accesspoint[/:][^/]+"
    r"|[\w.-]{1,255}"
)
_URL = re.compile(rf"(?i:s3)://({_BUCKET})(?:/(.*))?", re.DOTALL | re.ASCII)


def split_url(url: str) -> tuple[str, str]:
    """The bucket (or access point) and the key."""
    if match := _URL.fullmatch(url):
        return match[1], match[2] or ""
    # A URL of another kind may carry a password before its host, or a signature in its query.
    shown = re.sub(r"(?s)\?.*", "?...", re.sub(r"(?s)//.*@", "//...@", url))
    raise UsageError(
        f"'{printable(shown)}' is not an S3 location. Write it as s3://bucket/prefix; "
        "a server other than AWS goes in --endpoint-url or S3Options(endpoint_url=...)."
    )


def as_folder(url: str) -> str:
    """The URL with a closing slash, so that `train` never takes in `train-old`, and keys append to it."""
    bucket, prefix = split_url(url)
    return f"s3://{bucket}/{prefix}" + ("/" if prefix and not prefix.endswith("/") else "")
