"""`MultiCrop` on every path, against its crops called one after another. CUDA cases skip without a GPU."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchvision.transforms import v2

from s3stream import Cache, DataLoader, GPUPrefetcher, S3ImageDataset, S3StreamError, S3StreamWarning
from s3stream.dataset.canvas.views import ViewLayout, interleaved
from s3stream.transforms import CenterCrop, MultiCrop, Normalize, RandomResizedCrop
from tests.support.data import class_folders, dataset_of, encode, picture
from tests.support.markers import needs_gpu, needs_torchcodec

LARGE, SMALL = RandomResizedCrop(48, scale=(0.4, 1), flip=True), RandomResizedCrop((12, 17), flip=True)
CROPS = [LARGE, SMALL, LARGE, CenterCrop(48, interpolation="bicubic"), SMALL]
FILES = {
    **class_folders(7),
    "odd/png.jpg": encode(picture(3, mode="P"), "PNG"),
    "odd/dot.jpg": encode(picture(5, (1, 1))),
    "odd/large.jpg": encode(picture(7, (1100, 1000))),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def one_by_one(image):
    return [crop(image) for crop in CROPS]


def epochs(dataset, count=1, **options):
    with DataLoader(dataset, 4, shuffle=True, seed=3, **{"num_workers": 0, **options}) as loader:
        return [batch for _ in range(count) for batch in loader]


def assert_alike(ours, theirs, tolerance=0):
    for (views, rows), (expected_views, expected_rows) in zip(ours, theirs, strict=True):
        assert isinstance(views, list) and torch.equal(rows.cpu(), expected_rows)
        for view, expected in zip(views, expected_views, strict=True):
            assert (view.shape, view.dtype) == (expected.shape, expected.dtype) and view.is_contiguous()
            assert (view.cpu().float() - expected).abs().mean((1, 2, 3)).max() <= tolerance


@pytest.mark.parametrize(
    ("dataset_options", "loader_options"),
    [
        ({}, {"num_workers": 1}),
        ({}, {"collate_fn": lambda samples: default_collate(samples)}),
        ({"mode": "L"}, {}),
        ({"short_side": 40, "cache": True}, {"num_workers": 1, "device": "cpu"}),
        pytest.param({}, {"num_workers": 1, "pin_memory": True}, marks=needs_gpu),
    ],
)
def test_the_workers_give_each_crop_in_order(s3, dataset_options, loader_options):
    dataset = dataset_of(s3, FILES, MultiCrop(CROPS), target="row", **dataset_options)
    expected = epochs(S3ImageDataset(dataset.index, one_by_one, target="row", **dataset_options), 2)
    assert_alike(ours := epochs(dataset, 2, **loader_options), expected)
    assert not torch.equal(ours[0][0][0], ours[0][0][2])
    assert ours[0][0][1].is_pinned() or "pin_memory" not in loader_options


@pytest.mark.parametrize(
    ("dataset_options", "loader_options"),
    [
        ({}, {"crop": "device", "num_workers": 1}),
        ({"short_side": 40, "cache": True}, {"crop": "device"}),
        ({"short_side": 600, "cache": Cache(gpu="1MB")}, {}),  # The large image does not fit.
        pytest.param({}, {"decode": "device"}, marks=needs_torchcodec),
        pytest.param(
            {"short_side": 40, "cache": Cache(gpu="1MB")}, {"decode": "device"}, marks=needs_torchcodec
        ),
    ],
)
def test_the_device_gives_the_same_views(s3, device, dataset_options, loader_options):
    dataset = dataset_of(s3, FILES, MultiCrop(CROPS), target="row", **dataset_options)
    plain = S3ImageDataset(
        dataset.index, one_by_one, target="row", short_side=dataset_options.get("short_side")
    )
    ours = epochs(dataset, 2, device=device, **loader_options)
    assert ours[0][0][0].device.type == device
    assert_alike(ours, epochs(plain, 2), 8 if device == "cuda" and "decode" in loader_options else 1)
    assert bool(dataset.stats().gpu_hits) == isinstance(dataset_options.get("cache"), Cache)


def test_each_image_is_decoded_once(s3):
    crops = MultiCrop([LARGE] * 2 + [SMALL] * 8)
    decoded = []
    epochs(dataset_of(s3, class_folders(4), crops, decoder=lambda _: decoded.append(1) or picture()))
    assert len(decoded) == 4


def test_views_of_one_size_share_a_table_of_jobs():
    layout = ViewLayout((LARGE.size,) * 2 + (SMALL.size,) * 8, ("bilinear",) * 10, is_list=True)
    sources = interleaved(np.zeros(4, int), np.full(4, 48), np.full(4, 64))
    tables = layout.jobs(sources, np.zeros((4, 10, 9), int), np.arange(4), 4)
    assert [len(jobs) for jobs, _ in tables] == [8, 32]


def test_a_bad_sample_is_replaced_in_every_view(s3):
    options = {"target": "row", "on_error": "replace", "max_bad": 0.5}
    dataset = dataset_of(s3, class_folders(7) | {"dog/bad.jpg": b"<html>"}, MultiCrop(CROPS), **options)
    with pytest.warns(S3StreamWarning, match="takes its place"):
        expected = epochs(S3ImageDataset(dataset.index, one_by_one, **options))
        assert_alike(epochs(dataset), expected)
        assert_alike(epochs(dataset, device="cpu", crop="device"), expected, 1)


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"device": "cpu", "crop": "device"}])
def test_skipped_samples_and_other_shapes_of_item(s3, options):
    files = class_folders(7) | {"dog/bad.jpg": b"<html>"}
    index, skipping = dataset_of(s3, files).index, {"on_error": "skip", "max_bad": 0.5}
    sample, inverted = {"views": "image", "row": "row"}, [torch.bitwise_not] * len(CROPS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", S3StreamWarning)
        expected = epochs(S3ImageDataset(index, one_by_one, target="row", **skipping))
        as_dicts = S3ImageDataset(index, MultiCrop(CROPS), sample=sample, **skipping)
        dicts = epochs(as_dicts, batch_transform=inverted, **options)
        alone = S3ImageDataset(index, MultiCrop(CROPS), target=None, **skipping)
        lists = epochs(alone, batch_transform=torch.bitwise_not, **options)
    assert sum(len(rows) for _, rows in expected) == 7
    assert_alike([([~view for view in batch["views"]], batch["row"]) for batch in dicts], expected, 1)
    torch.testing.assert_close(lists, [batch["views"] for batch in dicts])


def test_batch_transform_runs_on_each_view_or_is_a_list(s3):
    dataset = dataset_of(s3, class_folders(4), MultiCrop([LARGE, SMALL]))
    [((large, small), labels)] = epochs(dataset)
    normalize = Normalize("imagenet")
    for options in ({}, {"collate_fn": lambda samples: default_collate(samples)}):
        both = epochs(dataset, batch_transform=normalize, **options)
        assert_alike(both, [([normalize(large), normalize(small)], labels)])
        each = epochs(dataset, batch_transform=[torch.bitwise_not, normalize], **options)
        assert_alike(each, [([~large, normalize(small)], labels)])
    [(views, _)] = GPUPrefetcher(torch.utils.data.DataLoader(dataset, 4), "cpu", normalize)
    assert [(view.shape, view.dtype) for view in views] == [(v.shape, torch.float32) for v in (large, small)]
    # A list from any other transform is still passed whole.
    assert epochs(S3ImageDataset(dataset.index, one_by_one), batch_transform=len)[0][0] == len(CROPS)


def test_torchvisions_transforms_get_each_view_of_a_dict_and_no_view_is_taken_for_the_targets(s3):
    crops, to_float = MultiCrop([LARGE, SMALL]), v2.ToDtype(torch.float32, scale=True)
    dataset = dataset_of(s3, class_folders(4), crops, sample={"views": "image", "row": "row"})
    [batch] = epochs(dataset, batch_transform=to_float)
    assert [view.dtype for view in batch["views"]] == [torch.float32] * 2
    assert sorted(batch["row"].tolist()) == [0, 1, 2, 3]
    alone = S3ImageDataset(dataset.index, crops, target=None)
    with pytest.raises(S3StreamError, match="images alone"):
        epochs(alone, batch_transform=to_float, joint_transform=lambda images, targets: (images, targets))


def test_then_runs_in_the_workers(s3):
    dataset = dataset_of(
        s3, class_folders(4), MultiCrop([CenterCrop(8), CenterCrop(8, then=torch.bitwise_not)])
    )
    [((plain, inverted), _)] = epochs(dataset)
    assert torch.equal(plain, ~inverted)
    with pytest.raises(S3StreamError, match=r"`then` to batch_transform=PerImage"):
        DataLoader(dataset, device="cpu", crop="device")


def test_bad_arguments_are_refused_with_the_remedy(s3):
    dataset = dataset_of(s3, class_folders(2), MultiCrop([LARGE, SMALL]))
    single = S3ImageDataset(dataset.index, LARGE)
    for call, remedy in [
        (lambda: MultiCrop([]), "takes a list"),
        (lambda: MultiCrop(LARGE), "takes a list"),
        (lambda: MultiCrop([LARGE, abs]), "PerImage"),
        (lambda: MultiCrop([CenterCrop(8, reduced_decode=True)]), "short_side"),
        (lambda: DataLoader(dataset, batch_transform=[abs] * 3), "one transform for each view"),
        (lambda: DataLoader(dataset, batch_transform=[abs, None]), "callable"),
        (lambda: DataLoader(single, batch_transform=[abs]), "v2.Compose"),
        (lambda: DataLoader(dataset + single, device="cpu", crop="device"), "same views"),
    ]:
        with pytest.raises(S3StreamError, match=remedy):
            call()
