"""`read_batch`, which holds the body of a sample. Every way of reading a dataset comes down to it."""

import contextlib
import io
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from s3stream.dataset.canvas.canvas import Canvas, Geometries, OnGpu, Sample, shape_to_crop
from s3stream.dataset.canvas.device import MAX_GPU_CACHE_SIDE
from s3stream.dataset.decoding import Wanted
from s3stream.dataset.reader import SampleReader
from s3stream.dataset.spec import Decoding, ReadSpec
from s3stream.dataset.substitutes import Substitutes, note_as_read
from s3stream.dataset.targets import following, partners, sizes
from s3stream.dataset.targets.lookup import CROP_OFFSET, ORIGINAL_SIZE
from s3stream.errors import BadSampleError
from s3stream.images import CropGeometry, Pixels, pixels_of
from s3stream.images.jpeg import UndecodedJpeg
from s3stream.images.short_side import decode_to_short_side
from s3stream.stages import stage
from s3stream.transforms.alignment import apply_aligned, apply_plainly
from s3stream.transforms.crop_draws import draw_geometries
from s3stream.transforms.crops import as_pixels
from s3stream.transforms.recipes.moves import NeedsPadding
from s3stream.transforms.recipes.targets import draw_and_move
from s3stream.transforms.views import mark_views

Run = list[Sample]
"""Some samples of a batch that go through the stages together."""


class Seeds(NamedTuple):
    """The seed of each position in a batch, which makes a sample the same whenever it is made."""

    values: NDArray[np.uint64]
    seed_generators: Callable[[int], None]
    """Seeds every global generator. It is called before the user's steps run on a sample."""


def read_batch(
    spec: ReadSpec,
    reader: SampleReader,
    samples: list[Sample],
    canvas: Canvas,
    seeds: Seeds | None = None,
    *,
    applies_on_error: bool = True,
) -> Generator[Run, None, None]:
    """Fill in the image and the target of `samples`, and yield them in runs as they are finished.

    A sample that is skipped keeps its `error`, as does any bad one without `applies_on_error`. Without
    `seeds`, the global generators go on as they are.
    """
    # Only seeded samples can be made as their files arrive, and only our own steps work on several at once.
    is_one_by_one = seeds is None or spec.has_user_steps or not canvas.is_packed
    any_bucket = spec
    keeping_in_step = following.kept_in_step if reader.objects else contextlib.nullcontext
    groups = [[sample] for sample in samples] if is_one_by_one else [samples]
    for together in groups:
        spec = reader.with_bucket(any_bucket, [sample.row for sample in together])
        for arrived in _read_files(spec, reader, together, canvas):
            if applies_on_error:
                _apply_on_error(spec, reader, arrived, canvas)
            run = [sample for sample in arrived if not sample.error]
            if run and seeds and is_one_by_one:
                seeds.seed_generators(seeds.values.item(run[0].position))
            with stage("transform"), keeping_in_step():
                if run:
                    _crop_and_add_targets(spec, reader, run, canvas, None if is_one_by_one else seeds)
                if run and is_one_by_one:
                    _run_user_steps(spec, reader, run[0])
            yield arrived


def _read_files(
    spec: ReadSpec, reader: SampleReader, samples: list[Sample], canvas: Canvas, is_extra: bool = False
) -> Generator[Run, None, None]:
    """Yield runs of samples that have their decoded image and partners, or else an `error`."""
    if reader.partners:
        partners.request(reader, samples)
    for run in _read_images(spec, reader, samples, canvas, is_extra):
        if reader.partners or reader.objects:
            partners.read(spec, reader, run)
        yield run


def _read_images(
    spec: ReadSpec, reader: SampleReader, samples: list[Sample], canvas: Canvas, is_extra: bool
) -> Generator[Run, None, None]:
    on_gpu, others = _find_on_gpu(reader, samples)
    if on_gpu:
        yield on_gpu
    rows = [sample.row for sample in others]
    wanted = _wanted(spec, reader, canvas)
    needs_pil_image = spec.decoding.gives_array and not spec.crops
    with contextlib.closing(reader.images.read(rows, wanted, canvas.allocate, is_extra=is_extra)) as arrivals:
        for arrived in arrivals:
            for number, decoded in arrived:
                sample = others[number]
                if isinstance(decoded, BadSampleError):
                    sample.error = reader.images.explain(sample.row, decoded)
                    continue
                sample.image, sample.full_shape, sample.orientation, _ = decoded
                if needs_pil_image:
                    sample.image = Image.fromarray(sample.image)
            yield [others[number] for number, _ in arrived]


def _find_on_gpu(reader: SampleReader, samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the samples whose image the GPU tier holds, and the others."""
    if reader.gpu_shapes is None:
        return [], samples
    on_gpu, others = [], []
    shapes = reader.gpu_shapes.numpy()[[sample.row for sample in samples]].tolist()
    for sample, shape in zip(samples, shapes, strict=True):
        if shape:
            sample.image = OnGpu(divmod(shape, MAX_GPU_CACHE_SIDE))
            on_gpu.append(sample)
        else:
            others.append(sample)
    return on_gpu, others


def _wanted(spec: ReadSpec, reader: SampleReader, canvas: Canvas) -> Wanted:
    """Return the least that has to be done to an image before its crops are drawn."""
    if canvas.decodes == "whole":
        return Wanted.JPEG
    needs_whole_image = (
        reader.images.caches_pixels or spec.decoding.runs_user_code or spec.decoding.short_side
    )
    if needs_whole_image or not spec.crops:
        return Wanted.IMAGE
    if spec.needs_info:  # Turning a photo upright changes its `info`, so only Pillow can do that.
        return Wanted.IMAGE if spec.decoding.image.exif_transpose else Wanted.JPEG_OR_IMAGE
    if spec.gives_views or canvas.decodes is None:
        return Wanted.PIXELS
    return Wanted.ANY_JPEG if spec.crops[0].reduced_decode else Wanted.JPEG


def _apply_on_error(spec: ReadSpec, reader: SampleReader, run: Run, canvas: Canvas) -> None:
    """The second pass, which replaces bad samples, or leaves them their errors."""
    for sample in run:
        if sample.error:
            _replace_or_skip(spec, reader, sample, canvas)
    note_as_read(reader, (sample.row for sample in run if not sample.error))


def _replace_or_skip(spec: ReadSpec, reader: SampleReader, sample: Sample, canvas: Canvas) -> None:
    substitutes = Substitutes(reader, sample.row)
    while sample.error:
        if (row := substitutes.after(sample.row, sample.error)) is None:
            return
        sample.row, sample.error = row, None
        for _ in _read_files(spec, reader, [sample], canvas, is_extra=True):
            pass
    reader.counters.add("replaced")


def _crop_and_add_targets(
    spec: ReadSpec, reader: SampleReader, run: Run, canvas: Canvas, seeds: Seeds | None
) -> None:
    # A joint recipe moves the targets as it draws, but the crop's offset is known only after that.
    needs_offsets = CROP_OFFSET in reader.targets.measured
    if not needs_offsets:
        _add_targets(reader, run)
    if spec.crops:
        drawn = _draw(spec, reader, run, seeds)
        if needs_offsets:
            sizes.add_crop_offsets(spec, run, drawn)
            _add_targets(reader, run)
        canvas.crop(spec, reader, run, drawn)


def _add_targets(reader: SampleReader, run: Run) -> None:
    for sample in run:
        if ORIGINAL_SIZE in reader.targets.measured:
            sizes.add_original_size(reader, sample)
        sample.target = reader.targets.of(sample.row, sample.partners)


def _draw(spec: ReadSpec, reader: SampleReader, run: Run, seeds: Seeds | None) -> Geometries:
    """Choose each sample's crops from its image's shape: by its seed, or else by the global generators."""
    if not spec.decoding.gives_array:
        for sample in run:
            sample.info = _info_of(sample.image) if spec.needs_info else None
            sample.image = _croppable(reader, sample.image)
    if seeds is None:
        return np.array([_draw_alone(spec, reader, sample) for sample in run], np.int64)
    shapes = np.array([shape_to_crop(spec, sample.image) for sample in run])
    return draw_geometries(spec.crops, seeds.values[[sample.position for sample in run]], shapes)


def _draw_alone(spec: ReadSpec, reader: SampleReader, sample: Sample) -> list[CropGeometry]:
    shape = shape_to_crop(spec, sample.image)
    assert shape is not None
    if spec.is_joint and spec.front and reader.has_geometry:
        geometry, sample.target = draw_and_move(spec.front, shape, sample.target)
        if geometry:
            return [geometry]
    else:
        with contextlib.suppress(NeedsPadding):
            return [crop.draw_geometry(*shape) for crop in spec.crops]
    assert spec.front is not None
    sample.image, sample.info = spec.front.run_real_steps(_decoded(spec.decoding, sample.image), sample.info)
    height, width, _ = sample.image.shape
    return [CropGeometry(0, 0, height, width, height, width)]


def _decoded(decoding: Decoding, image: Pixels | UndecodedJpeg) -> Pixels:
    if not isinstance(image, UndecodedJpeg):
        return image
    if decoding.short_side:
        return decode_to_short_side(image.data, decoding.image, decoding.short_side)[0]
    return decoding.image.pixels(image.data)


def _info_of(image: Image.Image | UndecodedJpeg) -> dict[Any, Any]:
    return dict((Image.open(io.BytesIO(image.data)) if isinstance(image, UndecodedJpeg) else image).info)


def _croppable(reader: SampleReader, image: Any) -> Any:
    if isinstance(image, UndecodedJpeg | OnGpu):
        return image
    return pixels_of(image, reader.counters.warn_once) if isinstance(image, Image.Image) else as_pixels(image)


def _run_user_steps(spec: ReadSpec, reader: SampleReader, sample: Sample) -> None:
    if sample.info:
        sample.image.info = sample.info
    apply = apply_aligned if reader.may_have_geometry and not spec.crops else apply_plainly
    if spec.levels is None:
        result = apply(sample.image, sample.target, spec.transform, spec.target_transform, spec.transforms)
    elif spec.is_joint:
        result = spec.levels(*apply(sample.image, sample.target, None, None, spec.transforms))
    else:
        image, target = apply(sample.image, sample.target, spec.transform, spec.target_transform, None)
        result = spec.levels(image), target
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    sample.image, sample.target = result if is_pair else (None, None)
    if reader.objects:
        reader.objects.check_counts(sample.row, sample.target)
    if is_pair and type(result) is tuple:
        result = mark_views(sample.image), sample.target
    # What `transforms` returns is the item, whatever its form, unless that is to be a dict.
    is_item = spec.transforms is not None and not spec.layout.keys
    sample.item = result if is_item else spec.layout.assemble(*result)
