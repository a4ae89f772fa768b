"""Refuses assignments such as `dataset.mode = "L"`, which would have no effect."""

import inspect
import warnings
from numbers import Real
from typing import Any

from PIL import Image

from s3stream.cache import Cache
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.store import S3Options

_DECODING_ARGUMENTS = ("mode", "short_side", "exif_transpose", "value_range")


class FixedArgumentGuard:
    """A mixin that raises if code assigns to a constructor argument that is read only once.

    Names such as `mode` and `cache` are also common for users' own attributes. So a name stays free if a
    subclass sets it itself, and so does a value that the argument would not take.
    """

    def __setattr__(self, name: str, value: object) -> None:
        # The dunder name cannot clash with a subclass's attributes.
        arguments = vars(self).get("__fixed_arguments__", {})
        if name in arguments and not hasattr(type(self), name):
            frame = inspect.currentframe()
            if frame and frame.f_back and frame.f_back.f_locals.get("self") is self:
                if name in _DECODING_ARGUMENTS and _would_differ(name, value, arguments[name]):
                    message = (
                        f"self.{name} does not change how images are decoded. For that, pass {name}= to "
                    )
                    warnings.warn(f"{message}super().__init__.", S3StreamWarning, stacklevel=2)
                _release(self, name)
            elif name == "loader":
                if callable(value):
                    raise UsageError(
                        "Assigning ImageFolder's loader would have no effect. Pass a function of a file's "
                        "bytes instead: S3ImageDataset(dataset.index, decoder=...)."
                    )
            elif _would_differ(name, value, arguments[name]):
                raise UsageError(
                    f"Assigning {name} would have no effect, because a dataset reads it only when it is "
                    f"made. Make another, which is quick: S3ImageDataset(dataset.index, {name}=...)."
                )
        super().__setattr__(name, value)


def fix_arguments(dataset: FixedArgumentGuard, arguments: dict[str, object]) -> None:
    """Guard these arguments from now on, apart from the names that a subclass has already set."""
    vars(dataset)["__fixed_arguments__"] = {
        # Other objects are not kept, because the dataset must stay small when it is pickled.
        name: value if isinstance(value, str | Real | tuple | Cache | None) else ...
        for name, value in {**arguments, "loader": None}.items()
        if name not in vars(dataset)
    }


def _release(dataset: FixedArgumentGuard, name: str) -> None:
    arguments = vars(dataset)["__fixed_arguments__"]  # A shallow copy of the dataset shares this dict.
    vars(dataset)["__fixed_arguments__"] = {key: value for key, value in arguments.items() if key != name}


def _would_differ(name: str, value: object, given: object) -> bool:
    return _could_be_argument(name, value) and not (type(value) is type(given) and value == given)


def _could_be_argument(name: str, value: Any) -> bool:
    if value is None:
        return True
    if name == "mode":
        return isinstance(value, str) and value.upper() in Image.MODES
    if name == "target":
        names = value if isinstance(value, list | tuple) else [value]
        return bool(names) and all(isinstance(each, str) for each in names)
    if name == "sample":
        return isinstance(value, dict) and any(
            isinstance(each, str) and each == "image" for each in value.values()
        )
    if name in ("decoder", "preprocess"):
        return callable(value)
    return isinstance(value, {"cache": (Cache, bool), "s3": (S3Options,)}.get(name, object))
