"""The steps of a dataset's recipe that follow its crop, on a device that does the cropping."""

from typing import Any, NamedTuple

from s3stream.dataset import DatasetView
from s3stream.dataset.canvas.device_steps import steps_on_device
from s3stream.dataset.spec import ReadSpec
from s3stream.dataset.targets.layout import SampleLayout
from s3stream.errors import UsageError
from s3stream.loading.settings import Settings
from s3stream.stages import stage
from s3stream.transforms.geometry import parts_of
from s3stream.transforms.partners import PartnerImage
from s3stream.transforms.per_image import PerImage
from s3stream.transforms.recipes import levels
from s3stream.transforms.recipes.forms import Form
from s3stream.transforms.steps import MOVES, RESIZES, nested_transforms, torchvision_name

_MOVE_IT = "Put the crops, the flips and one resize first, and drop the other moves"


class DeviceRecipe(NamedTuple):
    """Runs the steps on the images of a batch."""

    steps: PerImage
    layout: SampleLayout
    refuses_photos: bool
    """Whether a step would have changed a second photo in the target too."""

    def __call__(self, batch: Any) -> Any:
        if self.refuses_photos and _has_photo(self.layout.split(batch)[1]):
            raise UsageError(
                "On the device, the steps after the crop change only the image, and its target is a photo "
                'too. Pass crop="cpu", or remove the steps that change colours.'
            )
        with stage("batch_transform"):
            if self.layout.keys:
                return batch | {self.layout.image_key: self.steps(batch[self.layout.image_key])}
            if self.layout.target is None:
                return self.steps(batch)
            return [self.steps(batch[0]), *batch[1:]]


def device_recipe(settings: Settings) -> DeviceRecipe | None:
    """Return the steps for a loader that crops on its device, or None if its recipe ends with the crop."""
    leaf = DatasetView(settings.dataset).leaves[0]
    spec = leaf.spec()
    if not (steps := steps_on_device(spec)):
        return None
    from s3stream.transforms.augmentation import twins  # torchvision is optional.

    assert leaf.reader is not None
    changes_colours = any(step.name not in levels.NAMES for step in steps)
    refuses_photos = changes_colours and leaf.reader.has_image_partner
    is_tensor = spec.front is not None and spec.front.form is not Form.PIL
    return DeviceRecipe(PerImage(twins.composed(steps, is_tensor)), spec.layout, refuses_photos)


def step_that_stays(spec: ReadSpec, has_geometry: bool) -> str:
    """Return the cause and remedy for the first step after the crop that cannot run on the device, or ""."""
    if not (steps := steps_on_device(spec)):
        return ""
    from s3stream.transforms.augmentation import twins

    for step in steps:
        try:
            twin = twins.twin_of(step)
        except twins.NoTwin as name:
            return f"{name} cannot run there. Replace it with a step of torchvision.transforms.v2"
        names = set(map(torchvision_name, nested_transforms(twin)))
        if has_geometry and not names.isdisjoint((*MOVES, *RESIZES)):
            return f"{step.title} would move the images there, and not their masks or boxes. {_MOVE_IT}"
        if not names.isdisjoint((*RESIZES, "RandomResizedCrop")):
            return f"{step.title} is a second resize, or follows a step that is no crop or flip. {_MOVE_IT}"
    return ""


def _has_photo(targets: Any) -> bool:
    return any(_is_photo(part.value) for part in parts_of(targets))


def _is_photo(value: Any) -> bool:
    is_rgb_batch = getattr(value, "ndim", 0) == 4 and value.shape[1] == 3
    return is_rgb_batch or isinstance(value, PartnerImage)
