"""The shape of a dataset's items: `(image, target)`, the image alone, or a dict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from s3stream.errors import UsageError

IMAGE = "image"

Target = str | Sequence[str]
"""The name of a target, or a list of names, which gives a tuple."""


@dataclass(frozen=True)
class SampleLayout:
    """Puts an image and its target together into an item. It does the same for a batch of each."""

    target: Target | Mapping[str, Target] | None
    """What to look up for each row. A dict sample with several entries beside the image has a dict here."""
    keys: tuple[str, ...] = ()
    """The keys of a dict sample."""
    image_key: str = ""

    @classmethod
    def of(cls, target: Target | None, sample: Mapping[str, Target] | None) -> "SampleLayout":
        """Return the layout for the dataset's arguments `target` and `sample`."""
        example = 'as in sample={"pixel_values": "image", "labels": "label"}'
        if sample is None:
            if isinstance(target, Mapping):
                raise UsageError(f"target takes a name or a list. A dict goes in `sample`, {example}.")
            return cls(target)
        if target != "label":
            raise UsageError(f"sample takes the place of target. Name every value in it, {example}.")
        image_keys = [key for key in sample if sample[key] == IMAGE] if isinstance(sample, Mapping) else []
        if len(image_keys) != 1:
            raise UsageError(f'sample must be a dict in which one value is "image", {example}.')
        others = {key: name for key, name in sample.items() if name != IMAGE}
        looked_up = others if len(others) > 1 else next(iter(others.values()), None)
        return cls(looked_up, tuple(sample), image_keys[0])

    def is_like(self, other: "SampleLayout") -> bool:
        """Return whether both layouts give items of one shape, whatever targets they look up."""
        is_same_kind = (self.target is None) == (other.target is None)
        return is_same_kind and (self.keys, self.image_key) == (other.keys, other.image_key)

    def assemble(self, image: Any, target: Any) -> Any:
        if not self.keys:
            return image if self.target is None else (image, target)
        if not isinstance(self.target, Mapping):
            return {key: image if key == self.image_key else target for key in self.keys}
        if not isinstance(target, Mapping):
            raise UsageError(
                f"The target of this dict sample is a dict of {', '.join(map(repr, self.target))}, and a "
                f"transform has returned a {type(target).__name__} for it. Return a dict."
            )
        values = {self.image_key: image, **target}  # A transform may add or remove entries.
        return {key: values[key] for key in self.keys if key in values} | values

    def assemble_batch(self, images: Any, targets: Any) -> Any:
        """Return the batch that torch would collate from such items. It makes a list of a tuple."""
        batch = self.assemble(images, targets)
        return batch if self.keys or self.target is None else list(batch)

    def split(self, item: Any) -> tuple[Any, Any]:
        """Return the image and the target of an item."""
        if not self.keys:
            return (item, None) if self.target is None else item
        others = tuple(value for key, value in item.items() if key != self.image_key)
        return item[self.image_key], others[0] if len(others) == 1 else others
