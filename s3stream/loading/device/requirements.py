"""Whether a loader crops on its device, and whether its dataset and arguments allow that."""

from collections.abc import Iterator

from torch.utils.data import default_collate

from s3stream.dataset import DatasetView
from s3stream.dataset.canvas.device_steps import steps_on_device
from s3stream.dataset.canvas.views import ViewLayout
from s3stream.dataset.reader import SampleReader
from s3stream.dataset.spec import Beside, ReadSpec
from s3stream.errors import UsageError, printable
from s3stream.fingerprint import fingerprint
from s3stream.images.device_decoder import import_decode_jpeg
from s3stream.images.resampling import FILTERS
from s3stream.loading.device.recipe import step_that_stays
from s3stream.loading.settings import Settings
from s3stream.transforms.recipes.known import Step
from s3stream.transforms.recipes.recipe import read_recipe
from s3stream.transforms.steps import keeps_types, nested_transforms

_BEGIN_WITH_A_CROP = "Begin with RandomResizedCrop, or with Resize and a crop"


def crops_on_device(settings: Settings) -> bool:
    """Return whether the loader must crop on its device, and raise if it cannot. This starts no GPU."""
    decode, crop = settings.decode, settings.crop
    view = DatasetView(settings.dataset)
    if decode != "cpu":
        reason = f'decode="{decode}"'
    elif any(reader.gpu_cache for reader in view.readers):
        reason = "Cache(gpu=...)"
    elif crop == "device":
        reason = 'crop="device"'
    else:
        return False
    if crop == "cpu":
        raise UsageError(f'{reason} crops on the device. Remove either {reason} or crop="cpu".')
    device_types = ("cuda",) if decode == "cuda" else ("cuda", "cpu")
    if settings.device is None or settings.device.type not in device_types:
        choices = " or ".join(f'"{name}"' for name in device_types)
        raise UsageError(
            f"{reason} needs the loader's device={choices}, not {settings.device}. "
            f"Pass such a device, or remove {reason}."
        )
    if remedy := next(obstacles_to_device(settings), None):
        raise UsageError(
            f"With {reason} images are cropped on the device, a batch at once. {remedy}, or remove {reason}."
        )
    if decode != "cpu":
        import_decode_jpeg()
    return True


def obstacles_to_device(settings: Settings) -> Iterator[str]:
    """Yield an instruction to the user for each setting that prevents cropping on the device."""
    if settings.batch_sampler is None or settings.collate_fn is not default_collate:
        yield "Give a batch_size and no collate_fn, whose work can go in batch_transform or your loop"
    outputs = set()
    layouts = []
    for leaf in DatasetView(settings.dataset).leaves:
        dataset, reader = leaf.dataset, leaf.reader
        if not (reader and leaf.is_plain):
            yield (
                f"A {type(dataset).__name__} has its own way of reading items, which would get no image. "
                "Pass a plain S3ImageDataset"
            )
            continue
        spec = leaf.spec()
        if problem := _problem_with(spec, reader):
            yield problem
        else:
            calls = [step.call for step in steps_on_device(spec)]
            # Steps that cannot be looked into are the same only if they are the same objects.
            outputs.add((ViewLayout.of(spec), fingerprint(calls) or tuple(map(id, calls))))
            layouts.append(spec.layout)
    if len(outputs) > 1 or not all(layout.is_like(layouts[0]) for layout in layouts):
        yield "Give all the datasets' crops one size and interpolation, the same views and later steps"


def _problem_with(spec: ReadSpec, reader: SampleReader) -> str:
    if not spec.decoding.gives_plain_rgb:
        decoding = printable("; ".join(spec.decoding.describe()))
        return f'The dataset has {decoding}. Use mode="RGB" with no decoder or preprocess'
    if not spec.is_joint and (reader.has_geometry or spec.transforms):
        return _problem_with_targets(spec, reader)
    if not spec.crops:
        return f"{_no_crop(spec)}. {_BEGIN_WITH_A_CROP}"
    if spec.front and not all(spec.front.size):
        return f"After {spec.front.steps[-1].title} the images differ in size. Follow it with a crop"
    if spec.front and reader.gpu_cache and (spec.front.may_pad or reader.objects):
        what = "boxes need" if reader.objects else "a crop that may pad needs"
        return f"Workers do not see what the GPU keeps, which {what}. Use a cache in RAM"
    if any(crop.then is not None for crop in spec.crops):
        return "Move the crop's `then` to batch_transform=PerImage(...), which draws for each image too"
    filters = spec.front.filters if spec.front else [crop.interpolation for crop in spec.crops]
    if not set(filters) <= set(FILTERS) or (spec.front and len(filters) > 1):
        return f"Use the interpolation {' or '.join(FILTERS)}"
    if problem := step_that_stays(spec, reader.has_geometry):
        return printable(problem)
    return ""


def _problem_with_targets(spec: ReadSpec, reader: SampleReader) -> str:
    if reader.beside is Beside.ARRAYS:
        return "A partner is an array, which only the workers can line up with its image. Store it as a PNG"
    if spec.transforms is None or spec.transform or spec.target_transform:
        return "Masks and boxes have to move with the image. Pass one v2.Compose as `transforms`"
    if not keeps_types(spec.transforms):
        steps = [step for step in nested_transforms(spec.transforms) if not keeps_types(step)]
        name = printable(Step(steps[-1]).title)
        return f"`transforms` has {name}, which is not one of the v2 steps that we can follow. Replace it"
    recipe = read_recipe(spec.transforms, False, "")
    return f"{_no_crop(spec._replace(recipe=recipe))}. {_BEGIN_WITH_A_CROP}"


def _no_crop(spec: ReadSpec) -> str:
    if not (spec.recipe and spec.recipe.later_steps):
        return "The dataset's transform has no crop that we can run"
    first = printable(spec.recipe.later_steps[0].title)
    cause = f", and {spec.recipe.obstacle}" if spec.recipe.obstacle else ""
    return f"The dataset's transform begins with {first}{cause}"
