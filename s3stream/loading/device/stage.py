"""Decoding and cropping an `EncodedImages` on the device, and filling the GPU tier on the way."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.dataset.canvas.device import JPEG, PIXELS, Descriptors, EncodedImages
from s3stream.dataset.canvas.views import interleaved, planar
from s3stream.dataset.reader import SampleReader
from s3stream.errors import S3StreamError
from s3stream.images.device_decoder import DeviceDecoder
from s3stream.images.reduction import reduce_images
from s3stream.images.resampling import Jobs, resampler_for
from s3stream.loading.device.copier import DeviceCopier, PendingDeviceCopy
from s3stream.loading.device.gpu_cache import partition_for

Integers = NDArray[np.int64]

MAX_DECODED_BYTES = 256 << 20
"""A batch whose JPEGs decode to more than this is decoded in several parts."""


class DeviceStage(DeviceCopier):
    """Copies a worker's uncropped images to the device, and decodes and crops them there."""

    def __init__(self, device: torch.device, readers: list[SampleReader], decodes_jpegs: bool) -> None:
        super().__init__(device)
        self.resample = resampler_for(self.device)
        self.decoder = DeviceDecoder(self.device) if decodes_jpegs else None
        self.partitions = [partition_for(reader, self.device, decodes_jpegs) for reader in readers]

    def send(self, batch: Any) -> PendingDeviceCopy:
        if not (isinstance(batch, list) and batch and isinstance(encoded := batch[0], EncodedImages)):
            return super().send(batch)
        _, targets, sample_layout = batch
        copied = super().send([encoded.pixels, targets])
        with self.side_stream():
            size = encoded.layout.offsets(len(encoded.descriptors))[-1]
            memory = torch.empty(size, dtype=torch.uint8, device=self.device)
            _DeviceBatchCropper(self, encoded, memory).run(copied.batch[0])
            ready = self.record_event()
            if ready is not None and len(encoded.jpegs):
                ready.synchronize()  # The decoder reads the JPEGs from a slot, which is freed after this.
        batch = sample_layout.assemble_batch(encoded.layout.images(memory), copied.batch[1])
        return PendingDeviceCopy(batch, [memory, *copied.device_tensors[1:]], ready)

    def close(self) -> None:
        super().close()
        self.partitions = []


class _DeviceBatchCropper:
    """Crops one batch on the device, with one call of the resampler for each step and none for each image.

    `positions` are the samples' positions in the batch. `sources` are resampling jobs of which only the
    fields that locate the source image are filled in.
    """

    def __init__(self, stage: DeviceStage, batch: EncodedImages, images: torch.Tensor) -> None:
        self.stage = stage
        self.batch = batch
        self.images = images
        self._partitions = [
            (partition, batch.descriptors["dataset"] == number)
            for number, partition in enumerate(stage.partitions)
            if partition
        ]
        self._is_cached = np.zeros(len(batch.descriptors), bool)

    def run(self, pixels: torch.Tensor) -> None:
        samples = self.batch.descriptors
        for partition, is_own in self._partitions:  # Some rows were cached after the worker looked.
            partition.use_on_current_stream()
            self._is_cached[is_own] = partition.holds(samples[is_own])
        was_cached = self._is_cached.copy()
        self._take_pixels(pixels, np.flatnonzero((samples["kind"] == PIXELS) & ~was_cached))
        self._take_jpegs(np.flatnonzero((samples["kind"] == JPEG) & ~was_cached))
        self._crop_from_cache(was_cached)

    def _take_pixels(self, pixels: torch.Tensor, positions: Integers) -> None:
        samples = self.batch.descriptors[positions]
        sources = interleaved(samples["start"], samples["height"], samples["width"])
        self._cache_or_crop(pixels, sources, positions)

    def _take_jpegs(self, positions: Integers) -> None:
        samples = self.batch.descriptors[positions]
        sizes = 3 * samples["stored_height"] * samples["stored_width"]
        parts = np.cumsum(sizes) // MAX_DECODED_BYTES
        for part in np.unique(parts):
            self._decode(positions[parts == part])

    def _crop_from_cache(self, was_cached: NDArray[np.bool_]) -> None:
        """Crop the images that are in the GPU cache, and publish those that this batch has added."""
        samples = self.batch.descriptors
        for partition, is_own in self._partitions:
            positions = np.flatnonzero(is_own & self._is_cached)
            cached = samples[positions]
            sources = planar(partition.starts[cached["row"]], cached["height"], cached["width"])
            self._crop(partition.memory, sources, positions)
            is_new = is_own & self._is_cached & ~was_cached
            if self.images.is_cuda and is_new.any():
                # Another loader may read the new rows, on a stream of its own.
                self.stage.record_event().synchronize()
            partition.publish(samples[is_new])

    def _decode(self, positions: Integers) -> None:
        assert self.stage.decoder is not None
        samples = self.batch.descriptors[positions]
        edges = np.stack([samples["start"], samples["start"] + samples["length"]], 1).flatten()
        # The JPEGs lie in order of arrival, so the pieces between them are empty or unused.
        planes = self.stage.decoder.decode(self.batch.jpegs.tensor_split(edges.tolist())[1::2])
        heights, widths = samples["stored_height"], samples["stored_width"]
        sizes = 3 * heights * widths
        if len(planes) != sizes.sum():
            raise S3StreamError(
                'The device decoded a JPEG at another size than its header has. Pass decode="cpu".'
            )
        if (samples["reduction"] > 1).any():
            planes, heights, widths = reduce_images(planes, heights, widths, samples["reduction"])
            sizes = 3 * heights * widths
        sources = planar(np.cumsum(sizes) - sizes, heights, widths)
        self._cache_or_crop(planes, _upright(sources, samples["orientation"]), positions)

    def _cache_or_crop(self, memory: torch.Tensor, sources: Jobs, positions: Integers) -> None:
        """Store the images in the GPU cache while it has room, and crop the others into the batch.

        Either way, an image that is not yet at its `short_side` size is first resized to it.
        """
        samples = self.batch.descriptors[positions]
        for partition, is_own in self._partitions:
            own = np.flatnonzero(is_own[positions])
            own = own[partition.reserve(samples[own])]
            starts = partition.starts[samples["row"][own]]
            self._shrink(memory, sources[own], samples[own], partition.memory, starts)
            self._is_cached[positions[own]] = True
        is_left = ~self._is_cached[positions]
        has_other_size = (sources["height"] != samples["height"]) | (sources["width"] != samples["width"])
        is_large = is_left & has_other_size
        self._crop(memory, sources[is_left & ~is_large], positions[is_left & ~is_large])
        if is_large.any():
            large = samples[is_large]
            sizes = 3 * large["height"] * large["width"]
            starts = np.cumsum(sizes) - sizes
            shrunk = memory.new_empty(int(sizes.sum()))
            self._shrink(memory, sources[is_large], large, shrunk, starts)
            self._crop(shrunk, planar(starts, large["height"], large["width"]), positions[is_large])

    def _shrink(
        self,
        memory: torch.Tensor,
        sources: Jobs,
        samples: Descriptors,
        out: torch.Tensor,
        starts: Integers,
    ) -> None:
        jobs = sources.copy()
        jobs["target"] = starts
        jobs["resized_height"] = jobs["target_height"] = samples["height"]
        jobs["resized_width"] = jobs["target_width"] = samples["width"]
        self.stage.resample(memory, out, jobs, False)

    def _crop(self, memory: torch.Tensor, sources: Jobs, positions: Integers) -> None:
        """Write the images' views into the batch."""
        batch = self.batch
        for jobs, is_cubic in batch.layout.jobs(sources, batch.drawn[positions], positions, len(batch.drawn)):
            self.stage.resample(memory, self.images, jobs, is_cubic)


def _upright(stored: Jobs, orientations: Integers) -> Jobs:
    """Return resampling jobs whose strides apply each image's EXIF orientation. No pixel is copied."""
    sources = stored.copy()
    is_sideways = orientations >= 5
    for first, second in (("height", "width"), ("row_stride", "column_stride")):
        sources[first][is_sideways] = stored[second][is_sideways]
        sources[second][is_sideways] = stored[first][is_sideways]
    for side, stride, mirrored in (
        ("height", "row_stride", (3, 4, 7, 8)),
        ("width", "column_stride", (2, 3, 6, 7)),
    ):
        is_mirrored = np.isin(orientations, mirrored)
        sources["start"] += is_mirrored * (sources[side] - 1) * sources[stride]
        sources[stride][is_mirrored] *= -1
    return sources
