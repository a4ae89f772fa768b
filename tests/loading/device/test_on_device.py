"""Decoding, cropping and the GPU tier, against the CPU path. The CUDA cases skip without a GPU."""

import gc
import json
import os
import pickle
import random
import re
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset
from torchvision.transforms import PILToTensor

from s3stream import Cache, DataLoader, S3ImageDataset, S3StreamError, S3StreamWarning
from s3stream.images import ImageDecoder
from s3stream.images.device_decoder import DeviceDecoder
from s3stream.transforms import CenterCrop, Normalize, RandomResizedCrop
from tests.support.data import (
    class_folders,
    dataset_of,
    encode,
    mentions,
    picture,
    python,
    without_huffman_tables,
    write,
)
from tests.support.loading import first_attempts
from tests.support.markers import needs_gpu, needs_torchcodec

pytestmark = needs_torchcodec
CROP = RandomResizedCrop(24, flip=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return encode(picture(orientation, (70, 45)), exif=exif, subsampling=0)


MIXED = {
    **class_folders(7),
    **{f"turned/{n}.jpg": turned(n) for n in range(1, 9)},
    "odd/cmyk.jpg": encode(picture(1, mode="CMYK")),
    "odd/grey.jpg": encode(picture(2, mode="L")),
    "odd/png.jpg": encode(picture(3, mode="P"), "PNG"),
    "odd/progressive.jpg": encode(picture(4), progressive=True),
    "odd/webcam.jpg": without_huffman_tables(encode(picture(8))),
    "odd/dot.jpg": encode(picture(5, (1, 1))),
    "odd/strip.jpg": encode(picture(6, (900, 9)), subsampling=0),
    "odd/large.jpg": encode(picture(7, (500, 375))),
}


def epochs(dataset, count=1, **options):
    with DataLoader(dataset, 5, shuffle=True, seed=3, **{"num_workers": 0, **options}) as loader:
        return [(images.cpu(), targets.cpu()) for _ in range(count) for images, targets in loader]


def assert_alike(ours, theirs, device="cpu"):
    """Each image by itself, so that one wrong one cannot hide in the mean. nvJPEG smooths colour less."""
    for (images, targets), (expected, labels) in zip(ours, theirs, strict=True):
        assert torch.equal(targets, labels) and (images.shape, images.dtype) == (
            expected.shape,
            expected.dtype,
        )
        assert (images.float() - expected).abs().mean((1, 2, 3)).max() < (1 if device == "cpu" else 8)


@pytest.mark.parametrize(
    ("crop", "options"),
    [
        (CROP, {}),
        (CROP, {"exif_transpose": True, "short_side": 40}),
        (RandomResizedCrop((20, 33), interpolation="bicubic"), {"exif_transpose": True}),
        (CenterCrop(32), {}),
    ],
)
def test_every_kind_of_file_comes_out_as_on_the_cpu(s3, device, crop, options):
    dataset = dataset_of(s3, MIXED, crop, target="row", **options)
    assert_alike(epochs(dataset, device=device, decode="device"), epochs(dataset), device)


def test_workers_nesting_and_resume(s3, device):
    first = dataset_of(s3, class_folders(12), CROP, lambda label: label + random.random())
    dataset = Subset(first + S3ImageDataset(first.index, CenterCrop(24), float, short_side=30), range(3, 20))
    options = {"device": device, "decode": "device"}
    whole = epochs(dataset, 2, num_workers=2, **options)
    assert_alike(whole, epochs(dataset, 2), device)
    with DataLoader(dataset, 5, shuffle=True, seed=3, num_workers=0, **options) as loader:
        next(iter(loader))
        state = json.loads(json.dumps(loader.state_dict()))
    with DataLoader(
        dataset, 5, shuffle=True, num_workers=1, batch_transform=Normalize(0, 1 / 255), **options
    ) as loader:
        loader.load_state_dict(state)
        for (images, _), (expected, _) in zip(loader, whole[1:4], strict=True):
            assert images.device.type == device and torch.allclose(images.cpu(), expected.float())


def damaged():
    good = encode(picture(9, (96, 96)))
    tables, middle = good.index(b"\xff\xc4") + 5, len(good) * 3 // 4
    return {
        "cut short": good[:middle],
        "bad tables": good[:tables] + b"\xff" * 16 + good[tables + 16 :],
        "no image": b"<html>",
    }


@pytest.mark.parametrize("kind", damaged())
def test_a_corrupt_jpeg_fails_or_is_replaced_alone(s3, device, kind):
    files = class_folders(9) | {"dog/bad.jpg": damaged()[kind]}
    with pytest.raises(S3StreamError, match=r"Cannot decode s3://data/train/dog/bad\.jpg"):
        epochs(dataset_of(s3, files, CROP), device=device, decode="device")
    dataset = dataset_of(s3, files, CROP, target="row", on_error="replace", max_bad=0.5)
    with pytest.warns(S3StreamWarning, match="takes its place"):
        ours = epochs(dataset, device=device, decode="device")
    assert_alike(ours, epochs(dataset), device)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255) | st.just(255)), min_size=1, max_size=3))
def test_the_device_gets_no_jpeg_that_pillow_refuses(changes):
    data = bytearray(turned(6))
    for place, value in changes:
        data[int(place * len(data))] = value
    decoder = ImageDecoder()
    if (jpeg := decoder.open_jpeg(bytes(data))) and (bare := jpeg.checked()):
        assert decoder.image(bare.baseline.header + bare.baseline.scan).size == (
            jpeg.stored_width,
            jpeg.stored_height,
        )


def test_a_file_that_the_decoder_refuses_joins_its_batch(device):
    files = [encode(picture(n), "PNG" if n == 3 else "JPEG", subsampling=0) for n in range(5)]
    planes = DeviceDecoder(torch.device(device)).decode(
        [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in files]
    )
    expected = torch.stack([PILToTensor()(ImageDecoder().image(each)) for each in files])
    assert (planes.cpu().view(expected.shape).float() - expected).abs().mean((1, 2, 3)).max() < 1.5


@pytest.mark.parametrize("short_side", [None, 40])
def test_the_byte_cache_serves_the_device(s3, device, tmp_path, short_side):
    with dataset_of(
        s3, class_folders(10), CROP, short_side=short_side, cache=Cache(disk="9MB", dir=tmp_path)
    ) as dataset:
        cold = epochs(dataset, device=device, decode="device")
        warm = epochs(dataset, device=device, decode="device")
        assert all(torch.equal(a[0], b[0]) for a, b in zip(cold, warm, strict=True))
        assert_alike(cold, epochs(dataset), device)
        assert first_attempts(dataset) == 10


def test_cached_pixels_do_not_change_what_the_device_gives(s3, device, tmp_path):
    plain = dataset_of(s3, class_folders(5), CROP, short_side=20)
    with S3ImageDataset(plain.index, CROP, short_side=20, cache=Cache(disk="9MB", dir=tmp_path)) as cached:
        cached.warm()
        ours, expected = (epochs(each, device=device, decode="device")[0][0] for each in (cached, plain))
    assert torch.equal(ours, expected)


def test_damage_within_a_scan_harms_no_other_image(s3, device):
    """These do reach the device's decoder, as Pillow accepts them too."""
    good = encode(picture(9, (96, 96)), restart_marker_rows=1)
    middle = good.index(b"\xff\xd2", good.index(b"\xff\xda"))
    spoilt = [
        good[:middle] + b"\xff\xd9",
        good[:middle] + bytes(99) + good[middle + 99 :],
        good.replace(b"\xff\xd2", b"\xff\xd6"),
    ]
    dataset = dataset_of(
        s3, {f"a/{n}.jpg": each for n, each in enumerate(spoilt)} | class_folders(9), CROP, target="row"
    )
    both = epochs(dataset, 2, device=device, decode="device"), epochs(dataset, 2)
    assert_alike(*([(images[rows > 2], rows[rows > 2]) for images, rows in each] for each in both), device)


def test_a_dataset_that_is_gone_leaves_its_room_and_a_loader_pickles(s3, device):
    index = dataset_of(s3, {f"c/{n}.jpg": encode(picture(n, (48, 48))) for n in range(5)}).index
    for _ in range(3):
        dataset = S3ImageDataset(index, CROP, short_side=48, cache=Cache(gpu=3 * 48 * 48 * 5))
        newer = DataLoader(dataset, 5, num_workers=0, device=device)
        iter(newer)  # While the older one still holds the budget.
        loader = newer
        gc.collect()
        list(loader), list(loader)
        assert dataset.stats().gpu_hits == 5
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 1


@pytest.mark.parametrize(("decode", "workers"), [("cpu", 0), ("device", 2)])
def test_a_warm_epoch_comes_from_the_tier_alone(s3, device, decode, workers):
    options = {"target": "row", "short_side": 40, "exif_transpose": True}
    plain = dataset_of(s3, MIXED, CROP, **options)
    dataset = S3ImageDataset(plain.index, CROP, cache=Cache(gpu="1MB"), **options)
    with DataLoader(
        dataset, 5, shuffle=True, seed=3, num_workers=workers, device=device, decode=decode
    ) as loader:
        cold = [(images.cpu(), rows.cpu()) for images, rows in loader]
        s3.objects.clear()
        again = epochs(dataset, 2, device=device, decode=decode)  # Another loader, while the tier lives.
        assert all(torch.equal(a[0], b[0]) for a, b in zip(cold, again, strict=False))
        assert loader.stats().gpu_hits >= 2 * len(MIXED)
    s3.put(MIXED)
    assert_alike(again, epochs(plain, 2), device)


def test_what_does_not_fit_comes_from_the_lower_tiers(s3, device, tmp_path):
    files = {f"c/{n}.jpg": encode(picture(n, (80, 80))) for n in range(20)}
    cache = Cache(gpu=3 * 50 * 50 * 8 + 9, disk="9MB", dir=tmp_path)
    with dataset_of(s3, files, CROP, target="row", short_side=50, cache=cache) as dataset:
        ours = epochs(dataset, 3, device=device)
        assert (dataset.stats().gpu_hits, dataset.stats().disk_hits, first_attempts(dataset)) == (16, 24, 20)
        assert_alike(ours, epochs(S3ImageDataset(dataset.index, CROP, target="row", short_side=50), 3))


def test_repeated_rows_and_two_datasets_share_one_budget(s3, device):
    options = {"target": "row", "short_side": 48}
    plain = dataset_of(s3, {f"c/{n}.jpg": encode(picture(n, (48, 48))) for n in range(4)}, CROP, **options)
    cache = Cache(gpu=3 * 48 * 48 * 6)
    first, second = (
        S3ImageDataset(plain.index.select(rows), CROP, cache=cache, **options)
        for rows in ([0, 1, 2, 3], [3, 2, 1, 0])
    )
    loaders = [
        DataLoader(Subset(each, [0, 0, 1, 2, 3]), 5, seed=0, num_workers=0, device=device)
        for each in (first, second)
    ]
    for loader in loaders * 2:
        part = S3ImageDataset(loader.dataset.dataset.index, CROP, **options)
        reference = DataLoader(Subset(part, [0, 0, 1, 2, 3]), 5, seed=0, num_workers=0)
        reference.set_epoch(loader.epoch)
        assert_alike([(images.cpu(), rows.cpu()) for images, rows in loader], list(reference))
    assert (first.stats().gpu_hits, second.stats().gpu_hits) == (5, 3)


@needs_gpu
def test_the_budget_is_taken_at_the_start_and_given_back(s3):
    dataset = dataset_of(s3, class_folders(4), CROP, short_side=40, cache=Cache(gpu="500MB"))
    gc.collect()  # Earlier loaders must not give their memory back in the middle.
    before = torch.cuda.memory_allocated()
    loader = DataLoader(dataset, 2, num_workers=0, decode="cuda")
    assert next(iter(loader))[0].is_cuda
    assert torch.cuda.memory_allocated() - before >= 500e6
    del loader
    gc.collect()
    assert torch.cuda.memory_allocated() - before < 50e6


class Relabelled(S3ImageDataset):
    def __getitem__(self, row):
        return super().__getitem__(row)[0], 0


def test_what_cannot_run_on_the_device_is_refused_at_once(s3):
    index = dataset_of(s3, class_folders(2)).index
    ours = S3ImageDataset(index, CROP)
    tiered = S3ImageDataset(index, CROP, short_side=40, cache=Cache(gpu="900PB"))
    cases = [
        (S3ImageDataset(index, PILToTensor()), {}, "Begin with RandomResizedCrop"),
        (S3ImageDataset(index, CenterCrop(8, then=abs)), {}, "batch_transform"),
        (S3ImageDataset(index, CenterCrop(8, interpolation="nearest")), {}, "bilinear or bicubic"),
        (S3ImageDataset(index, CROP, mode="L"), {}, 'mode="RGB"'),
        (Subset(Relabelled(index, CROP), [0]), {}, "A Relabelled"),
        (ours + S3ImageDataset(index, CenterCrop(8)), {}, "one size"),
        (ours, {"collate_fn": list}, "collate_fn"),
        (ours, {"decode": "gpu"}, 'decode must be "cpu"'),
        (ours, {"decode": "cuda"}, 'device="cuda", not cpu'),
        (tiered, {"decode": "cpu", "device": None}, 'device="cuda" or "cpu", not None'),
        (S3ImageDataset(index, CROP, cache=Cache(ram="1MB", store="pixels")), {}, "must keep bytes"),
    ]
    if not torch.cuda.is_available():
        cases.append((ours, {"decode": "cuda", "device": None}, 'torch finds no.*decode="cpu"'))
    for dataset, options, said in cases:
        with pytest.raises(S3StreamError, match=said):
            DataLoader(dataset, 2, **{"device": "cpu", "decode": "device", **options})
    with pytest.raises(S3StreamError, match="smaller gpu="):
        iter(DataLoader(tiered, device="cpu"))
    with pytest.raises(S3StreamError, match="needs short_side"):
        S3ImageDataset(index, CROP, cache=Cache(gpu="1GB"))
    with pytest.raises(S3StreamWarning, match="only under s3stream"):
        next(iter(torch.utils.data.DataLoader(tiered, 2)))


def test_a_missing_extra_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    with pytest.raises(S3StreamError, match=re.escape("pip install '.[gpu]'")):
        DataLoader(dataset_of(s3, class_folders(2), CROP), device="cpu", decode="device")


def test_a_torchcodec_for_another_cuda_is_named(s3, tmp_path, monkeypatch):
    write(tmp_path, {"torchcodec/__init__.py": b"import torch; torch.ops.load_library('libcudart.so.99')"})
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torchcodec", "torchcodec.decoders"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(S3StreamError, match=mentions("libcudart.so.99", "CUDA 13", 'decode="cpu"')):
        DataLoader(dataset_of(s3, class_folders(2), CROP), device="cpu", decode="device")


KERNEL = """
import sys, numpy as np, torch
from s3stream.images.kernels.gpu import reduce_with_triton, resample_with_triton
from s3stream.images.reduction import reduce_with_torch, reduction_jobs
from s3stream.images.resampling import JOB, resample_with_torch

source = torch.randint(256, (3 * 40 * 50,), dtype=torch.uint8, generator=torch.manual_seed(0)).to(sys.argv[1])
jobs = np.array([
    (0, 2000, 50, 1, 40, 50, 17, 19, 0, 0, 0, 0, 17, 19),
    (153, 1, 150, 3, 9, 7, 20, 20, 0, 0, 1, 1000, 20, 20),
    (1999, 2000, -1, -50, 50, 40, 30, 24, 5, 2, 1, 2200, 20, 20),
    (0, 2000, 50, 1, 10, 12, 10, 12, 0, 0, 0, 3400, 10, 12),
    (7, 2000, 50, 1, 1, 1, 2, 2, 0, 0, 0, 3800, 2, 2),
], JOB)
for is_cubic in (False, True):
    ours, plain = (source.new_full((4000,), 7) for _ in range(2))
    resample_with_triton(source, ours, jobs, is_cubic)
    resample_with_torch(source, plain, jobs, is_cubic)
    apart = (ours.int() - plain).abs()
    assert apart.max() <= 1 and apart.float().mean() < 0.02 and len(plain.unique()) > 200
    assert torch.equal(ours[3400:3760].view(3, 10, 12), source.view(3, 40, 50)[:, :10, :12])

heights, widths, factors = np.array([(37, 35, 2), (5, 6, 1), (13, 22, 4), (17, 9, 8), (1, 1, 8)]).T
ours, plain = (source.new_full((1300,), 7) for _ in range(2))
reduce_with_triton(source, ours, reduction_jobs(heights, widths, factors))
reduce_with_torch(source, plain, reduction_jobs(heights, widths, factors))
assert (ours.int() - plain).abs().max() <= source.is_cuda  # A GPU's division is not exact.
assert len(plain.unique()) > 150
"""


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_the_kernels_give_what_plain_torch_does(device, pytestconfig):
    """On the CPU, they run in Triton's interpreter."""
    if device == "cuda" and pytestconfig.pluginmanager.has_plugin("tests.support.simulated_cuda.plugin"):
        pytest.skip("a simulated GPU runs no kernel")
    python(KERNEL, device, env={**os.environ, "TRITON_INTERPRET": str(int(device == "cpu"))})
