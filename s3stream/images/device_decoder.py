"""Batches of JPEGs through TorchCodec, which on a GPU is nvJPEG.

It works on the current stream, returns once that is done, and uses the hardware decoder if there is one.
"""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

from s3stream.errors import UsageError, printable
from s3stream.images.decoding import ImageDecoder

log = logging.getLogger("s3stream")


def library() -> Callable[..., Any]:
    try:
        from torchcodec.decoders import decode_jpeg
    except ImportError:
        raise UsageError(
            "Decoding on the device needs the `gpu` extra, which needs Python 3.11 and torch 2.11 or later. "
            "In s3stream's folder, run: pip install '.[gpu]'"
        ) from None
    return decode_jpeg  # type: ignore[no-any-return]


class DeviceDecoder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._decode = device, library()
        self._given = self._refused = 0
        self._has_warned = False
        self._try_out()

    def planes(self, jpegs: Sequence[torch.Tensor], shrinks: Mapping[int, int]) -> torch.Tensor:
        """Each image's three planes, end to end. The JPEGs must have no EXIF data, which it would obey.

        `shrinks` has, by their numbers, those to reduce as the CPU's decoder would.
        """
        self._given += len(jpegs)
        images = self._decoded(list(jpegs))
        for number, shrink in shrinks.items():
            images[number] = avg_pool2d(images[number].float(), shrink, ceil_mode=True).round_().byte()
        # Unlike `cat` of flattened views, it makes no Python call for each image.
        planes: torch.Tensor = torch._utils._flatten_dense_tensors(images)  # type: ignore[no-untyped-call]
        return planes

    def _decoded(self, jpegs: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return list(self._decode(jpegs, mode="RGB", device=self._device))
        except RuntimeError as error:
            if "out of memory" in str(error):  # It comes as a plain RuntimeError.
                raise
            cause = str(error)
        if len(jpegs) > 1:  # One file fails the whole call, so halve it until that one is alone.
            return self._decoded(jpegs[: len(jpegs) // 2]) + self._decoded(jpegs[len(jpegs) // 2 :])
        self._note_refusal(cause)
        pixels = ImageDecoder().pixels(jpegs[0].numpy().tobytes())
        return [torch.from_numpy(pixels).to(self._device).permute(2, 0, 1)]

    def _note_refusal(self, cause: str) -> None:
        self._try_out()
        self._refused += 1
        if self._refused > 10 + self._given // 100 and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The device has refused %d of %d JPEGs (%s). One core decodes those, so decode='cpu' may be "
                "faster.",
                *(self._refused, self._given, printable(cause[:300])),
            )

    def _try_out(self) -> None:
        """Where the decoder itself is at fault, every file would be refused, and all would go to one core."""
        Image.new("RGB", (64, 64)).save(trial := io.BytesIO(), "JPEG")
        try:
            self._decode(trial.getvalue(), device=self._device)
        except RuntimeError as error:
            raise UsageError(
                f"TorchCodec cannot decode on {self._device} ({printable(str(error)[:300])}). Install its "
                "build for "
                'torch\'s CUDA version, or pass decode="cpu".'
            ) from None
