"""The filter that decides which listed objects become rows of an index."""

import fnmatch
import functools
import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from s3stream.errors import UsageError
from s3stream.indexing.summary import SkipReason
from s3stream.store import ListedObject

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
"""ImageFolder takes only these from class folders. Elsewhere, `image_extensions()` applies."""
# Pillow recognises these formats, but needs another program to decode them.
_UNDECODED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
ARCHIVE_EXTENSIONS = (
    ".tar",
    ".zip",
    ".parquet",
    ".tar.gz",
    ".tgz",
    ".tar.bz2",
    ".tbz2",
    ".tar.xz",
    ".txz",
    ".tar.zst",
)

# Operating systems and file servers leave these files and folders behind.
SYSTEM_FILE = re.compile(
    r"(?:^|/)(?:\._|(?:\.DS_Store|Thumbs\.db|desktop\.ini)$|(?:__MACOSX|\.AppleDouble|@eaDir|\$RECYCLE\.BIN"
    r"|\.Trashes|\.Trash-\d+|\.Spotlight-V100|\.fseventsd|System Volume Information)/)"
)
_FROM_EXTENSION_ON = re.compile(
    rf"(?is)(?:(?:{'|'.join(map(re.escape, ARCHIVE_EXTENSIONS))})/.*|\.[a-z0-9]+)\Z"
)
_SURROGATE = re.compile("[\ud800-\udfff]")

Globs = str | Iterable[str] | None


def image_extensions() -> tuple[str, ...]:
    """Return the extensions of the formats that Pillow opens, with the plugins that are registered now."""
    return _extensions_among(len(Image.registered_extensions()), len(Image.OPEN))


@functools.cache
def _extensions_among(*plugin_counts: int) -> tuple[str, ...]:
    formats = Image.registered_extensions()
    decoded = Image.OPEN.keys() - _UNDECODED_FORMATS
    others = sorted(extension for extension in formats if formats[extension] in decoded)
    return tuple(dict.fromkeys([*IMAGE_EXTENSIONS, *others]))


class KeyFilter:
    """Decides which listed objects are indexed, by the --include and --exclude globs and by file type.

    A glob matches the whole key below the source, and `*` crosses slashes, as in the AWS CLI. An `include`
    that ends in `*` takes only images. Any other, and `*` alone, takes every file that it matches, which is
    how arrays and audio get into an index. `partner_patterns` are regular expressions for keys to skip.
    `archives` are globs for the objects whose members are indexed instead of the objects themselves.
    """

    def __init__(
        self,
        include: Globs,
        exclude: Globs = None,
        partner_patterns: Iterable[str] = (),
        archives: Globs = None,
        keeps_empty_text: bool = False,
    ) -> None:
        self._keeps_empty_text = keeps_empty_text
        includes, excludes = _as_list(include, "include"), _as_list(exclude, "exclude")
        self._partners = re.compile(pattern, re.DOTALL) if (pattern := "|".join(partner_patterns)) else None
        self._extensions = set(image_extensions())
        self._include = _compile(includes) if includes else None
        self._exclude = _compile(excludes) if excludes else None
        self._any_file_type = _compile([glob for glob in includes if glob == "*" or not glob.endswith("*")])
        self._excluded_folders = _compile([glob for glob in excludes if glob.endswith("*")])
        self.excludes_folders = any(glob.endswith("*") for glob in excludes)
        self._include_prefixes = [re.split(r"[*?[]", glob)[0] for glob in includes or ["*"]]
        archive_globs = _as_list(archives, "archives")
        self.names_archives = bool(archive_globs)
        self._archives = _compile(archive_globs)
        self._any_archive_type = _compile([glob for glob in archive_globs if not glob.endswith("*")])
        self._only_excludes = set(excludes) - set(includes)
        self.has_globs = bool(includes or excludes or archive_globs)
        self.unmatched_globs = {glob: _compile([glob]) for glob in includes + excludes + archive_globs}
        if "" not in self.listing_starts():
            self.note_unseen_keys()

    def note_unseen_keys(self) -> None:
        """Stop counting any `exclude` as unmatched, as it may match keys that this filter never gets."""
        for glob in self._only_excludes:
            self.unmatched_globs.pop(glob, None)

    def should_enter(self, folder: str) -> bool:
        """Return False if every key in `folder` is excluded, so that it need not be listed."""
        return not self._excluded_folders.match(folder)

    def listing_starts(self) -> list[str]:
        """Return texts with one of which each wanted key, and each archive that may hold one, begins."""
        if self.names_archives or self._partners:
            return [""]
        # An extension matches in any case, and an archive's key ends before those of its members.
        return [_FROM_EXTENSION_ON.sub("", start) for start in self._include_prefixes]

    def is_archive(self, key: str) -> bool:
        """Return whether `archives` names an object, or, without such globs, whether it is named like one."""
        has_extension = key.lower().endswith(ARCHIVE_EXTENSIONS)
        if self.names_archives:
            has_extension = bool((self._archives if has_extension else self._any_archive_type).match(key))
        return has_extension and not SYSTEM_FILE.search(key)

    def archive_skip_reason(self, key: str) -> SkipReason | None:
        """Return the reason why no member of an archive can be wanted, or None if it has to be scanned."""
        folder = f"{key}/"
        self._note_matches(key)
        if (self._exclude and self._exclude.match(key)) or not self.should_enter(folder):
            self._note_matches(folder)
            return SkipReason.EXCLUDED
        may_match = any(
            folder.startswith(start) or start.startswith(folder) for start in self._include_prefixes
        )
        if not (may_match or self._partners):
            return SkipReason.NOT_INCLUDED
        return None if is_utf8(key) else SkipReason.NOT_UTF8

    def glob_skip_reason(self, key: str) -> SkipReason | None:
        """Return the reason why the globs leave out `key`, if they do."""
        if self.unmatched_globs:
            self._note_matches(key)
        if self._exclude and self._exclude.match(key):
            return SkipReason.EXCLUDED
        if self._include and not self._include.match(key):
            return SkipReason.NOT_INCLUDED
        return None

    def skip_reason(self, listed: ListedObject, name: str = "", is_image: bool = False) -> SkipReason | None:
        """Return the reason to leave an object out of the index, or None to include it.

        For an archive's member, `name` is its name there, and `is_image` says that it needs no extension.
        """
        key = listed.key
        if self.has_globs and (reason := self.glob_skip_reason(key)):
            return reason
        if not is_utf8(key):
            return SkipReason.NOT_UTF8
        if not key or key.endswith("/"):
            return SkipReason.FOLDER_MARKER
        if self._partners and (self._partners.fullmatch(key) or (name and self._partners.fullmatch(name))):
            return SkipReason.PARTNER
        if not (
            key[key.rfind(".") :].lower() in self._extensions or is_image or self._any_file_type.match(key)
        ):
            return SkipReason.NOT_AN_IMAGE
        if not (listed.size or (self._keeps_empty_text and key.lower().endswith(".txt"))):
            return SkipReason.EMPTY
        return SkipReason.ARCHIVED if listed.archived else None

    def are_other_images(self, keys: pa.Array) -> pa.Array:
        """Return a mask of the images that ImageFolder would leave out, and that `include` does not name."""
        others = "|".join(re.escape(e) for e in self._extensions if e not in IMAGE_EXTENSIONS)
        is_other = pc.match_substring_regex(keys, f"(?i)({others})$")
        is_unnamed = [not self._any_file_type.match(key) for key in keys.filter(is_other).to_pylist()]
        return pc.replace_with_mask(is_other, is_other, pa.array(is_unnamed, pa.bool_()))

    def _note_matches(self, key: str) -> None:
        unmatched = self.unmatched_globs.items()
        self.unmatched_globs = {glob: regex for glob, regex in unmatched if not regex.match(key)}


def is_utf8(name: str) -> bool:
    """Return False if `name` has bytes that could not be decoded."""
    return name.isascii() or not _SURROGATE.search(name)


def _as_list(globs: Globs, argument: str) -> list[str]:
    if globs is None:
        return []
    items = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{argument} must be a glob such as '*.jpg', or a list of globs.")
    # `folder/` means everything in that folder.
    return [f"{item}*" if item.endswith("/") else item for item in map(str, items)]


def _compile(globs: list[str]) -> re.Pattern[str]:
    """Compile globs to one regular expression. An extension matches in any case, as in ImageFolder."""

    def any_case(extension: re.Match[str]) -> str:
        return "".join(f"[{letter.lower()}{letter.upper()}]" for letter in extension[0])

    patterns = [fnmatch.translate(re.sub(r"(?<=\.)[A-Za-z0-9]+\Z", any_case, glob)) for glob in globs]
    return re.compile("|".join(patterns) or "(?!)")
