"""`resampling.one_by_one` as one Triton kernel."""
# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"

import numpy as np
import torch
import triton
import triton.language as tl

from s3stream.images.resampling import JOB, Jobs

BLOCK = 256
_MOST_JOBS = 65_535  # CUDA's limit for a grid's second side.


def all_at_once(source: torch.Tensor, target: torch.Tensor, jobs: Jobs, is_cubic: bool) -> None:
    """On the current device and stream."""
    for first in range(0, len(jobs), _MOST_JOBS):
        part = np.ascontiguousarray(jobs[first : first + _MOST_JOBS])
        blocks = triton.cdiv(int((part["target_height"] * part["target_width"]).max()), BLOCK)
        table = torch.from_numpy(part.view(np.int64))
        if source.is_cuda:
            table = table.pin_memory().to(source.device, non_blocking=True)
        resample[blocks, len(part)](source, target, table, JOB.itemsize // 8, is_cubic, BLOCK)


@triton.jit
def _weight(distance, cubic: tl.constexpr):
    x = tl.abs(distance)
    if cubic:
        far = tl.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
    else:
        weight = tl.maximum(1 - x, 0.0)
    return weight


@triton.jit
def _axis(place, size, resized, cubic: tl.constexpr):
    """Each output's centre and first input, the filter's stretch, and how many inputs it can reach."""
    scale = size.to(tl.float32) / resized.to(tl.float32)
    stretch = tl.maximum(scale, 1.0)
    reach = stretch * (1 + cubic)
    centre = (place.to(tl.float32) + 0.5) * scale
    first = tl.maximum(tl.floor(centre - reach + 0.5), 0.0).to(tl.int64)
    return centre, first, stretch, tl.ceil(2 * reach).to(tl.int32)


@triton.jit
def _level(total, weights):
    return tl.minimum(tl.maximum(total / weights + 0.5, 0.0), 255.0).to(tl.uint8)


@triton.jit
def resample(source, target, jobs, fields: tl.constexpr, cubic: tl.constexpr, block: tl.constexpr):
    """Each program makes `block` pixels of one job. The fields are `JOB`'s."""
    job = jobs + tl.program_id(1) * fields
    window = source + tl.load(job)
    plane_step, row_step, column_step = tl.load(job + 1), tl.load(job + 2), tl.load(job + 3)
    height, width = tl.load(job + 4), tl.load(job + 5)
    wide = tl.load(job + 13).to(tl.int32)
    area = tl.load(job + 12).to(tl.int32) * wide
    if tl.program_id(0) * block < area:
        at = tl.program_id(0) * block + tl.arange(0, block)
        is_wanted = at < area
        column = tl.where(tl.load(job + 10) != 0, wide - 1 - at % wide, at % wide)
        y_centre, y_first, y_stretch, y_taps = _axis(
            at // wide + tl.load(job + 8), height, tl.load(job + 6), cubic
        )
        x_centre, x_first, x_stretch, x_taps = _axis(
            column + tl.load(job + 9), width, tl.load(job + 7), cubic
        )
        red, green = tl.zeros([block], tl.float32), tl.zeros([block], tl.float32)
        blue, weights = tl.zeros([block], tl.float32), tl.zeros([block], tl.float32)
        down = y_taps * 0
        while down < y_taps:
            y = y_first + down
            y_weight = _weight((y.to(tl.float32) + 0.5 - y_centre) / y_stretch, cubic)
            across = x_taps * 0
            while across < x_taps:
                x = x_first + across
                is_inside = is_wanted & (y < height) & (x < width)
                weight = y_weight * _weight((x.to(tl.float32) + 0.5 - x_centre) / x_stretch, cubic)
                weight = tl.where(is_inside, weight, 0.0)
                pixel = window + y * row_step + x * column_step
                red += weight * tl.load(pixel, is_inside, 0).to(tl.float32)
                green += weight * tl.load(pixel + plane_step, is_inside, 0).to(tl.float32)
                blue += weight * tl.load(pixel + 2 * plane_step, is_inside, 0).to(tl.float32)
                weights += weight
                across += 1
            down += 1
        weights = tl.where(is_wanted, weights, 1.0)
        place = target + tl.load(job + 11) + at
        tl.store(place, _level(red, weights), is_wanted)
        tl.store(place + area, _level(green, weights), is_wanted)
        tl.store(place + 2 * area, _level(blue, weights), is_wanted)
