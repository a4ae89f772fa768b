"""The doctor and `diagnose` keep the user's transform, and advise from the plan that `explain` shows."""

import re
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader as TorchLoader
from torchvision import transforms

from s3stream import Cache, DataLoader, S3Options, build_index, diagnose
from s3stream.profiling.diagnose.advice import TrainingLoopTimings, make_diagnosis
from s3stream.profiling.diagnose.setup import describe_setup
from s3stream.profiling.doctor.decoding import measure_decoding
from s3stream.profiling.doctor.measurements import GpuCopySpeeds
from s3stream.profiling.doctor.settings import settings_as_code
from s3stream.profiling.doctor.trial import run_trial
from tests.profiling.test_diagnose import BOTH_LOADERS, delayed
from tests.profiling.test_doctor_verdict import GB, HUGE, PHOTO, measurements, recommend
from tests.support.data import SOURCE, class_folders, dataset_of, python

GPU = GpuCopySpeeds("fast", 10 * GB, 20 * GB)
SMALL = replace(PHOTO, crop=16, short_side=18, pixel_bytes=1000, augment=0.0015)


def with_step(*steps):
    return transforms.Compose([transforms.RandomResizedCrop(16), *steps, transforms.ToTensor()])


def facts_of(loader):
    return describe_setup(loader, next(iter(loader)), is_wrapped=False)


def advice_on_a_gpu(loader):
    facts = facts_of(loader)._replace(has_gpu=True, workers=8, cores=8)
    return make_diagnosis(TrainingLoopTimings(10, {"transform": 8}, 2), facts).advice


def blur(image):
    return image


@BOTH_LOADERS
def test_a_heavy_recipe_is_sent_to_the_gpu_as_it_is(s3, loader_class):
    dataset = dataset_of(s3, class_folders(4), with_step(transforms.RandAugment()))
    advice = advice_on_a_gpu(loader_class(dataset, 2, num_workers=0))
    assert 'crop="device"' in advice and "cache=True and short_side=18" in advice
    assert "First" not in advice
    images, _ = next(iter(DataLoader(dataset, 2, num_workers=0, device="cpu", crop="device")))
    assert (images.shape, images.dtype) == ((2, 3, 16, 16), torch.float32)


@BOTH_LOADERS
def test_the_advice_names_the_obstacle_that_explain_names(s3, loader_class):
    dataset = dataset_of(s3, class_folders(4), with_step(blur))
    obstacle = DataLoader(dataset, 2, num_workers=0).explain().partition("needs a change first. ")[2]
    assert obstacle.startswith("blur cannot run there")
    assert advice_on_a_gpu(loader_class(dataset, 2, num_workers=0)).endswith(f"First: {obstacle}")


@BOTH_LOADERS
def test_a_slow_step_is_named(s3, loader_class):
    """With cached pixels and no network, too few other changes remain to crowd this one out."""
    options = {"short_side": 18, "cache": Cache(ram="9MB")}
    with dataset_of(s3, class_folders(4), with_step(delayed(blur, 0.1)), **options) as dataset:
        dataset.warm()
        changes = diagnose(loader_class(dataset, 2, num_workers=0), batches=2).changes
    assert any("sleep_then_call runs as it is" in change for change in changes)


def test_a_classic_recipe_has_no_slow_step_and_travels_as_uint8_with_a_device(s3):
    dataset = dataset_of(s3, class_folders(4), with_step())
    theirs = facts_of(TorchLoader(dataset, 2))
    ours = facts_of(DataLoader(dataset, 2, num_workers=0, device="cpu"))
    assert (theirs.slow_step, theirs.sends_floats) == ("", True)
    assert (ours.slow_step, ours.sends_floats) == ("", False)


def test_the_doctor_times_a_recipe_and_works_without_torchvision():
    assert measure_decoding(list(class_folders(2).values()), 16).augment > 0
    code = """
import io, sys
sys.modules["torchvision"] = None
from PIL import Image
from s3stream.profiling.doctor.decoding import measure_decoding
Image.new("RGB", (40, 30)).save(file := io.BytesIO(), "JPEG")
timings = measure_decoding([file.getvalue()], 16)
print(timings.width, timings.height, timings.augment, timings.drop_in > 0)
"""
    assert python(code) == "40 30 None True\n"


def advice(measured):
    settings, verdict = recommend(measured)
    return " ".join(verdict.notes), settings_as_code(settings, measured, SOURCE, S3Options(), None)


def test_with_few_cores_the_doctors_code_and_trial_crop_on_the_device(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    s3.put(class_folders(20))
    measured = measurements(rows=20, images=SMALL, gpu=GPU, workers=1)
    notes, code = advice(measured)
    assert 'sets crop="device"' in notes and "short_side=18, cache=True" in code
    exec(code.replace("'cuda'", "'cpu', num_workers=0"), names := {})
    with names["train"], names["loader"] as loader:
        assert next(iter(loader))[0].dtype == torch.float32
        assert re.search("Normalize +cpu +fast: on the whole batch", loader.explain())
    settings, guess = recommend(measured, batch_size=2)
    trial = run_trial(build_index(SOURCE), replace(settings, device="cpu"), S3Options(), tmp_path, guess, 400)
    assert trial.cold > 0


@pytest.mark.parametrize(
    "host", [{"gpu": GPU, "workers": 64}, {"gpu": None}, {"gpu": GPU, "ram_room": 0, "disk": None}], ids=str
)
def test_the_crop_stays_in_the_workers_with_many_cores_no_gpu_or_no_cache(host):
    assert "crop=" not in advice(measurements(images=SMALL, **host))[1]


def test_the_doctor_says_when_a_recipe_would_be_the_limit():
    notes, _ = advice(measurements(images=replace(PHOTO, augment=0.0015)))
    assert "augmentation would be the limit of the later epochs, at about 4,000 images/s" in notes
    no_room = {"ram_room": 0, "disk": None}
    for measured in (
        measurements(),  # There is no torchvision.
        measurements(images=replace(HUGE, augment=0.0015), **no_room),
        measurements(images=replace(PHOTO, augment=0.005), link=100, **no_room),
    ):
        assert "augmentation" not in advice(measured)[0]
