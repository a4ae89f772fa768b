"""What a dataset does to each sample, as plain data. Nothing here runs it."""

import dataclasses
import enum
import functools
import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np
import PIL
import simplejpeg
import torch

from s3stream.cache import Cache, PixelForm
from s3stream.dataset.targets.layout import SampleLayout
from s3stream.errors import UsageError
from s3stream.images import ImageDecoder
from s3stream.indexing.selection import image_extensions
from s3stream.transforms.buckets import BucketCrop
from s3stream.transforms.crops import Crop
from s3stream.transforms.multi_crop import as_multi_crop, crops_of
from s3stream.transforms.recipes.forms import Form
from s3stream.transforms.recipes.front import Front
from s3stream.transforms.recipes.known import Step
from s3stream.transforms.recipes.levels import Levels, run_on_target
from s3stream.transforms.recipes.recipe import Between, Recipe, read_recipe
from s3stream.transforms.steps import keeps_types

DecodeFunction = Callable[[bytes], Any]

# Raise this number whenever the same settings start to give other pixels, or another serialized layout.
_REVISION = 2
REDUCED_DECODE_ERROR = (
    "reduced_decode=True decodes again for each crop, so the cache cannot keep pixels. Remove it "
    '(short_side decodes at a reduced scale too), or pass Cache(store="bytes").'
)


@dataclass(frozen=True)
class Decoding:
    """The steps that turn a file into the input of `transform`. Their result is the same in every epoch."""

    image: ImageDecoder = dataclasses.field(default_factory=ImageDecoder)
    decoder: DecodeFunction | None = None
    """The function that replaces `image`."""
    short_side: int | None = None
    preprocess: Callable[[Any], Any] | None = None
    key: str | None = None
    """The user's name for the results of `decoder` and `preprocess`."""
    is_partner: bool = False
    has_boxes: bool = False
    """Whether each result needs the file's EXIF orientation, to turn boxes by."""

    def __post_init__(self) -> None:
        if self.decoder is not None and self.image != ImageDecoder():
            raise UsageError(
                "mode, exif_transpose and value_range control our own decoding, which decoder replaces. "
                "Remove them."
            )
        if (side := self.short_side) is not None:
            if not isinstance(side, Integral) or side is True or side < 1:
                raise UsageError(f"short_side must be a whole number of pixels from 1 up, not {side!r}.")
            object.__setattr__(self, "short_side", int(side))
        if self.key is not None and not (isinstance(self.key, str) and self.key):
            raise UsageError(f'preprocess_key must be a name, such as "gray-v1", not {self.key!r}.')
        if self.key is not None and not self.runs_user_code:
            raise UsageError("preprocess_key names a `preprocess` or a `decoder`, and there is neither.")

    @property
    def runs_user_code(self) -> bool:
        return self.decoder is not None or self.preprocess is not None

    @property
    def gives_plain_rgb(self) -> bool:
        return self.image.mode == "RGB" and not self.runs_user_code

    @property
    def obstacle_to_front(self) -> str:
        """Why we cannot crop and resize in the place of the user's steps, or ""."""
        if self.runs_user_code:
            return "it gets what your decoder or preprocess returns"
        return "" if self.image.mode == "RGB" else f"the mode is {self.image.mode}, not RGB"

    @property
    def gives_array(self) -> bool:
        """Whether the result is an array and not a PIL image. That is quicker to shrink, cache and crop."""
        return bool(self.short_side) and self.gives_plain_rgb

    @property
    def gives_text(self) -> bool:
        """Whether the files are read as text or JSON, and so have no geometry."""
        return self.decoder in (_read_text, json.loads)

    def for_partner(
        self, name: str, key: str, image_key: str, decoders: Mapping[str, DecodeFunction] | None
    ) -> "Decoding":
        """Return the decoding of the pair `name`. `key` names one of its files, and `image_key` an image.

        `decoders` is the user's dict, if there is one. Only an image file is shrunk here. Whether any other
        partner is shrunk depends on its image.
        """
        extension = _extension(key)
        if decoders is not None:
            decoder = decoders.get(name)
            cache_key = self.key and f"{self.key}/{name}"
        else:
            is_unknown = extension not in _PARTNER_DECODERS and not key.lower().endswith(image_extensions())
            is_like_images = extension in _PARTNER_DECODERS and extension == _extension(image_key)
            decoder = self.decoder if is_unknown or is_like_images else None
            cache_key = self.key
        if decoder is not None:
            return Decoding(decoder=decoder, key=cache_key, is_partner=True)
        if extension in _PARTNER_DECODERS:
            return Decoding(decoder=_PARTNER_DECODERS[extension], key=extension, is_partner=True)
        image = ImageDecoder(None, self.image.exif_transpose, is_partner=True)
        return Decoding(image, short_side=self.short_side, is_partner=True)

    def caches_pixels(self, cache: Cache, decodes_each_crop: bool = False) -> bool:
        """Return whether `cache` is to keep the results, and not the files."""
        if cache.store == "bytes":
            return False
        is_required = cache.store == "pixels"
        if self.key is None and (self.preprocess or (is_required and self.decoder)):
            raise UsageError(
                f"To cache what your {'preprocess' if self.preprocess else 'decoder'} returns, name it with "
                'preprocess_key="...". Or pass Cache(store="bytes").'
            )
        if decodes_each_crop and is_required:
            raise UsageError(REDUCED_DECODE_ERROR)
        # Full-size pixels are several times as large as the file, so a disk may be slower than decoding.
        is_worthwhile = self.key or (self.short_side and not self.decoder)
        return not decodes_each_crop and bool(is_required or is_worthwhile)

    def pixel_form(self, code: str) -> PixelForm:
        """Return the name of the results in the cache. `code` is a digest of the user's functions."""
        settings: dict[str, object] = {"short_side": self.short_side, "preprocess_key": self.key}
        libraries = []
        if self.decoder is None:
            image = self.image
            settings |= {"mode": image.mode, "exif_transpose": image.exif_transpose}
            settings["value_range"] = image.value_range
            libraries += [PIL.__version__, simplejpeg.__version__]
        if self.short_side:
            libraries += [PIL.__version__, torch.__version__.partition("+")[0]]
        settings |= {"partner": self.is_partner, "boxes": self.has_boxes}
        recipe = json.dumps([_REVISION, settings, code, libraries], sort_keys=True)
        description = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)
        return PixelForm(recipe, f"pixels ({description})", self._typical_bytes())

    def describe(self) -> list[str]:
        """Return the settings as lines for the dataset's `repr`."""
        if self.decoder:
            first = f"decoder: {self.decoder!r}"
        else:
            first = f"mode: {self.image.mode}" + ", upright by EXIF" * self.image.exif_transpose
        settings = {
            "value_range": self.image.value_range,
            "short_side": self.short_side,
            "preprocess": self.preprocess,
            "preprocess_key": self.key,
        }
        return [first, *(f"{name}: {value!r}" for name, value in settings.items() if value)]

    def _typical_bytes(self) -> int:
        """Return the size of a 4:3 image at `short_side`, or 0 if the size of a result is unknown."""
        if self.key or not self.short_side:
            return 0
        channels = 1 if self.is_partner else len(self.image.mode or "RGB")
        return self.short_side**2 * 4 // 3 * channels + 256


class Transforms(Protocol):
    """The attributes of a dataset that can be assigned at any time."""

    transform: Callable[[Any], Any] | None
    target_transform: Callable[[Any], Any] | None
    transforms: Callable[[Any, Any], Any] | None


class Beside(enum.Enum):
    """What a sample's target may hold that lines up with its image."""

    NOTHING = enum.auto()
    TYPED = enum.auto()
    """Boxes, or image files such as masks, which `v2` steps can know by their types."""
    ARRAYS = enum.auto()
    """Also values of which only a look at each sample tells whether they do."""


class ReadSpec(NamedTuple):
    """All the steps of a sample, in the order in which they run."""

    decoding: Decoding
    crops: tuple[Crop, ...]
    """Our own crop, one for each view, or the front of the user's recipe. It is empty if there is none."""
    gives_views: bool
    """Whether the image becomes a list with each crop's result."""
    transform: Callable[[Any], Any] | None
    """The user's steps on the image, as far as we do not run them."""
    target_transform: Callable[[Any], Any] | None
    transforms: Callable[[Any, Any], Any] | None
    levels: Levels | None
    """The steps at the end of the user's recipe."""
    layout: SampleLayout
    recipe: Recipe | None = None
    """The user's `transform` or `transforms`, of which the fields above hold the parts."""
    is_joint: bool = False
    """Whether the recipe is in `transforms`, and so gets the target too."""
    find_seeders: Callable[[], list[Callable[[int], None]]] = list
    """Gives a function that seeds each of the transform's own generators, if it has any."""

    @classmethod
    def of(cls, dataset: Transforms, decoding: Decoding, layout: SampleLayout, beside: Beside) -> "ReadSpec":
        """Return the steps of a dataset as they are now. This is cheap enough to do for each sample."""
        transform, transforms = dataset.transform, dataset.transforms
        crops = crops_of(transform)
        gives_views = as_multi_crop(transform) is not None
        left = None if crops else transform
        spec = cls(decoding, crops, gives_views, left, dataset.target_transform, transforms, None, layout)
        if transforms is None and left is not None and beside is not Beside.TYPED:
            recipe = read_recipe(left, not decoding.runs_user_code, decoding.obstacle_to_front)
            if beside is Beside.NOTHING or recipe.buckets:
                crops = tuple(filter(None, [recipe.front, recipe.buckets]))
                return spec._replace(crops=crops, transform=recipe.between, levels=recipe.end, recipe=recipe)
        is_alone = transform is None and dataset.target_transform is None
        if transforms is not None and is_alone and beside is not Beside.ARRAYS and keeps_types(transforms):
            recipe = read_recipe(transforms, False, decoding.obstacle_to_front)
            if recipe.front:
                spec = spec._replace(crops=(recipe.front,), transforms=recipe.between, levels=recipe.end)
                return spec._replace(recipe=recipe, is_joint=True)
        return spec

    @property
    def front(self) -> Front | None:
        return self.recipe.front if self.recipe else None

    @property
    def buckets(self) -> BucketCrop | None:
        """The crop, if its size is yet to be chosen for some rows."""
        return self.crops[0] if self.crops and isinstance(self.crops[0], BucketCrop) else None

    @property
    def only_crops(self) -> bool:
        """Whether an image is decoded to RGB, cropped to one size and perhaps given `levels`, and no more."""
        is_plain = self.decoding.gives_plain_rgb and self.transform is None and self.transforms is None
        have_one_size = all(crop.then is None and all(crop.size) for crop in self.crops)
        return is_plain and bool(self.crops) and have_one_size

    @property
    def has_user_steps(self) -> bool:
        """Whether code that may draw random numbers runs on each sample, apart from our crops."""
        steps = [self.transform, self.target_transform, self.transforms, *(crop.then for crop in self.crops)]
        draws_alone = self.is_joint or any(crop.draws_alone for crop in self.crops)
        return draws_alone or any(step is not None for step in steps)

    @property
    def needs_info(self) -> bool:
        """Whether the user gets a PIL image from the front, which then must have the file's `info`."""
        recipe = self.recipe
        if not (recipe and recipe.front and recipe.front.form is Form.PIL):
            return False
        between = self.transforms if self.is_joint else self.transform
        return isinstance(between, Between) and between.needs_real_image

    def for_packing(self, target_steps: Sequence[Step]) -> "ReadSpec":
        """Return the steps that remain for a sample whose image goes from its crop straight into a batch."""
        transforms = None
        if self.is_joint and self.front:
            transforms = functools.partial(_on_target_alone, target_steps, self.front.form)
        return self._replace(transform=None, transforms=transforms, levels=None)


def _on_target_alone(steps: Sequence[Step], form: Form, image: Any, target: Any) -> tuple[Any, Any]:
    return image, run_on_target(steps, form, target)


def _extension(key: str) -> str:
    return key.lower().rpartition(".")[2]


def _read_array(data: bytes) -> Any:
    # `np.load` would also open a compressed archive, and would allocate whatever size a header claims.
    file, npy = io.BytesIO(data), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > len(data):
        raise ValueError(f"the file is too short for an array of shape {shape}")
    return npy.read_array(io.BytesIO(data))


def _read_text(data: bytes) -> str:
    return data.decode("utf-8-sig")


_PARTNER_DECODERS: dict[str, DecodeFunction] = {"npy": _read_array, "txt": _read_text, "json": json.loads}
