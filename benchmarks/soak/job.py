"""One of the soak's jobs: a training loop with no model.

It writes a journal, with a line for each batch. The line has the loader's state, so it is also a checkpoint.
"""

import faulthandler
import json
import logging
import signal
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.soak import samples
from benchmarks.soak.checks import complete_lines
from s3stream import Cache, DataLoader, S3ImageDataset, S3Options, S3StreamError
from s3stream.transforms import CenterCrop


def _channels_first(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


def train(folder: Path, name: str, epochs: int, batch_size: int, budget: int, verify_md5: bool) -> None:
    """Run all the epochs. The "killed" job resumes whenever one of its workers is killed."""
    if name == "steady":
        store, options = (
            "pixels",
            {"transform": _channels_first, "preprocess": np.array, "preprocess_key": "array"},
        )
    else:
        store, options = "bytes", {"transform": CenterCrop(samples.SIDE, crop_fraction=1)}
    cache = Cache(ram=budget, disk=budget, dir=folder / "cache", store=store)
    data, workers = ("large", 1) if name == "large" else ("small", 2)
    s3 = S3Options(verify_md5=verify_md5)
    dataset = S3ImageDataset(
        folder / f"{data}.parquet", target=["key", "label"], cache=cache, s3=s3, **options
    )
    with DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, device="cpu") as loader:
        while True:
            try:
                return _resume(loader, folder / f"{name}.journal", np.load(folder / f"{data}.npy"), epochs)
            except (S3StreamError, RuntimeError) as error:
                if name != "killed" or "DataLoader worker" not in str(error) or "Caught" in str(error):
                    raise
                print(f"Resuming after: {error}", flush=True)


def _resume(loader: DataLoader, path: Path, digests: np.ndarray, epochs: int) -> None:
    """Continue from the last line of the journal at `path`, and append a line for each batch."""
    lines = complete_lines(path)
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
                    "wrong": [sample[1] for sample in batch if not samples.is_correct(*sample, digests)],
                    "state": loader.state_dict(),
                }
                journal.write(f"{json.dumps(line)}\n".encode())
    print(json.dumps(loader.stats().as_dict()), flush=True)


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
    train(Path(sys.argv[1]), **json.loads(sys.argv[2]))
