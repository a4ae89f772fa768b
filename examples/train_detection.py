"""Train a detector from S3 with the recipe of torchvision's detection reference, and report COCO's mAP.

s3stream index s3://bucket/coco/train2017 --boxes s3://bucket/coco/instances_train2017.json -o train.parquet
python examples/train_detection.py train.parquet val.parquet

The indexes may be of COCO, YOLO or Pascal VOC. It needs torchvision, and pycocotools for the evaluation.
"""

import argparse
from pathlib import Path

import torch
import torchvision
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert
from torchvision.transforms import v2

from s3stream import DataLoader, S3ImageDataset

TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
CLEAN_UP = [v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes()]


def for_the_model(image, objects):
    """Leave out crowds, and free label 0: it is a class in YOLO, but the background to these models."""
    keep = objects.get("iscrowd", torch.zeros_like(objects["labels"])) == 0
    target = {"labels": objects["labels"][keep] + 1}
    for name in objects.keys() & {"boxes", "masks"}:
        target[name] = torchvision.tv_tensors.wrap(objects[name][keep], like=objects[name])
    return image, target


class TrainingTransforms:
    def __init__(self):
        self.steps = v2.Compose([v2.RandomHorizontalFlip(), *TO_FLOAT, *CLEAN_UP, v2.ToPureTensor()])

    def __call__(self, image, objects):
        return self.steps(*for_the_model(image, objects))


def train_one_epoch(model, optimizer, scheduler, loader):
    model.train()
    total = 0
    for images, targets in loader:
        loss = sum(model(list(images), targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        total += loss.detach()
    return float(total) / len(loader)


@torch.inference_mode()
def evaluate(model, loader):
    """Return the mean average precision of the boxes. The ground truth comes from the loader too."""
    model.eval()
    truth, found, image_id = [], [], 0
    for images, targets in loader:
        for objects, output in zip(targets, model(list(images)), strict=True):
            image_id += 1
            truth += as_annotations(image_id, objects["boxes"], objects["labels"], objects)
            found += as_annotations(image_id, output["boxes"], output["labels"] - 1, output)
    evaluation = COCOeval(as_coco(truth, image_id), as_coco(found, image_id), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def as_annotations(image_id, boxes, labels, more):
    boxes = box_convert(boxes, "xyxy", "xywh")
    columns = {
        "bbox": boxes,
        "category_id": labels,
        "area": more.get("area", boxes[:, 2] * boxes[:, 3]),
        "iscrowd": more.get("iscrowd", torch.zeros_like(labels)),
        "score": more.get("scores", torch.ones_like(labels)),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image_id) for row in rows]


def as_coco(annotations, images):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": id} for id in range(1, images + 1)],
        "categories": [{"id": id} for id in {annotation["category_id"] for annotation in annotations}],
        "annotations": [{**annotation, "id": id} for id, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn", help="or maskrcnn_resnet50_fpn, ...")
    parser.add_argument("--weights-backbone", help="such as ResNet50_Weights.IMAGENET1K_V1")
    parser.add_argument("--epochs", type=int, default=26)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--checkpoint", type=Path, default=Path("detector.pt"), help="resumed if it is there")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    masks = arguments.model.startswith("mask")
    train = S3ImageDataset(arguments.train, target="objects", masks=masks, transforms=TrainingTransforms())
    loader = DataLoader(train, arguments.batch_size, shuffle=True, drop_last=True, device=device)
    val = S3ImageDataset(arguments.val, target="objects", transforms=v2.Compose(TO_FLOAT))
    val_loader = DataLoader(val, arguments.batch_size, device=device)

    model = torchvision.models.get_model(
        arguments.model, weights_backbone=arguments.weights_backbone, num_classes=len(train.classes) + 1
    ).to(device)
    rate = 0.02 * arguments.batch_size / 16
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=1e-4)

    def warm_up_and_decay(step):
        return min(1, (step + 1) / 1000) * 0.1 ** sum(step >= epoch * len(loader) for epoch in (16, 22))

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    if arguments.checkpoint.exists():
        for name, state in torch.load(arguments.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, arguments.epochs):
        loss = train_one_epoch(model, optimizer, scheduler, loader)
        draft = arguments.checkpoint.with_suffix(".draft")
        torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
        draft.replace(arguments.checkpoint)
        print(f"epoch {epoch}: loss {loss:.3f}, mAP {evaluate(model, val_loader):.3f}")


if __name__ == "__main__":
    main()
