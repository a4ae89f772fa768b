"""Caps on the launches and the waits of each path. In a batch of 64, a call for each image would show."""

import queue
import re
import runpy

import pytest
import torch
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from s3stream import Cache, DataLoader, GPUPrefetcher
from s3stream.loading.device.copier import MAX_QUEUED_STEPS, DeviceCopier
from s3stream.loading.workers.receiver import Receiver
from s3stream.loading.workers.worker import BatchResult
from s3stream.transforms import MultiCrop, Normalize, PerImage, RandomResizedCrop
from tests.conftest import wait_until
from tests.support.data import ROOT, class_folders, dataset_of, encode, mentions, picture
from tests.support.markers import needs_gpu
from tests.support.simulated_cuda import host_memory, log, streams

pytestmark = needs_gpu
CROP = RandomResizedCrop(24, flip=True)
VIEWS = MultiCrop([CROP] * 2 + [RandomResizedCrop(12)] * 8)
RESNET = v2.Compose([PerImage(v2.Compose([v2.TrivialAugmentWide(), v2.RandomErasing(0.1)])), Normalize(0, 1)])
END = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
CLASSIC = transforms.Compose([transforms.RandomResizedCrop(24), transforms.RandomHorizontalFlip(), *END])
HEAVY = transforms.Compose(
    [transforms.RandomResizedCrop(24), transforms.TrivialAugmentWide(), *END, transforms.RandomErasing(0.1)]
)
PACING = "Event.synchronize"


def calls_of_one_batch(loader, warm_epochs=1):
    """Return the calls for a loader's only batch, once the constants that it needs are on the GPU."""
    for _ in range(warm_epochs):
        list(loader)
    loop = iter(loader)
    with log.recording() as calls:
        next(loop)
    return calls


@pytest.mark.parametrize(
    ("dataset_options", "loader_options", "launches", "waits"),
    [
        pytest.param({}, {}, 2, 0, id="copy"),
        pytest.param({}, {"batch_transform": Normalize("imagenet")}, 5, 0, id="normalize"),
        pytest.param({}, {"crop": "device"}, 4, 0, id="crop"),
        pytest.param({"transform": VIEWS}, {"crop": "device"}, 6, 0, id="views"),
        pytest.param({}, {"decode": "cuda"}, 5, 2, id="decode"),
        pytest.param({"short_side": 16}, {"decode": "cuda"}, 9, 2, id="decode and shrink"),
        pytest.param({"short_side": 16, "cache": Cache(gpu="1MB")}, {}, 3, 0, id="GPU tier"),
        pytest.param({}, {"batch_transform": RESNET}, 130, 0, id="ResNet's recipe"),
        pytest.param({"transform": CLASSIC}, {}, 6, 0, id="a Compose in the workers"),
        pytest.param({"transform": CLASSIC}, {"crop": "device"}, 11, 0, id="a Compose on the GPU"),
        pytest.param({"transform": HEAVY}, {"decode": "cuda"}, 130, 2, id="ResNet's Compose"),
    ],
)
def test_a_batch_of_images(s3, dataset_options, loader_options, launches, waits):
    dataset = dataset_of(s3, class_folders(64), **{"transform": CROP, **dataset_options})
    calls = calls_of_one_batch(DataLoader(dataset, 64, num_workers=0, device="cuda", **loader_options))
    assert 0 < len(calls.names("launch")) <= launches
    assert len(calls.names("wait")) <= waits


def test_dinos_recipe(s3):
    view_recipe = runpy.run_path(ROOT / "examples/dino_views.py")["view_recipe"]
    recipes = [view_recipe(1.0), view_recipe(0.1, solarize=0.2), *[view_recipe(0.5)] * 8]
    dataset = dataset_of(s3, class_folders(64), VIEWS)
    loader = DataLoader(dataset, 64, num_workers=0, device="cuda", crop="device", batch_transform=recipes)
    calls = calls_of_one_batch(loader)
    assert len(calls.names("launch")) < 500 and not calls.names("wait")


def test_boxes_and_masks_are_copied_without_a_wait():
    def target():
        boxes = tv_tensors.BoundingBoxes([[0, 0, 4, 4]], format="XYXY", canvas_size=(8, 8))
        return {"boxes": boxes, "masks": tv_tensors.Mask(torch.ones(1, 8, 8)), "labels": torch.ones(1)}

    samples = [(tv_tensors.Image(torch.ones(3, 8, 8)), target()) for _ in range(8)]
    calls = calls_of_one_batch(DataLoader(samples, 8, num_workers=0, device="cuda", collate_fn=list))
    assert len(calls.names("launch")) == 32 and not calls.names("wait")


def test_a_pinned_batch_is_copied_from_where_it_is():
    batch = torch.ones(9).pin_memory()
    with log.recording() as calls:
        list(GPUPrefetcher([batch], "cuda"))
    assert calls.names("launch") == ["copy to the GPU"] and not calls.names("pin")
    assert not calls.on_main_thread().names("wait")


@pytest.mark.parametrize("options", [{}, {"crop": "device"}, {"decode": "cuda"}])
def test_with_workers_the_training_thread_launches_nothing_and_only_keeps_pace(s3, options):
    files = {f"c/{number}.jpg": encode(picture(number, (200, 200)), quality=95) for number in range(24)}
    dataset = dataset_of(s3, files, RandomResizedCrop(64))
    options = {"num_workers": 1, "persistent_workers": False, "device": "cuda:1", **options}
    with DataLoader(dataset, 4, **options) as loader:
        loop = iter(loader)
        with log.recording() as calls:
            assert {images.device for images, _ in loop} == {torch.device("cuda", 1)}
    assert calls.on_main_thread().names("wait") == [PACING] * (7 - MAX_QUEUED_STEPS)
    assert not calls.on_main_thread().names("launch")
    assert len(calls.names("wait")) <= 4 + 6 * (3 if "decode" in options else 1)
    assert {call.gpu for call in calls} == {1}, "Any call on GPU 0 would take memory there for a context."


@pytest.mark.parametrize("through", ["prefetcher", 0, 1])
def test_the_host_runs_only_a_few_steps_ahead_of_the_gpu(through):
    batches = [torch.ones(2)] * 12
    if through == "prefetcher":
        loader = GPUPrefetcher(batches, "cuda")
    else:
        loader = DataLoader(batches, num_workers=through, device="cuda")
    steps, unfinished = [], []
    for batch in loader:
        unfinished.append(sum(not step.has_finished() for step in steps))
        batch.sum()
        steps.append(torch.cuda.current_stream().last_work())
    assert max(unfinished) == unfinished[-1] == MAX_QUEUED_STEPS == 3


def test_a_worker_pins_no_more_than_the_limits_say_and_gives_it_back():
    before, size, most = sum(host_memory.registered.values()), 100_000, 0
    batches = [torch.zeros(size, dtype=torch.uint8)] * 40
    with DataLoader(batches, num_workers=2, prefetch_factor=2, device="cuda") as loader:
        for _ in loader:
            most = max(most, sum(host_memory.registered.values()) - before)
    assert 2 * size < most <= 2 * (2 + 1) * (size + 64)
    assert sum(host_memory.registered.values()) == before


def test_a_long_wait_for_the_gpu_is_not_blamed_on_a_worker(request):
    delivered = queue.SimpleQueue()
    receiver = Receiver(iter(delivered.get, None), DeviceCopier(torch.device("cuda")))
    request.addfinalizer(streams.is_responding.set)
    assert "pid 77" in receiver.blame(77)
    batch = torch.ones(40_000).pin_memory()
    streams.is_responding.clear()
    delivered.put(BatchResult(batch))
    wait_until(lambda: "pid" not in receiver.blame(77))
    assert re.search(mentions("cuda:0", "busy"), receiver.blame(77))
    streams.is_responding.set()
    delivered.put(None)
    assert receiver.join(60) and "pid 77" in receiver.blame(77)
