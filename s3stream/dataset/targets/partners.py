"""The stage that reads what goes with each image, such as its mask, and checks that the two fit."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from s3stream.dataset.canvas.canvas import Sample, shape_to_crop
from s3stream.dataset.reader import SampleReader
from s3stream.dataset.spec import ReadSpec
from s3stream.dataset.targets.layout import IMAGE
from s3stream.dataset.targets.lists import with_sample_lists
from s3stream.dataset.targets.lookup import OBJECTS, TargetLookup
from s3stream.dataset.targets.objects import CROP_WITHOUT_BOXES, can_mark_keypoints
from s3stream.errors import BadSampleError, UsageError, printable
from s3stream.images.short_side import possible_shapes, shape_at_short_side, shrink_partner
from s3stream.index import Index, schema
from s3stream.index.object_columns import KEYPOINTS, has_objects
from s3stream.transforms.crops import Crop
from s3stream.transforms.multi_crop import MultiCrop
from s3stream.transforms.partners import Misfit, mark_partner, misfit

_CROP_WITHOUT_PARTNER = (
    "The crop in `transform` would move the image and not its partner. Crop both in `transforms`."
)


def request(reader: SampleReader, samples: list[Sample]) -> None:
    """Start fetching the partners that no batch has named, so that they arrive together with their images."""
    for column in reader.partners.values():
        files = column.open_reader()
        rows = [
            row for row in column.rows.present([sample.row for sample in samples]) if not files.expects(row)
        ]
        if rows:
            reader.plan(rows)
            files.prefetch(rows)


def read(spec: ReadSpec, reader: SampleReader, run: list[Sample]) -> None:
    """Give each sample its partners and its objects, or else an `error`."""
    for sample in run:
        sample.partners = dict.fromkeys(reader.partners)
    for name, column in reader.partners.items():
        present = set(column.rows.present([sample.row for sample in run]))
        samples = [sample for sample in run if sample.row in present]
        for arrived in column.read([sample.row for sample in samples]):
            for number, decoded in arrived:
                sample = samples[number]
                if isinstance(decoded, BadSampleError):
                    sample.error = sample.error or column.explain(sample.row, decoded)
                elif column.decoding.gives_text:
                    sample.partners[name] = with_sample_lists(decoded.value)
                else:
                    sample.partners[name] = decoded.value
    if not reader.may_have_geometry:
        return
    for sample in run:
        if sample.error:
            continue
        if spec.crops and not spec.is_joint:
            _refuse_partner_in_crop(spec, sample)
        else:
            _fit_partners(spec, reader, sample)
        if reader.objects:
            _add_objects(reader, sample)


def refuse_lone_crop(spec: ReadSpec, reader: SampleReader, transform: object) -> None:
    """Raise if `transform` is one of our crops, or begins with a `BucketCrop`, beside masks or boxes."""
    is_crop = isinstance(transform, Crop | MultiCrop) or spec.buckets is not None
    if is_crop and reader.has_geometry:
        raise UsageError(CROP_WITHOUT_BOXES if reader.objects else _CROP_WITHOUT_PARTNER)


def check_decoder_names(index: Index, decoders: Mapping[str, object]) -> None:
    names = [IMAGE, *schema.pair_names(index.table.column_names)]
    if unknown := [name for name in decoders if name not in names]:
        problem = f"decoder has an entry for {unknown[0]!r}, which the index lacks."
        raise UsageError(printable(f"{problem} Its files are: {', '.join(names)}."))


def usage_warning(index: Index, targets: TargetLookup, transforms: object) -> str | None:
    """Return a warning if the arguments seem to leave out the boxes or the partner by mistake."""
    has_keypoints = targets.has_objects and KEYPOINTS in index.table.column_names
    if has_keypoints and transforms and not can_mark_keypoints():
        return (
            "torchvision's transforms move keypoints only from its version 0.23 on. Upgrade it to use them."
        )
    if targets.names != ["label"]:
        return None
    if has_objects(index.table.column_names):
        return 'This index has boxes, and no labels for whole images. Pass target="objects", or target=None.'
    if transforms and (pairs := schema.pair_names(index.table.column_names)):
        return f"`transforms` gets the label, not the partner. For that, pass target={pairs[0]!r}."
    return None


def _refuse_partner_in_crop(spec: ReadSpec, sample: Sample) -> None:
    """Raise if a partner is an image, or an array of the shape that its image has or had."""
    short_side = spec.decoding.short_side
    shape = shape_to_crop(spec, sample.image)
    for name, partner in sample.partners.items():
        shapes = list(possible_shapes(partner))
        if short_side:
            shapes += [shape_at_short_side(*each, short_side) for each in shapes if min(each)]
        if isinstance(partner, Image.Image) or shape in shapes:
            raise UsageError(printable(f"{_CROP_WITHOUT_PARTNER} The partner is {name!r}."))


def _fit_partners(spec: ReadSpec, reader: SampleReader, sample: Sample) -> None:
    """Shrink the partners that have their image's shape, and report those that do not line up."""
    short_side = spec.decoding.short_side
    for name, column in reader.partners.items():
        partner: Any = sample.partners[name]
        if short_side and column.decoding.decoder:  # An image file was shrunk when it was decoded.
            _report(reader, sample, misfit(sample.full_shape, name, partner, shrinks=True))
            partner = shrink_partner(partner, short_side, sample.full_shape)
        _report(reader, sample, misfit(shape_to_crop(spec, sample.image), name, partner))
        sample.partners[name] = mark_partner(name, partner)


def _report(reader: SampleReader, sample: Sample, found: Misfit | None) -> None:
    if found is None:
        return
    message = printable(f"{reader.images.rows.url(sample.row)} {found.problem}")
    if found.is_error:
        raise UsageError(message)
    reader.counters.warn_once("misfit", message)


def _add_objects(reader: SampleReader, sample: Sample) -> None:
    assert reader.objects is not None and sample.full_shape is not None
    try:
        sample.partners[OBJECTS] = reader.objects.of(
            sample.row, sample.image, sample.full_shape, sample.orientation
        )
    except BadSampleError as error:
        sample.error = error
