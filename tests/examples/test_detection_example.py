"""The detection example trains and evaluates, and the detection benchmark runs."""

import json
import re
import runpy

import pytest
import torch
from torchvision.transforms import v2

from benchmarks.indexing import detection
from s3stream import DataLoader, S3ImageDataset, build_index
from tests.benchmarks.test_benchmarks import InProcessLauncher
from tests.support.data import ROOT, SOURCE, class_folders, run_python, write
from tests.support.detection import coco_files, yolo_files

EXAMPLE = ROOT / "examples/train_detection.py"
WITH_A_TINY_MODEL = f"""
import runpy, torch, torchvision
from torchvision.models.detection import MaskRCNN, mask_rcnn, faster_rcnn, rpn

def tiny(name, weights_backbone, num_classes):
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    return MaskRCNN(
        backbone, min_size=48, max_size=96, box_batch_size_per_image=8, box_detections_per_img=3,
        rpn_anchor_generator=rpn.AnchorGenerator([[8, 16]], [[1.0]]),
        box_head=faster_rcnn.TwoMLPHead(4 * 7 * 7, 8), mask_head=mask_rcnn.MaskRCNNHeads(4, [4], 1),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, num_classes),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(4, 4, num_classes),
    )

torchvision.models.get_model = tiny
runpy.run_path({str(EXAMPLE)!r})["main"]()
"""


def test_the_example_trains_mask_rcnn_and_resumes(s3, tmp_path):
    s3.put(coco_files())
    build_index(f"{SOURCE}images", tmp_path / "index", boxes=f"{SOURCE}instances.json")
    for epoch in (0, 1):
        flags = ["--model", "maskrcnn", "--batch-size", 2, "--epochs", epoch + 1]
        done = run_python(["-c", WITH_A_TINY_MODEL, "index", "index", *flags], cwd=tmp_path)
        assert re.findall(r"epoch (\d): loss \d+\.\d+, mAP \d", done.stdout) == [str(epoch)], done.stderr


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_a_model_that_repeats_its_training_targets_gets_full_marks(tmp_path, format):
    example = runpy.run_path(str(EXAMPLE))
    write(tmp_path, coco_files() if format == "coco" else yolo_files())
    boxes = tmp_path / "instances.json" if format == "coco" else "labels/train/{stem}.txt"
    dataset = S3ImageDataset(build_index(tmp_path, boxes=boxes), target="objects", transforms=v2.ToImage())
    targets = [example["for_the_model"](*dataset[row])[1] for row in range(len(dataset))]
    assert torch.cat([target["labels"] for target in targets]).min() > 0

    class Oracle(torch.nn.Module):
        def forward(self, images):
            return [targets.pop(0) for _ in images]

    assert example["evaluate"](Oracle(), DataLoader(dataset, 2, num_workers=0)) == pytest.approx(1)


def test_the_benchmark_measures_both_sides(tmp_path):
    write(tmp_path / "photos", class_folders(2))
    flags = f"--coco-images 20 --keys 8 --repeats 1 --latency-ms 0 --workers 1 --out {tmp_path}"
    arguments = detection.parse_arguments([*flags.split(), "--images", str(tmp_path / "photos")])
    detection.run(arguments, InProcessLauncher())
    raw = json.loads((tmp_path / "detection.json").read_text())
    assert all(min(runs[0]) > 0 for runs in raw["indexing"].values())
    assert all(min(memory) > 0 for memory in raw["memory"].values())
    assert len(raw["speed"]) == 4
    assert (tmp_path / "detection.md").read_text(encoding="utf-8").count("at most") == 4
