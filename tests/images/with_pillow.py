"""Random resize jobs, and what Pillow makes of them. Subprocesses use these too."""

import numpy as np
import PIL
from PIL import Image

from s3stream.images.resampling import JOB, resample_on_cpu

ROUNDING = 2 if ".post" in PIL.__version__ else 0  # Pillow-SIMD rounds in its own way.
LAYOUTS = ["interleaved", "planar", "mirrored", "upside down", "sideways", "padded"]


def with_pillow(pixels, resized, corner, size, flip, is_cubic):
    """Return the CHW crop of an HWC image."""
    box = (corner[1], corner[0], corner[1] + size[1], corner[0] + size[0])
    name = Image.Resampling.BICUBIC if is_cubic else Image.Resampling.BILINEAR
    images = [Image.fromarray(plane.copy()) for plane in pixels.transpose(2, 0, 1)]
    planes = np.stack([image.resize(resized[::-1], name).crop(box) for image in images])
    return planes[..., ::-1] if flip else planes


def is_as_pillow(ours, theirs):
    ours, theirs = np.asarray(ours).astype(int), np.asarray(theirs)
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= ROUNDING)


def assert_as_pillow(ours, theirs, *context):
    assert is_as_pillow(ours, theirs), context


def laid_out(pixels, layout):
    """Return a flat source with no spare byte at either end, and the first six fields of its job."""
    height, width, channels = pixels.shape
    row = width * channels
    if layout == "padded":
        stored = np.pad(pixels, [(0, 0), (0, 2), (0, 1)])
        fields = (0, 1, stored.strides[0], channels + 1)
        stored = stored.ravel()[: stored.size - 2 * (channels + 1) - 1]
    else:
        stored, *fields = {
            "interleaved": (pixels, 0, 1, row, channels),
            "planar": (pixels.transpose(2, 0, 1), 0, height * width, width, 1),
            "mirrored": (pixels[:, ::-1], row - channels, 1, row, -channels),
            "upside down": (pixels[::-1], (height - 1) * row, 1, -row, channels),
            "sideways": (pixels.transpose(1, 0, 2), 0, 1, channels, height * channels),
        }[layout]
    source = stored.flatten()
    source.flags.writeable = False
    return source, (*fields, height, width)


def check(rng, shape, resized, corner, size, layout="interleaved", flip=False, is_cubic=False, dtype=None):
    """Check one job on noise, in which many pixels are black or white, so that bicubic sums overshoot."""
    pixels = rng.integers(-100, 356, shape).clip(0, 255).astype(np.uint8)
    channels = shape[2]
    source, window = laid_out(pixels, layout)
    jobs = np.array([(*window, *resized, *corner, flip, 0, *size)], JOB)
    target = np.zeros(channels * size[0] * size[1], np.uint8)
    resample_on_cpu(source, target, jobs, is_cubic, channels)
    levels = target.reshape(channels, *size)
    assert_as_pillow(levels, with_pillow(pixels, resized, corner, size, flip, is_cubic), jobs, is_cubic)
    if dtype is not None:
        table = rng.uniform(0, 200, (channels, 256)).astype(dtype)
        values = np.zeros(target.size, dtype)
        resample_on_cpu(source, values, jobs, is_cubic, channels, table)
        assert np.array_equal(values, np.take_along_axis(table, levels.reshape(channels, -1), 1).ravel())


def check_random_jobs(count, seed):
    rng = np.random.default_rng(seed)

    def side():
        return int(rng.choice([rng.integers(1, 5), rng.integers(30, 35), rng.integers(1, 150)]))

    for _ in range(count):
        shape = (side(), side(), int(rng.choice([1, 2, 3, 3, 3, 4])))
        resized = tuple(old if rng.random() < 0.15 else side() for old in shape[:2])
        size = tuple(int(rng.choice([new, rng.integers(1, new + 1)])) for new in resized)
        corner = tuple(int(rng.integers(new - kept + 1)) for new, kept in zip(resized, size, strict=True))
        flip, is_cubic = rng.random(2) < 0.5
        dtype = rng.choice([None, None, np.uint8, np.float16, np.float32, np.float64])
        check(rng, shape, resized, corner, size, rng.choice(LAYOUTS), flip, is_cubic, dtype)
