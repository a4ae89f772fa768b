"""The bucket that a benchmark reads, and the flags that all of them share."""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import photos
from benchmarks.processes import ROOT
from benchmarks.slow_s3 import BUCKET
from s3stream import build_index
from s3stream.demo.server import isolated_from_aws

SOURCE = f"s3://{BUCKET}/train/"


def flags(
    description: str | None, keys: int, repeats: int = 3, has_chart: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--images", type=Path, help="a folder of photos to serve, in place of generated ones")
    parser.add_argument("--keys", type=int, default=keys, help="images in an epoch")
    parser.add_argument("--repeats", type=int, default=repeats, help="runs of each row")
    parser.add_argument("--latency-ms", type=float, default=30, help="the server's median")
    if has_chart:
        parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="where results go")
    return parser


@contextlib.contextmanager
def laid_out(images: list[bytes], keys: int) -> Iterator[Path]:
    """A scratch folder, with ImageFolder's files in files/train."""
    with tempfile.TemporaryDirectory() as scratch:
        photos.lay_out(images, keys, Path(scratch, "files", "train"))
        yield Path(scratch)


@contextlib.contextmanager
def served(scratch: Path, latency_ms: float) -> Iterator[Path]:
    """Its files as `SOURCE`. Yields their index."""
    with server("benchmarks.slow_s3", scratch / "files", "--latency-ms", latency_ms):
        os.environ["XDG_CACHE_HOME"] = str(scratch / "home")
        build_index(SOURCE, scratch / "index")
        yield scratch / "index"


@contextlib.contextmanager
def server(module: str, *arguments: object) -> Iterator[None]:
    """As the endpoint of this process and its children, with the user's AWS settings hidden."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with (
        isolated_from_aws(),
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process,
    ):
        try:
            os.environ["AWS_ENDPOINT_URL"] = process.stdout.readline().strip()
            yield
        finally:
            process.kill()
