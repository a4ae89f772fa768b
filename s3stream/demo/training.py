"""A network small enough to learn something on a CPU within seconds."""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader

from s3stream.dataset import S3ImageDataset
from s3stream.transforms import Normalize

SIDE = 48


def train(dataset: S3ImageDataset, seconds: float) -> Iterator[float]:
    """Each epoch's mean loss, until it has halved or the time is up.

    With fewer than two classes, the network learns to tell which images were given a tint.
    """
    torch.manual_seed(0)
    labelled = len(dataset.classes) > 1
    model = nn.Sequential(
        Normalize("imagenet"),
        *_block(3, 16),
        *_block(16, 32),
        *_block(32, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, len(dataset.classes) if labelled else 2),
    )
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    deadline = time.monotonic() + seconds
    losses: list[float] = []
    while len(losses) < 2 or (
        losses[-1] > losses[0] / 2 and time.monotonic() < deadline and len(losses) < 30
    ):
        total = 0.0
        for images, labels in DataLoader(dataset, batch_size=32, shuffle=True):
            if not labelled:
                labels = torch.randint(2, labels.shape)
                images[labels == 1, 0] //= 2
            loss = nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
            total += loss.item() * len(labels)
        losses.append(total / len(dataset))
        yield losses[-1]


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
