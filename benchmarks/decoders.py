"""CPU time from a JPEG's bytes to a 224 px crop, for each candidate decoder and resizer, on one thread."""

from __future__ import annotations

import argparse
import ctypes
import ctypes.util
import io
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torchcodec.decoders import decode_jpeg
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as tv
from turbojpeg import TJPF_RGB, CroppingRegion, TurboJPEG

from benchmarks import photos
from s3stream.images import ImageDecoder, resize

SIZE = (224, 224)
Region = tuple[int, int, int, int]
"""Top, left, height and width."""
Candidate = Callable[[bytes, Region], torch.Tensor]


def view(pixels: np.ndarray, region: Region) -> np.ndarray:
    top, left, height, width = region
    return pixels[top : top + height, left : left + width]


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


def by_torch(pixels: np.ndarray) -> torch.Tensor:
    return as_tensor(resize(pixels, SIZE, "bilinear"))


def pillow(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB")


def opencv(data: bytes) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def pillow_box(data: bytes, region: Region) -> torch.Tensor:
    top, left, height, width = region
    box = (left, top, left + width, top + height)
    return as_tensor(np.asarray(ImageDecoder().image(data).resize(SIZE, Image.Resampling.BILINEAR, box)))


def torchcodec(data: bytes, region: Region) -> torch.Tensor:
    crop = tv.crop(decode_jpeg(data), *region)
    return as_tensor(
        interpolate(crop[None], SIZE, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
    )


def ours(data: bytes, region: Region) -> torch.Tensor:
    jpeg = ImageDecoder().open_jpeg(data)
    pixels = jpeg.decode_top(region[0] + region[2]) if jpeg else None
    return by_torch(view(ImageDecoder().pixels(data) if pixels is None else pixels, region))


CANDIDATES: dict[str, Candidate] = {
    "Pillow, torchvision's crop": lambda d, r: tv.pil_to_tensor(tv.resized_crop(pillow(d), *r, SIZE)),
    "Pillow, its `box=` resize": pillow_box,
    "Pillow, torch's resize": lambda d, r: by_torch(view(np.asarray(ImageDecoder().image(d)), r)),
    "OpenCV, its area resize": lambda d, r: as_tensor(
        cv2.resize(view(opencv(d), r), SIZE, interpolation=cv2.INTER_AREA)
    ),
    "OpenCV, torch's resize": lambda d, r: by_torch(view(opencv(d), r)),
    "TorchCodec, torch's resize": torchcodec,
    "simplejpeg, torch's resize": lambda d, r: by_torch(view(simplejpeg.decode_jpeg(d), r)),
    "simplejpeg down to the crop's last row (ours)": ours,
}


def turbo_candidates(library: str) -> dict[str, Candidate]:
    """These need libturbojpeg 3, which PyTurboJPEG's wheel does not bring."""
    wrapper, turbo = TurboJPEG(library), ctypes.CDLL(library)
    turbo.tj3Init.restype = ctypes.c_void_p
    handle = ctypes.c_void_p(turbo.tj3Init(1))

    def transcoded(data: bytes, region: Region) -> torch.Tensor:
        top, left, height, width = region
        down, across = top % 16, left % 16
        part = wrapper.crop(data, left - across, top - down, width + across, height + down, copynone=True)
        return by_torch(view(wrapper.decode(part, TJPF_RGB), (down, across, height, width)))

    def partial(data: bytes, region: Region) -> torch.Tensor:
        # PyTurboJPEG does not expose the library's partial decode, so it is called directly.
        top, left, height, width = region
        across, length = left % 16, ctypes.c_size_t(len(data))
        pixels = np.empty((height, width + across, 3), np.uint8)
        failed = (
            turbo.tj3DecompressHeader(handle, data, length)
            or turbo.tj3SetCroppingRegion(handle, CroppingRegion(left - across, top, width + across, height))
            or turbo.tj3Decompress8(handle, data, length, ctypes.c_void_p(pixels.ctypes.data), 0, TJPF_RGB)
        )
        assert not failed
        return by_torch(pixels[:, across:])

    return {
        "PyTurboJPEG, torch's resize": lambda d, r: by_torch(view(wrapper.decode(d, TJPF_RGB), r)),
        "PyTurboJPEG's lossless crop first": transcoded,
        "libturbojpeg's partial decode": partial,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs, in place of generated ones")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument(
        "--turbojpeg", default=ctypes.util.find_library("turbojpeg"), help="the library's path"
    )
    arguments = parser.parse_args()
    candidates = CANDIDATES | (turbo_candidates(arguments.turbojpeg) if arguments.turbojpeg else {})
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    torch.manual_seed(0)
    cases = [
        (data, RandomResizedCrop.get_params(pillow(data), [0.08, 1], [3 / 4, 4 / 3]))
        for data in photos.load(arguments.images, 200)
    ]
    baseline = next(iter(candidates))
    expected = [candidates[baseline](*case).float() for case in cases]
    seconds = defaultdict(list)
    for _ in range(arguments.repeats):
        for name, candidate in candidates.items():
            started = time.process_time()
            for case in cases:
                candidate(*case)
            seconds[name].append((time.process_time() - started) / len(cases))
    print("| Decoder, resize | CPU/image | Speed | Mean difference, of 255 |\n|---|--:|--:|--:|")
    for name, candidate in candidates.items():
        gap = np.mean(
            [(candidate(*case) - want).abs().mean() for case, want in zip(cases, expected, strict=True)]
        )
        cost = median(seconds[name])
        print(f"| {name} | {cost * 1000:.2f} ms | {median(seconds[baseline]) / cost:.2f}× | {gap:.2f} |")


if __name__ == "__main__":
    main()
