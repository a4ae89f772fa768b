"""s3stream doctor"""

from __future__ import annotations

import dataclasses
import json
import textwrap

import click

from s3stream.cache.options import folder, format_size
from s3stream.cli.display import aligned, in_dollars
from s3stream.cli.s3_flags import s3_flags
from s3stream.errors import S3StreamError, printable
from s3stream.index.building.build import open_index
from s3stream.index.statistics import DOLLARS_PER_GET
from s3stream.profiling.doctor.checkup import Checkup, Findings, failed_step
from s3stream.profiling.doctor.figures import Figures
from s3stream.profiling.doctor.settings import as_code
from s3stream.profiling.doctor.verdict import Verdict
from s3stream.store import S3Options, StoreFactory

_STAGES = {
    "network": "the network",
    "decode": "decoding",
    "disk": "the cache's disk",
    "copy": "the copy to the GPU",
}


@click.command()
@click.argument("index")
@click.option(
    "--batch-size",
    type=click.IntRange(1, 1 << 16),
    default=64,
    metavar="N",
    help="Of each GPU. 64 by default.",
)
@click.option(
    "--crop",
    type=click.IntRange(1, 8192),
    metavar="PIXELS",
    help="The side of the model's input. By default 224, or less for smaller images.",
)
@click.option("--dir", "home", metavar="DIR", help="For the disk cache. By default, the user's cache folder.")
@click.option("--json", "as_json", is_flag=True, help="Print the same for programs.")
@s3_flags
def doctor(
    index: str, batch_size: int, crop: int | None, home: str | None, as_json: bool, s3: S3Options
) -> None:
    """Measure this machine on INDEX's objects, name the limit, and recommend settings.

    It takes under a minute, says how many GETs it will make, and only reads from the bucket. INDEX may
    also be a prefix that ends in a slash, which is listed first.
    """
    try:
        cache_dir = folder(home)
        checkup = Checkup(open_index(index, StoreFactory(s3)), s3)
        click.echo(
            f"Measuring for up to a minute, with at most {checkup.most_gets:,} GETs "
            f"({format_size(checkup.most_bytes)}).",
            err=as_json,
        )
        findings = checkup.run(batch_size, crop, cache_dir)
    except S3StreamError as error:
        if as_json:
            click.echo(json.dumps({"failed_step": failed_step(error), "error": str(error)}, indent=2))
        raise type(error)(f"Failed step: {failed_step(error)}. {error}") from None
    code = as_code(findings.settings, findings.figures, index, s3, home and str(cache_dir))
    if as_json:
        parts = dataclasses.asdict(findings)
        report = {"limit": findings.verdict.drop_in.limit, **parts.pop("verdict"), "code": code, **parts}
        click.echo(json.dumps({**report, "most_gets": checkup.most_gets}, indent=2))
    else:
        click.echo("\n".join(map(printable, _report(findings, code))))


def _report(findings: Findings, code: str) -> list[str]:
    verdict = findings.verdict
    first, later = verdict.first_epoch, verdict.later_epochs
    tuned = _STAGES[first.limit]
    if later.limit != first.limit:
        tuned += f" in the first epoch, and {_STAGES[later.limit]} after that"
    limits = f"The limit is {_STAGES[verdict.drop_in.limit]}{_because(findings)}."
    limits += f" With the settings below it is {'still ' * (first.limit == verdict.drop_in.limit)}{tuned}."
    ending = (
        f"Expect about {_rate(first.expected)} images/s in the first epoch and {_rate(later.expected)} after "
        f"that, from {findings.settings.workers} workers, before the model takes its share of the cores."
    )
    if first.requests:
        ending += (
            f" The first epoch makes {first.requests:,} GETs ({in_dollars(first.requests * DOLLARS_PER_GET)} "
            f"on AWS), and each later one {later.requests:,}."
        )
    return [
        *("", "Measured", *_measured(findings.figures)),
        *("", *_stages(verdict, findings.trial is not None), "", *_wrapped(limits)),
        *(line for note in verdict.notes for line in _wrapped(note, "- ")),
        *("", *code.split("\n"), "", *_wrapped(ending)),
    ]


def _measured(figures: Figures) -> list[str]:
    data, network, images, host = figures.data, figures.network, figures.decoding, figures.host
    usual = f", usually {images.width}x{images.height}" if images else ""
    topics = {
        "data": [
            f"{data.rows:,} objects, {format_size(data.bytes)}; {format_size(int(data.mean_bytes))} each{usual}"
        ],
        "first byte": [", ".join(f"{name} {_ms(seconds)}" for name, seconds in network.first_byte.items())],
        "one process": [
            f"{level.concurrency:3} in flight: {_rate(level.objects_per_second):>6} objects/s, "
            f"{format_size(int(level.objects_per_second * data.mean_bytes))}/s"
            for level in network.levels
        ],
        "region": [
            f"the bucket's is {network.bucket_region}, this machine's {network.own_region or 'unknown'}"
            if network.bucket_region
            else "the store tells none"
        ],
        "one core": [
            f"{_ms(images.pillow)} an image with Pillow, to a {images.crop} px crop; {_ms(images.fused)} "
            "with our crop",
            f"{_ms(images.shrunk)} with short_side={images.short_side}; {_ms(images.from_pixels)} from "
            "cached pixels",
        ]
        if images
        else [],
        "Pillow": [
            f"{host.pillow}, {'' if host.is_simd else 'not '}SIMD, with{'' if host.has_turbo else 'out'} "
            "libjpeg-turbo"
        ],
        "cores": [f"{host.cores} usable"],
        "memory": [
            f"{format_size(host.free_memory)} free; "
            + (
                "there is no /dev/shm"
                if host.free_shm is None
                else f"/dev/shm has {format_size(host.free_shm)} free"
            )
        ],
        "cache disk": [
            f"writes {format_size(int(host.disk.write_speed))}/s, reads {format_size(int(host.disk.read_speed))}/s "
            f"({host.cache_dir})"
            if host.disk
            else "none"
        ],
        "GPU": [
            f"{host.gpu.name}: {format_size(int(host.gpu.pageable_speed))}/s, pinned "
            f"{format_size(int(host.gpu.pinned_speed))}/s"
            if host.gpu
            else "none"
        ],
    }
    return [line for topic, lines in topics.items() for line in aligned(topic, lines, width=12)]


def _stages(verdict: Verdict, was_tried: bool) -> list[str]:
    ways = verdict.drop_in, verdict.first_epoch, verdict.later_epochs
    lines = [
        f"{'Images/s that each allows':27}{'as a drop-in':>14}{'tuned, epoch 1':>17}{'tuned, later':>17}"
    ]
    for stage, name in _STAGES.items():
        if any(stage in way.stages for way in ways):
            cells = [
                "* " * (stage == way.limit) + _rate(way.stages[stage]) if stage in way.stages else "-"
                for way in ways
            ]
            lines.append(f"  {name.removeprefix('the '):22}" + "".join(f"{cell:>17}" for cell in cells))
    if was_tried:
        lines.append(
            f"  {'all together':22}{'-':>17}" + "".join(f"{_rate(way.expected):>17}" for way in ways[1:])
        )
    return lines


def _because(findings: Findings) -> str:
    figures, limit = findings.figures, findings.verdict.drop_in.limit
    if (
        limit == "network"
        and (most := findings.verdict.drop_in.stages[limit]) == findings.verdict.first_epoch.stages[limit]
    ):
        return f": it carries no more than {format_size(int(most * figures.data.mean_bytes))}/s"
    if limit == "network":
        return f": a batch waits {_ms(figures.network.slowest_get)} for its slowest GET"
    if limit == "decode" and (images := figures.decoding):
        return f": {_ms(images.pillow)} for an image of {images.width * images.height / 1e6:.2g} megapixels"
    return ""


def _wrapped(text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        100,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_on_hyphens=False,
        break_long_words=False,
    )


def _rate(rate: float) -> str:
    """No more digits than it is worth."""
    return f"{float(f'{rate:.2g}'):,.0f}" if rate >= 10 else f"{rate:.2g}"


def _ms(seconds: float) -> str:
    return f"{_rate(1000 * seconds)} ms"
