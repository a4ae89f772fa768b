"""Every kind of file gives the same pixels on every path."""

import contextlib
import io
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from s3stream import S3ImageDataset
from s3stream.errors import DecodeError
from s3stream.images import ImageDecoder
from s3stream.transforms import CenterCrop, RandomResizedCrop
from tests.data import dataset_of, encode, picture

SIZE = (67, 45)


def kinds():
    rgb = picture(size=SIZE)
    translucent = rgb.copy()
    translucent.putalpha(picture(1, SIZE, "L"))
    return {
        **{f"subsampled-{n}": encode(rgb, subsampling=n) for n in range(3)},
        "progressive": encode(rgb, progressive=True),
        "grey": encode(rgb.convert("L")),
        "cmyk": encode(rgb.convert("CMYK")),
        "stored-as-rgb": encode(rgb, keep_rgb=True),
        "junk-between-segments": encode(rgb).replace(b"\xff\xdb", b"junk\xff\xdb", 1),
        "two-frames": encode(rgb, "MPO", save_all=True, append_images=[picture(2, SIZE)]),
        "palette": encode(rgb.convert("P"), "PNG"),
        "alpha": encode(translucent, "PNG"),
        "grey-alpha": encode(translucent.convert("LA"), "PNG"),
        "one-bit": encode(rgb.convert("1"), "PNG"),
        **{name: encode(rgb, name) for name in ("PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF")},
    }


def on_every_path(dataset):
    """Row 0 as a PIL image, through the fused crop, and through the crop that may decode less."""
    dataset.transform = None
    plain = np.atleast_3d(dataset[0][0])
    yield plain
    for reduced in (False, True):
        dataset.transform = CenterCrop(plain.shape[:2], crop_fraction=1, reduced_decode=reduced)
        yield dataset[0][0].permute(1, 2, 0).numpy()


def assert_on_every_path(dataset, expected):
    for pixels in on_every_path(dataset):
        np.testing.assert_array_equal(pixels, np.atleast_3d(expected))


@pytest.mark.parametrize("kind", kinds())
def test_the_format_is_chosen_by_content(s3, kind):
    data = kinds()[kind]
    index = dataset_of(s3, {"c/a.JPEG": data}).index
    for mode in ("RGB", "L", "RGBA"):
        assert_on_every_path(S3ImageDataset(index, mode=mode), Image.open(io.BytesIO(data)).convert(mode))


@pytest.mark.parametrize(
    ("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")]
)
def test_16_bit_grey_is_scaled(s3, format, dtype):
    grey = np.asarray(picture(mode="L"))
    deep = (grey.astype(np.uint16) * 257).astype(dtype)
    data = (
        b"P5 64 48 65535 " + deep.byteswap().tobytes()
        if format == "PPM"
        else encode(Image.fromarray(deep), format)
    )
    dataset = dataset_of(s3, {"c/a.png": data})
    assert_on_every_path(dataset, np.stack([grey] * 3, axis=2))
    np.testing.assert_array_equal(S3ImageDataset(dataset.index, mode=None)[0][0], deep)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation_is_an_option(s3, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(picture(size=SIZE), format, exif=exif)
    dataset = dataset_of(s3, {"c/a.jpg": data})
    assert_on_every_path(dataset, Image.open(io.BytesIO(data)).convert("RGB"))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert_on_every_path(S3ImageDataset(dataset.index, exif_transpose=True), upright)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_does_not_spoil_the_image(s3):
    data = encode(picture(), exif=b"Exif\0\0nonsense, and more of it")
    assert_on_every_path(dataset_of(s3, {"c/a.jpg": data}, exif_transpose=True), Image.open(io.BytesIO(data)))


def test_a_transform_sees_the_files_metadata(s3):
    assert dataset_of(s3, {"c/a.jpg": encode(picture(), dpi=(300, 300))})[0][0].info["dpi"] == (300, 300)


def assert_refused(dataset, cause):
    for transform in (None, CenterCrop(8), CenterCrop(8, reduced_decode=True)):
        dataset.transform = transform
        with pytest.raises(DecodeError, match=f"s3://data/train/c/a.jpg.*{cause}"):
            dataset[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encode(picture())[:-200], "truncated"),
        (encode(picture(), progressive=True)[:-200], "truncated"),
        (encode(picture(), "PNG")[:-200], "truncated"),
        (b"<html>Sign in</html>", "no image format.*<html>"),
        (b"\xff\xd8\xff", "no image format"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_an_error_for_its_key(s3, data, cause):
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    assert_refused(dataset_of(s3, {"c/a.jpg": data}), cause)
    assert before == (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)


def test_too_many_pixels(s3):
    data = encode(picture()).replace(b"\x00\x30\x00\x40", b"\xf0\x00\xf0\x00", 1)
    assert_refused(dataset_of(s3, {"c/a.jpg": data}), "exceeds limit")


def test_the_users_choice_to_load_truncated_files_is_obeyed(s3, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(picture())[:-200]
    assert_on_every_path(dataset_of(s3, {"c/a.jpg": data}), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("orientation", [1, 6])
def test_reduced_decoding_shows_the_same_region(s3, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    dataset = dataset_of(s3, {"c/a.jpg": encode(picture(size=(1003, 701)), exif=exif)}, exif_transpose=True)
    for seed in range(6):
        crops = []
        for reduced in (False, True):
            torch.manual_seed(seed)
            make = CenterCrop if seed == 0 else RandomResizedCrop
            dataset.transform = make(56, reduced_decode=reduced)
            crops.append(dataset[0][0].float())
        # These gradients change by about 4 levels a pixel, and the region is rounded to whole pixels.
        assert 0 < (crops[0] - crops[1]).abs().mean() < 4


@pytest.mark.parametrize(
    "options",
    [
        *({"subsampling": n} for n in range(3)),
        {"restart_marker_blocks": 3},
        {"exif": b"Exif\0\0" + encode(picture(size=(8, 8)))},
    ],
)
def test_the_top_of_a_jpeg_is_decoded_alone_to_the_same_pixels(options):
    data = encode(picture(size=SIZE), **options)
    whole, jpeg = np.asarray(Image.open(io.BytesIO(data))), ImageDecoder().open_jpeg(data)
    for rows in range(1, 46):
        np.testing.assert_array_equal(jpeg.decode_top(rows)[:rows], whole[:rows])
    assert len(jpeg.decode_top(10)) < 20


@pytest.mark.parametrize("progressive", [False, True])
def test_damage_never_gives_the_top_other_pixels_than_pillows(progressive):
    good, chance, compared = encode(picture(size=SIZE), progressive=progressive), random.Random(0), 0
    for _ in range(1000):
        at = chance.randrange(2, len(good))
        data = (
            good[:at] + chance.choice([b"", b"\xff", chance.randbytes(2)]) + good[at + chance.randint(1, 2) :]
        )
        jpeg = ImageDecoder().open_jpeg(data)
        if jpeg and (top := jpeg.decode_top(20)) is not None:
            with contextlib.suppress(DecodeError):  # Pillow also refuses damage that lies below these rows.
                np.testing.assert_array_equal(top[:20], np.asarray(ImageDecoder().image(data))[:20], str(at))
                compared += 1
    assert compared > 50


def test_a_file_that_is_cut_short_below_the_crop_is_still_refused():
    assert ImageDecoder().open_jpeg(encode(picture())[:-20]).decode_top(1) is None
