"""A job with no model. Its journal is its checkpoint: a line for each batch, with the loader's state."""

from __future__ import annotations

import faulthandler
import json
import logging
import signal
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.soak import samples
from benchmarks.soak.audit import lines_of
from s3stream import Cache, DataLoader, S3ImageDataset, S3Options, S3StreamError
from s3stream.transforms import CenterCrop


def _planes(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


def train(folder: Path, name: str, epochs: int, batch_size: int, budget: int, verify_md5: bool) -> None:
    if name == "steady":
        store, options = "pixels", {"transform": _planes, "preprocess": np.array, "preprocess_key": "array"}
    else:
        store, options = "bytes", {"transform": CenterCrop(samples.SIDE, crop_fraction=1)}
    cache = Cache(ram=budget, disk=budget, dir=folder / "cache", store=store)
    s3 = S3Options(verify_md5=verify_md5)
    dataset = S3ImageDataset(folder / "index", target=["key", "label"], cache=cache, s3=s3, **options)
    with DataLoader(dataset, batch_size, shuffle=True, num_workers=2, device="cpu") as loader:
        while True:
            try:
                return _carry_on(loader, folder / f"{name}.journal", np.load(folder / "digests.npy"), epochs)
            except (S3StreamError, RuntimeError) as error:
                if name == "steady" or "DataLoader worker" not in str(error) or "Caught" in str(error):
                    raise
                print(f"Resuming after: {error}", flush=True)


def _carry_on(loader: DataLoader, path: Path, digests: np.ndarray, epochs: int) -> None:
    lines = lines_of(path)
    with open(path, "r+b", buffering=0) as journal:
        journal.seek(journal.truncate(sum(map(len, lines))))  # A kill may have cut the last line short.
        if lines:
            loader.load_state_dict(json.loads(lines[-1])["state"])
        else:
            loader.set_epoch(0)
        del lines
        for epoch in range(loader.epoch, epochs):
            for images, (keys, labels) in loader:
                batch = zip(images.numpy(), keys, labels.tolist(), strict=True)
                line = {
                    "epoch": epoch,
                    "numbers": list(map(samples.number_of, keys)),
                    "wrong": [each[1] for each in batch if not samples.is_right(*each, digests)],
                    "state": loader.state_dict(),
                }
                journal.write(f"{json.dumps(line)}\n".encode())
    print(json.dumps(loader.stats().as_dict()), flush=True)


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
    train(Path(sys.argv[1]), **json.loads(sys.argv[2]))
