"""ResNet-50 from S3 on any number of GPUs, with mixed precision and checkpoints within the epoch.

    torchrun --nproc-per-node 8 examples/train_resnet50.py train.parquet val.parquet

Run it again, on any number of GPUs, and it carries on from the last checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision

from s3stream import DataLoader, S3ImageDataset, Sampler
from s3stream.transforms import CenterCrop, Normalize, RandomResizedCrop


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256, help="on each GPU")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument(
        "--checkpoint", type=Path, default=Path("resnet50.pt"), help="all machines must see it"
    )
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    return parser.parse_args()


def main():
    arguments = parse()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    data = {"short_side": round(arguments.size / 0.875), "cache": True}
    train = S3ImageDataset(arguments.train, RandomResizedCrop(arguments.size, flip=True), **data)
    val = S3ImageDataset(arguments.val, CenterCrop(arguments.size), **data)
    loading = {"device": device, "batch_transform": Normalize("imagenet", channels_last=True)}
    train_loader = DataLoader(train, arguments.batch_size, shuffle=True, drop_last=True, **loading)
    val_loader = DataLoader(
        val, arguments.batch_size, sampler=Sampler(val, shuffle=False, pad=False), **loading
    )

    model = torchvision.models.resnet50(num_classes=len(train.classes))
    model.to(device, memory_format=torch.channels_last)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(enabled=on_gpu)
    parts = {"model": model, "optimiser": optimiser, "scaler": scaler, "loader": train_loader}
    if arguments.checkpoint.exists():
        for name, state in torch.load(arguments.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)

    def save():
        if dist.get_rank() == 0:
            draft = arguments.checkpoint.with_suffix(".draft")
            torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
            draft.replace(arguments.checkpoint)

    for epoch in range(train_loader.epoch, arguments.epochs):
        rate = 0.1 * arguments.batch_size * dist.get_world_size() / 256
        optimiser.param_groups[0]["lr"] = rate * min((epoch + 1) / 5, 1) * 0.1 ** (epoch // 30)
        model.train()
        for step, (images, labels) in enumerate(train_loader, 1):
            with torch.autocast(device.type, enabled=on_gpu):
                loss = torch.nn.functional.cross_entropy(parallel(images), labels)
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            if step % arguments.save_every == 0:
                save()
        save()
        right, seen = validate(model, val_loader, device)
        if dist.get_rank() == 0:
            waited = train_loader.stats().wait_fraction
            print(f"epoch {epoch}: {right} of {seen} right, {waited:.0%} of the time spent waiting for data")
    dist.destroy_process_group()


@torch.no_grad()
def validate(model, loader, device):
    """On the bare model, since ranks may take different numbers of steps here."""
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for images, labels in loader:
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            counts[0] += (model(images).argmax(1) == labels).sum()
        counts[1] += len(labels)
    dist.all_reduce(counts)
    return counts.tolist()


if __name__ == "__main__":
    main()
