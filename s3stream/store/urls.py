"""Parsing URLs. They are plain text, as in the AWS CLI: `%`, `?` and `#` are part of the key."""

import re

from s3stream.errors import UsageError, printable

_BUCKET = (
    r"arn:[^:/]+:s3-outposts:[^:/]*:\d+:outpost[/:][^/:]+[/:]accesspoint[/:][^/]+"
    r"|arn:[^:/]+:s3[^:/]*:[^:/]*:\d+:accesspoint[/:][^/]+"
    r"|[\w.-]{1,255}"
)
_URL = re.compile(rf"(?i:s3)://({_BUCKET})(?:/(.*))?", re.DOTALL | re.ASCII)


def scheme_of(location: str) -> str:
    """Return a URL's scheme, or "" for a path. `s3:/bucket` counts too, since `pathlib` turns // into /."""
    match = re.match(r"([A-Za-z][\w+.-]+):(?:/|:\w+://)", location)
    return match[1].lower() if match else ""


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket (or access point) and the key of an S3 URL."""
    if match := _URL.fullmatch(url):
        return match[1], match[2] or ""
    raise _bad_url(
        url,
        "is not an S3 location. Write it as s3://bucket/prefix; a server other than AWS goes in "
        "--endpoint-url or S3Options(endpoint_url=...)",
    )


def as_folder(url: str) -> str:
    """Return the URL with a final slash, so that `train` does not match `train-old` and keys can follow."""
    scheme = scheme_of(url)
    if scheme == "s3":
        url = "s3://{}/{}".format(*split_url(url))
    elif url.startswith("file:///"):
        url = re.sub(r"^/(?=[A-Za-z]:/)", "", url.removeprefix("file://"))
    elif not scheme:
        if not re.match(r"/|[A-Za-z]:/", url):
            raise _bad_url(url, "is neither a URL, such as s3://bucket/prefix, nor an absolute path")
    elif not url[len(scheme) :].startswith("://") or "::" in url:
        raise _bad_url(url, f"is no plain URL. Write it as {scheme}://..., or pass a filesystem=")
    elif re.search(r"//[^/]*:.*@|\?", url, re.DOTALL):
        raise _bad_url(url, "holds a password or a query. Leave it out, and pass a filesystem= that has it")
    else:
        url = scheme + url[len(scheme) :]
    return url if url.endswith("/") else f"{url}/"


def beside(folder: str, path: str) -> str | None:
    """Resolve `path` relative to a folder. Return None if its `../` parts lead above the root."""
    while path.startswith("../"):
        folder, path = folder[: folder.rfind("/", 0, -1) + 1], path[3:]
        if not folder or folder.endswith("://"):
            return None
    return folder + path


def at_commit_of(source: str, folder: str) -> str:
    """Return `folder` at the same commit as `source`, if both are in one Hugging Face dataset."""
    pinned = re.match(r"(hf://datasets/[^/@]+/[^/@]+)@[0-9a-f]{40}/", source)
    if pinned and folder.startswith(f"{pinned[1]}/"):
        return pinned[0] + folder.removeprefix(f"{pinned[1]}/")
    return folder


def _bad_url(url: str, problem: str) -> UsageError:
    # The URL may hold a password before its host, or a signature in its query.
    shown = re.sub(r"(?s)\?.*", "?...", re.sub(r"(?s)/.*@", "//...@", url))
    return UsageError(f"'{printable(shown)}' {problem}.")
