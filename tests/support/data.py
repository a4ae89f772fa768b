"""Generated images and objects, and helpers that open datasets and run programs."""

import contextlib
import hashlib
import io
import re
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from s3stream import S3ImageDataset, S3Options, S3StreamWarning, build_index
from s3stream.cli import main
from s3stream.store import ObjectRef, StoreFactory
from s3stream.store.loop.clock import SYSTEM_CLOCK
from tests.support import fork_server

ROOT = Path(__file__).parents[2]
SOURCE = "s3://data/train/"
WITHOUT_HEDGES = S3Options(concurrency=1)  # A hedge needs a free slot. Counts of requests are then exact.
AWKWARD_KEYS = [
    "a b.jpg", "a+b.jpg", "100%.jpg", "%20%2F.jpg", "it's (1).jpg", "#1.jpg", "what?x=1&y.jpg",
    "~!$*,;:@=.jpg", "кошка 猫 🐈.jpg", "e\u0301.jpg", '<b>"&amp;.jpg', "[a]{b}^`|.jpg", " edge .jpg",
]  # fmt: skip


def picture(seed=0, size=(64, 48), mode="RGB"):
    """Return an image of smooth colours with some grain, like a photo."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize(size)
    grainy = np.asarray(coarse) + rng.normal(0, 6, (*size[::-1], 3))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).convert(mode)


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def without_huffman_tables(jpeg):
    """Return a JPEG as a webcam writes it. Pillow's tables are the standard's, so it still decodes."""
    return jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :]


def class_folders(count, classes=("cat", "cat-big", "dog")):
    """Return JPEG files of various sizes by key, dealt out to one folder for each class."""
    return {
        f"{classes[n % len(classes)]}/{n:04d}.jpg": encode(picture(n, (48 + n % 30, 70 - n % 25)))
        for n in range(count)
    }


def write(folder, files):
    for key, body in files.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(body)
    return folder


def dataset_of(s3, files, /, *arguments, **options):
    """Upload and index `files`, reset the server's request log, and return a dataset of the files."""
    s3.put(files)
    index = build_index(SOURCE, include="*")
    s3.clear_log()
    return S3ImageDataset(index, *arguments, **options)


def numbered(count, size=20):
    """Return files by key, in index order. At the default size, `decoder=int` turns file n into n."""
    return {f"c/{n:05d}.bin": (b"%020d" % n).ljust(size, b".") for n in range(count)}


def open_store(source=SOURCE, clock=SYSTEM_CLOCK, **options):
    return StoreFactory(S3Options(**options), clock=clock).opened(source)


def ref(key, body):
    return ObjectRef(key, len(body), hashlib.md5(body).hexdigest())


def mentions(*terms):
    """Return a pattern for `match=` that finds all of these words or numbers, in any order and any case."""
    return "(?is)" + "".join(rf"(?=.*(?<![a-z\d]){re.escape(str(term))}(?!\d))" for term in terms)


def free_port():
    """Return a port on which nothing listens, and which the system gives to nobody else for a minute."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()  # Closing first leaves TIME_WAIT, which a server may still bind to.
        return listener.getsockname()[1]


def start_python(program, *arguments, **options):
    """Start a program, given as source code or as a path, and return its `Popen`.

    The process is forked from a server that has imported torch, unless `fresh=True` (see fork_server.py).
    """
    return fork_server.start([*_program_arguments(program), *arguments], **{"cwd": ROOT, **options})


def start_cli(*arguments, **options):
    """Start the `s3stream` command as `start_python` does, and return its `Popen`."""
    return fork_server.start(["-m", "s3stream", *arguments], **options)


def run_python(arguments, *, input=None, timeout=110, **options):
    """Run `python ARGUMENTS` to its end, and return a `CompletedProcess` with its output as text."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with fork_server.start(arguments, text=True, **{**pipes, **options}) as process:
        try:
            stdout, stderr = process.communicate(input, timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def python(code, *arguments, **options):
    """Run a program as `start_python` does, check that it succeeds with empty stderr, and return stdout."""
    done = run_python([*_program_arguments(code), *arguments], **{"cwd": ROOT, **options})
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def _program_arguments(program):
    return ["-c", program] if isinstance(program, str) else [program]


def cli(*arguments, **options):
    """Run the `s3stream` command in a process of its own, and return its `CompletedProcess`."""
    return run_python(["-m", "s3stream", *arguments], **options)


def cli_here(*arguments):
    """Run the `s3stream` command in this process, and return a `CompletedProcess` as `cli` does."""
    out, err, before = io.StringIO(), io.StringIO(), sys.argv
    sys.argv = ["s3stream", *map(str, arguments)]
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), warnings.catch_warnings():
            warnings.simplefilter("always", S3StreamWarning)
            main()
    except SystemExit as system_exit:
        return subprocess.CompletedProcess(sys.argv, system_exit.code, out.getvalue(), err.getvalue())
    finally:
        sys.argv = before
