"""Reading URLs. They are plain text, as in the AWS CLI: `%`, `?` and `#` are part of the key."""

import re

from s3stream.errors import UsageError, printable

_BUCKET = (
    r"arn:[^:/]+:s3-outposts:[^:/]*:\d+:outpost[/:][^/:]+[/:]accesspoint[/:][^/]+"
    r"|arn:[^:/]+:s3[^:/]*:[^:/]*:\d+:accesspoint[/:][^/]+"
    r"|[\w.-]{1,255}"
)
_URL = re.compile(rf"(?i:s3)://({_BUCKET})(?:/(.*))?", re.DOTALL | re.ASCII)


def scheme_of(location: str) -> str:
    """Empty for a path. One slash counts too, as that is what `pathlib` leaves of two."""
    match = re.match(r"([A-Za-z][\w+.-]+):(?:/|:\w+://)", location)
    return match[1].lower() if match else ""


def split_url(url: str) -> tuple[str, str]:
    """The bucket (or access point) and the key."""
    if match := _URL.fullmatch(url):
        return match[1], match[2] or ""
    raise _unusable(
        url,
        "is not an S3 location. Write it as s3://bucket/prefix; a server other than AWS goes in "
        "--endpoint-url or S3Options(endpoint_url=...)",
    )


def as_folder(url: str) -> str:
    """With a closing slash, so that `train` never takes in `train-old`, and keys append to it."""
    scheme = scheme_of(url)
    if scheme == "s3":
        url = "s3://{}/{}".format(*split_url(url))
    elif url.startswith("file:///"):
        url = re.sub(r"^/(?=[A-Za-z]:/)", "", url.removeprefix("file://"))
    elif not scheme:
        if not re.match(r"/|[A-Za-z]:/", url):
            raise _unusable(url, "is neither a URL, such as s3://bucket/prefix, nor an absolute path")
    elif not url[len(scheme) :].startswith("://") or "::" in url:
        raise _unusable(url, f"is no plain URL. Write it as {scheme}://..., or pass a filesystem=")
    elif re.search(r"//[^/]*:.*@|\?", url, re.DOTALL):
        raise _unusable(url, "holds a password or a query. Leave it out, and pass a filesystem= that has it")
    else:
        url = scheme + url[len(scheme) :]
    return url if url.endswith("/") else f"{url}/"


def beside(folder: str, path: str) -> str | None:
    """Where `path` leads from a folder. None if it begins with more `../` than there are folders above."""
    while path.startswith("../"):
        folder, path = folder[: folder.rfind("/", 0, -1) + 1], path[3:]
        if not folder or folder.endswith("://"):
            return None
    return folder + path


def _unusable(url: str, why: str) -> UsageError:
    # It may carry a password before its host, or a signature in its query.
    shown = re.sub(r"(?s)\?.*", "?...", re.sub(r"(?s)/.*@", "//...@", url))
    return UsageError(f"'{printable(shown)}' {why}.")
