"""What people call the columns, as `plain` spells it."""

from s3stream.index import schema

_IMAGES = ("image", "img", "file", "photo", "picture")
_OF_AN_IMAGE = ("", "s", "id", "name", "path", "file", "key", "index", "url")
IMAGE_NAMES = {image + part for image in _IMAGES for part in _OF_AN_IMAGE}
KEY_NAMES = IMAGE_NAMES | {
    "id",
    "idcode",
    "key",
    "s3key",
    "name",
    "fname",
    "path",
    "relativepath",
    "url",
    "uri",
}
LABEL_NAMES = {
    *(word + part for word in ("label", "class", "category", "target") for part in ("", "s", "id", "name")),
    *("classes", "categories", "tags", "breed", "species", "diagnosis", "findinglabels", "predictionstring"),
}
FIRST_WORD_ONLY = "predictionstring"
"""ImageNet's validation labels, where boxes follow the class."""
OURS = {*schema.COLUMNS, *schema.SEVERAL_LABELS, schema.COPY_OF, "row"}


def kept_as(column: str) -> str:
    return f"{column}_" if column in OURS else column
