"""Train from S3 with timm's own loader and recipe: RandAugment, random erasing, MixUp and CutMix.

python examples/train_timm.py train.parquet val.parquet --model resnet50
"""

import argparse

import timm
import torch
from timm.data import FastCollateMixup, create_loader, resolve_data_config
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

from s3stream import S3ImageDataset


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=256, help="an even number, for MixUp")
    parser.add_argument("--workers", type=int, default=8)
    arguments = parser.parse_args()

    # The datasets get no transform, because `create_loader` assigns its own.
    train = S3ImageDataset(arguments.train, cache=True)
    val = S3ImageDataset(arguments.val, cache=True)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = timm.create_model(arguments.model, num_classes=len(train.classes)).to(device)
    options = resolve_data_config(model=model)
    options |= {"batch_size": arguments.batch_size, "num_workers": arguments.workers, "device": device}
    mixup = FastCollateMixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=len(train.classes))
    recipe = {"auto_augment": "rand-m7-mstd0.5-inc1", "re_prob": 0.25, "collate_fn": mixup}
    train_loader = create_loader(train, is_training=True, **recipe, **options)
    val_loader = create_loader(val, **options)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
    scheduler, criterion = CosineLRScheduler(optimizer, arguments.epochs), SoftTargetCrossEntropy()

    for epoch in range(arguments.epochs):
        scheduler.step(epoch)
        model.train()
        for images, targets in train_loader:
            optimizer.zero_grad()
            criterion(model(images), targets).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(images).argmax(1) == labels for images, labels in val_loader])
        print(f"epoch {epoch}: {hits.sum()} of {len(hits)} correct")


if __name__ == "__main__":
    main()
