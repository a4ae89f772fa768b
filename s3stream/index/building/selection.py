"""Which of the listed keys become rows, and why the others do not."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

from s3stream.errors import UsageError
from s3stream.index.building.summary import Reason
from s3stream.store import Listed

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")

_SURROGATE = re.compile("[\ud800-\udfff]")

Globs = str | Iterable[str] | None


class Selection:
    """Globs match the whole key below the source, and `*` crosses slashes, as in the AWS CLI.

    An `include` that ends in `*` picks among the images. Any other, and `*` alone, takes every file
    that it matches, which is how arrays and audio get into an index. `partners` are regular expressions.
    """

    def __init__(self, include: Globs, exclude: Globs, partners: Iterable[str] = ()) -> None:
        self._partners = re.compile(pattern, re.DOTALL) if (pattern := "|".join(partners)) else None
        includes = _as_list(include, "include")
        self._include = _compile(includes) if includes else None
        self._any_kind = _compile([glob for glob in includes if glob == "*" or not glob.endswith("*")])
        excludes = _as_list(exclude, "exclude")
        self._exclude = _compile(excludes) if excludes else None
        self._pruned = _compile([glob for glob in excludes if glob.endswith("*")])
        self.unmatched = {glob: _compile([glob]) for glob in includes + excludes}
        """The globs that no key has matched so far."""

    def enters(self, folder: str) -> bool:
        """False if all that it may hold is excluded."""
        return not self._pruned.match(folder)

    def reason_against(self, listed: Listed) -> Reason | None:
        key = listed.key
        if self.unmatched:
            self.unmatched = {glob: rule for glob, rule in self.unmatched.items() if not rule.match(key)}
        if self._exclude and self._exclude.match(key):
            return Reason.EXCLUDED
        if self._include and not self._include.match(key):
            return Reason.NOT_INCLUDED
        if not key.isascii() and _SURROGATE.search(key):
            return Reason.NOT_UTF8
        if not key or key.endswith("/"):
            return Reason.MARKER
        if self._partners and self._partners.fullmatch(key):
            return Reason.PARTNER
        if not key.lower().endswith(IMAGE_EXTENSIONS) and not self._any_kind.match(key):
            return Reason.NOT_AN_IMAGE
        if not listed.size:
            return Reason.EMPTY
        return Reason.ARCHIVED if listed.archived else None


def _as_list(globs: Globs, name: str) -> list[str]:
    if globs is None:
        return []
    items = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{name} must be a glob such as '*.jpg', or a list of globs.")
    # `folder/` means what is in the folder.
    return [f"{item}*" if item.endswith("/") else item for item in map(str, items)]


def _compile(globs: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(_any_case_extension(glob)) for glob in globs) or "(?!)")


def _any_case_extension(glob: str) -> str:
    """An extension matches in any case, as ImageFolder's do."""
    return re.sub(
        r"(?<=\.)[A-Za-z0-9]+\Z", lambda m: "".join(f"[{c.lower()}{c.upper()}]" for c in m[0]), glob
    )
