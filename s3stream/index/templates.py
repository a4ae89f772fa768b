"""Keys made from other text, as in `masks/{stem}.png`."""

from __future__ import annotations

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import UsageError, printable

_FOLDERS, _EXTENSION = r"(?s)^.*/", r"\.[^./]*$"
_CUTS = {
    "": (),
    "path": (_EXTENSION,),
    "dir": (r"/?[^/]*$",),
    "dir/": (r"[^/]*$",),
    "name": (_FOLDERS,),
    "stem": (_FOLDERS, _EXTENSION),
    "ext": (_FOLDERS, r"(?s)^(.*\.|[^.]*$)"),
}
_FIELD = re.compile(r"(?P<part>[a-z/]*)(?:-(?P<ending>[^:]+))?(?::0(?P<width>\d\d?)d?)?")


def part_of(keys: pa.Array, part: str) -> pa.Array:
    for cut in _CUTS[part]:
        keys = pc.replace_substring_regex(keys, cut, "", max_replacements=1)
    return keys


class Template:
    """`columns` are the names that may stand in braces besides the parts of a key."""

    def __init__(self, text: object, flag: str, columns: list[str]) -> None:
        if not isinstance(text, str):
            raise UsageError(f"{flag} takes a template such as '{{stem}}.png', not {text!r}.")
        # With the slash inside, a key that lies in no folder gets none.
        parts = re.split(r"\{([^{}]*)\}", text.replace("{dir}/", "{dir/}"))
        self._literals, self._fields = parts[::2], parts[1::2]
        unknown = [each for each in self._fields if not _parsed(each) and each not in columns]
        if unknown or not self._fields or re.search("[{}]", "".join(self._literals)):
            fault = f"has the unknown field {{{unknown[0]}}}" if unknown else "needs a field in braces"
            raise UsageError(
                printable(
                    f"The template '{text}' of {flag} {fault}. There are {{}} for the whole, {{path}}, "
                    f"{{dir}}, {{name}}, {{stem}} and {{ext}}. Put the template in single quotes."
                )
            )

    def fill(self, keys: pa.Array, columns: Mapping[str, pa.Array]) -> pa.Array:
        text = pa.large_string()
        parts = [pa.scalar(self._literals[0], text)]
        for field, literal in zip(self._fields, self._literals[1:], strict=True):
            if match := _parsed(field):
                values = part_of(keys, match["part"])
                if match["ending"]:
                    ending = literal_pattern(match["ending"])
                    values = pc.replace_substring_regex(values, f"{ending}$", "", max_replacements=1)
                if match["width"]:
                    values = pc.utf8_lpad(values, int(match["width"]), "0")
            else:
                values = columns[field].cast(text).fill_null("")
            parts += [values, pa.scalar(literal, text)]
        return pc.binary_join_element_wise(*parts, pa.scalar("", text))

    def pattern(self) -> str | None:
        """A regular expression for all that it can give. None if that is anything at all."""
        if not any(self._literals):
            return None
        shapes = {"name": "[^/]*", "stem": "[^/]*", "ext": "[^/]*"}
        holes = [
            shapes.get(match["part"], ".*") if (match := _parsed(each)) else ".*" for each in self._fields
        ]
        return "".join(
            re.escape(text) + hole for text, hole in zip(self._literals, [*holes, ""], strict=True)
        )


def _parsed(field: str) -> re.Match[str] | None:
    match = _FIELD.fullmatch(field)
    return match if match and match["part"] in _CUTS else None


def literal_pattern(text: str) -> str:
    """Matches just that text in RE2, which Arrow uses."""
    return "".join(f"\\x{{{ord(each):x}}}" for each in text)
