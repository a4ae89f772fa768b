"""Decodes batches of JPEGs with TorchCodec, which uses nvJPEG on a GPU."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

from s3stream import internals
from s3stream.errors import UsageError, printable
from s3stream.images.decoding import ImageDecoder

log = logging.getLogger("s3stream")


def import_decode_jpeg() -> Callable[..., Any]:
    """Return TorchCodec's `decode_jpeg`. Raise `UsageError` if TorchCodec is not installed."""
    try:
        from torchcodec.decoders import decode_jpeg
    except ImportError:
        raise UsageError(
            "Decoding on the device needs the `gpu` extra, which needs Python 3.11 and torch 2.11 or later. "
            "In s3stream's folder, run: pip install '.[gpu]'"
        ) from None
    return decode_jpeg  # type: ignore[no-any-return]


class DeviceDecoder:
    """Decodes JPEGs on a device, and falls back to the CPU for a file that the device refuses.

    TorchCodec runs on the current stream, waits for it, and uses the GPU's hardware decoder if it has one.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._decode_jpeg = device, import_decode_jpeg()
        self._total = self._refused = 0
        self._has_warned = False
        self._check_decoder()

    def decode(self, jpegs: Sequence[torch.Tensor], shrinks: Mapping[int, int]) -> torch.Tensor:
        """Decode JPEGs, and return the CHW images joined into one flat tensor.

        The JPEGs must have no EXIF data, because TorchCodec always applies the orientation. `shrinks` maps
        positions in `jpegs` to factors by which those images are reduced, as the CPU's decoder would do.
        """
        self._total += len(jpegs)
        images = self._decode_batch(list(jpegs))
        for position, shrink in shrinks.items():
            images[position] = avg_pool2d(images[position].float(), shrink, ceil_mode=True).round_().byte()
        planes: torch.Tensor = internals.flatten_tensors(images)
        return planes

    def _decode_batch(self, jpegs: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return list(self._decode_jpeg(jpegs, mode="RGB", device=self._device))
        except RuntimeError as error:
            if "out of memory" in str(error):  # TorchCodec has no exception class for this.
                raise
            cause = str(error)
        if len(jpegs) > 1:  # One bad file fails the whole call, so bisect the batch to find it.
            middle = len(jpegs) // 2
            return self._decode_batch(jpegs[:middle]) + self._decode_batch(jpegs[middle:])
        self._count_refusal(cause)
        pixels = ImageDecoder().pixels(jpegs[0].numpy().tobytes())
        return [torch.from_numpy(pixels).to(self._device).permute(2, 0, 1)]

    def _count_refusal(self, cause: str) -> None:
        self._check_decoder()
        self._refused += 1
        if self._refused > 10 + self._total // 100 and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The device has refused {self._refused} of {self._total} JPEGs ({printable(cause[:300])}). "
                "One CPU core decodes those files instead, so decode='cpu' may be faster."
            )

    def _check_decoder(self) -> None:
        """Raise `UsageError` if the device cannot decode a small test JPEG."""
        Image.new("RGB", (64, 64)).save(trial := io.BytesIO(), "JPEG")
        try:
            self._decode_jpeg(trial.getvalue(), device=self._device)
        except RuntimeError as error:
            raise UsageError(
                f"TorchCodec cannot decode on {self._device} ({printable(str(error)[:300])}). Install its "
                'build for the CUDA version of torch, or pass decode="cpu".'
            ) from None
