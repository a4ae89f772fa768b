"""Tests that the fast ways to resize and to read cached pixels give exactly what the plain ways give."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from s3stream.images import resize, resize_into, serialization

NOISE = np.random.default_rng(0).integers(0, 256, (420, 450, 4), np.uint8)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(224, 224), (161, 203), (32, 24)])
def test_resize_into_gives_exactly_torchs_values(interpolation, size):
    rng = random.Random(0)
    shapes = [(1, 1), (1, 300), (300, 1), (2, 3), size, (size[0], 99), (99, size[1]), (420, 450)]
    shapes += [(rng.randint(1, 420), rng.randint(1, 450)) for _ in range(16)]
    for height, width in shapes:
        pixels = NOISE[:height, :width, :3]
        pixels = rng.choice([pixels, pixels.copy(), pixels[::-1, ::-1]])
        pixels.flags.writeable = False
        batch = torch.from_numpy(pixels.copy())[None].permute(0, 3, 1, 2)
        expected = interpolate(batch, size, mode=interpolation, antialias=True)[0]
        for flip in (False, True):
            out = np.empty((3, *size), np.uint8)
            resize_into(pixels, out, interpolation, flip)
            assert np.array_equal(out, expected.flip(2) if flip else expected), (height, width, flip)


@pytest.mark.parametrize(("channels", "interpolation"), [(1, "bilinear"), (4, "bicubic"), (3, "lanczos")])
def test_resize_into_matches_resize_for_other_channels_and_filters(channels, interpolation):
    pixels, out = NOISE[:90, :70, :channels], np.empty((channels, 170, 180), np.uint8)
    resize_into(pixels, out, interpolation, flip=True)
    assert np.array_equal(out.transpose(1, 2, 0)[:, ::-1], resize(pixels, (170, 180), interpolation))


def test_pixels_in_locates_an_rgb_array_in_a_cache_entry():
    pixels = NOISE[:5, :117, :3]
    body = memoryview(serialization.pack(pixels))
    offset, height, width = serialization.pixels_in(body)
    assert (height, width, body[offset:]) == (5, 117, pixels.tobytes())


def test_pixels_in_finds_nothing_in_other_cache_entries():
    rgb = NOISE[:5, :7, :3]
    for value in [NOISE[:5, :7], rgb[0], rgb[None], rgb.astype(np.int8), torch.tensor(rgb), (rgb,), None]:
        assert serialization.pixels_in(memoryview(serialization.pack(value))) is None


def test_a_mirrored_image_of_one_row_can_be_resized():
    row = np.arange(90, dtype=np.uint8).reshape(1, 30, 3)
    assert np.array_equal(resize(row[::-1], (4, 4), "bilinear"), resize(row, (4, 4), "bilinear"))
