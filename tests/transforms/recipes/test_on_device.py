"""One argument moves a whole recipe to the device, and `explain` and `preview` show what a loader does."""

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from s3stream import Cache, DataLoader, S3ImageDataset, UsageError, build_index
from s3stream.transforms import CenterCrop, MultiCrop
from tests.support.data import class_folders, mentions, write
from tests.support.markers import HAS_TORCHCODEC, needs_gpu
from tests.transforms.recipes.test_same_batches import MEAN, STD, assert_same, batches, classic

END = [v1.ToTensor(), v1.Normalize(torch.tensor(MEAN), torch.tensor(STD))]
CROP = v1.RandomResizedCrop(24)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return build_index(write(tmp_path_factory.mktemp("photos"), class_folders(8)))


with pytest.warns(UserWarning, match="deprecated"):
    pass_on = v2.ToTensor()

FIXED = {
    "classic": classic().transforms,
    "v2": [v2.ToImage(), *classic(v2).transforms],
    "flips": [v1.RandomHorizontalFlip(), v1.RandomVerticalFlip(), v1.Resize(40), v1.RandomCrop(24), *END],
    "upended": [v1.Resize(40), v1.RandomVerticalFlip(), v1.RandomCrop(24), v1.RandomVerticalFlip(), *END],
    "unscaled": [v2.PILToTensor(), v2.RandomResizedCrop(24), pass_on, v2.ToDtype(torch.float32, scale=True)],
    "padded": [v1.CenterCrop(60), *END],
    "old steps": [CROP, v1.RandomApply([v1.RandomInvert(1), v1.RandomSolarize(99, 1)], 1), *END],
}
ROUTES = [({}, {"crop": "device"}), *[({}, {"decode": "device"})] * HAS_TORCHCODEC]


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize(("arguments", "options"), ROUTES, ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_device_gives_the_cpus_batches_up_to_rounding(index, name, arguments, options, device):
    with S3ImageDataset(index, v1.Compose(FIXED[name]), **arguments) as dataset:
        moved, expected = batches(dataset, device=device, **options), batches(dataset)
    for (images, labels), (expected_images, expected_labels) in zip(moved, expected, strict=True):
        assert images.dtype == torch.float32 and torch.equal(labels.cpu(), expected_labels)
        is_nvjpeg = device == "cuda" and "decode" in options  # It smooths colour less.
        assert (images.cpu() - expected_images).abs().mean() < (0.1 if is_nvjpeg else 0.02)


def test_random_steps_draw_for_each_image_and_resume(index):
    steps = [
        v1.Resize((8, 8)),
        v1.ColorJitter(0.9),
        v1.TrivialAugmentWide(),
        *END,
        v1.RandomErasing(1, value="random"),
    ]
    with S3ImageDataset(index, v1.Compose(steps), short_side=20, cache=Cache(gpu="1MB")) as dataset:
        loader = DataLoader(dataset, 4, sampler=[0] * 8, seed=0, device="cpu", num_workers=0)
        state = loader.state_dict()
        first = list(loader)
        assert len(first[0][0].unique(dim=0)) == 4
        loader.load_state_dict(state)
        assert_same(list(loader), first)


def blur(image):
    return image


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([CROP, blur, *END], ["blur"]),
        ([CROP, v1.RandomApply([v1.Lambda(blur)]), *END], ["Lambda"]),
        ([v1.ColorJitter(0.1), CROP, *END], ["ColorJitter", "begins"]),
        ([v1.RandomCrop(24, padding=4), *END], ["RandomCrop", "pads"]),
        ([v1.Resize(30), *END], ["Resize", "differ in size"]),
        ([v1.Resize((30, 30)), CROP, *END], ["RandomResizedCrop", "second resize"]),
        ([v1.Resize((9, 9), v1.InterpolationMode.LANCZOS), *END], ["interpolation"]),
    ],
)
def test_a_step_that_cannot_move_is_named(index, steps, words):
    dataset = S3ImageDataset(index, v1.Compose(steps))
    with pytest.raises(UsageError, match=mentions(*words)):
        DataLoader(dataset, 4, device="cpu", crop="device")
    assert all(word in DataLoader(dataset, 4).explain() for word in words)


def test_steps_that_cannot_be_compared_are_not_taken_for_equal(index):
    ends = [[v1.ToTensor(), v1.Normalize(mean, STD)] for mean in (MEAN, STD)]
    for _, normalize in ends:
        normalize.unpicklable = (each for each in ())
    first, second = (S3ImageDataset(index, v1.Compose([CROP, *end])) for end in ends)
    with pytest.raises(UsageError, match="later steps"):
        DataLoader(first + second, 4, device="cpu", crop="device")
    assert len(DataLoader(first + first, 4, device="cpu", crop="device")) == 4


def test_joined_datasets_need_the_same_steps_on_the_device(index):
    first, second = (S3ImageDataset(index, v1.Compose([CROP, *end])) for end in (END, END[:1]))
    with pytest.raises(UsageError, match="later steps"):
        DataLoader(first + second, 4, device="cpu", crop="device")
    assert (
        len(batches(first + S3ImageDataset(index, v1.Compose([CROP, *END])), device="cpu", crop="device"))
        == 4
    )


def places(loader):
    return {line.split()[0]: line.split()[1] for line in loader.explain().splitlines() if line[0] == " "}


def test_explain_says_where_each_step_runs(index):
    dataset = S3ImageDataset(index, v1.Compose([CROP, v1.RandAugment(), *END]))
    names = ["fetch", "decode", "RandomResizedCrop", "RandAugment", "ToTensor", "Normalize"]
    assert places(DataLoader(dataset, 4, num_workers=1)) == dict.fromkeys(names, "workers")
    for options, count in [({}, 4), ({"crop": "device"}, 2), ({"collate_fn": list}, 6)]:
        found = places(DataLoader(dataset, 4, num_workers=1, device="cpu", **options))
        assert [found[name] for name in names] == ["workers"] * count + ["cpu"] * (6 - count)
    assert "range: runs as it is" in DataLoader(range(3)).explain()


@pytest.mark.parametrize(
    "arguments",
    [
        {"transform": classic()},
        {"transform": classic(), "target": None},
        {"transform": classic(), "sample": {"pixel_values": "image", "labels": "label", "key": "key"}},
        {"transform": MultiCrop([CenterCrop(20), CenterCrop(10)])},
        {"transform": v1.ToTensor()},
    ],
)
def test_preview_draws_a_batch_and_leaves_the_loader_as_it_was(index, arguments):
    with S3ImageDataset(index, **arguments) as dataset:
        expected = batches(dataset, device="cpu")
        loader = DataLoader(dataset, 4, shuffle=True, seed=3, device="cpu", num_workers=0)
        loop, state = iter(loader), torch.get_rng_state()
        first = next(loop)
        sheet = loader.preview()
        assert_same([first, *loop], expected)
    assert torch.equal(state, torch.get_rng_state())
    assert sheet.width * sheet.height > 4 * 160**2 and np.asarray(sheet).std() > 20


def test_preview_shows_the_loaders_own_transforms(index):
    with S3ImageDataset(index, CenterCrop(20)) as dataset:
        black = DataLoader(dataset, 4, batch_transform=torch.zeros_like).preview()
    assert (np.asarray(black) == 0).all(2).sum() >= 4 * 160**2
