"""s3stream cache info|warm|clear"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import click

from s3stream.cache import Cache, maintenance
from s3stream.cache.capacity import is_remote
from s3stream.cache.dataset_cache import SMALLEST_BUDGET, safe_disk
from s3stream.cache.folder import Folder
from s3stream.cache.options import budget, folder, format_size
from s3stream.cli.s3_flags import s3_flags
from s3stream.errors import BadSampleError, UsageError, printable
from s3stream.index import schema
from s3stream.index.building.build import open_index
from s3stream.index.building.summary import abbreviate_list
from s3stream.store import S3Options, StoreFactory

_DIR = click.option(
    "--dir", "home", metavar="DIR", help="As given to Cache. By default, the user's cache folder."
)


@click.group()
def cache() -> None:
    """Show, fill or empty the cache on this machine."""


@cache.command()
@_DIR
@click.option("--json", "as_json", is_flag=True, help="Print the same for programs.")
def info(home: str | None, as_json: bool) -> None:
    """Show what each tier holds, and for which datasets."""
    report = {}
    for name, tier in _tiers(home).items():
        with _translating(tier):
            usage, (datasets, unlisted) = maintenance.usage(tier), maintenance.datasets(tier)
        if as_json:
            described = [
                {**use._asdict(), "forms": [each._asdict() for each in use.forms]} for use in datasets
            ]
            report[name] = {
                "path": str(tier.path),
                **usage._asdict(),
                "datasets": described,
                "unlisted": unlisted,
            }
            continue
        held = f"{usage.entries:,} entries, {format_size(usage.bytes)}" if usage.entries else "empty"
        limit = f", of a budget of {format_size(usage.budget)}" if usage.budget else ""
        lines = [
            f"{name}: {held}{limit} ({tier.path})",
            *(line for use in datasets for line in _describe(use)),
        ]
        if unlisted:
            lines.append(f"  {unlisted:,} are left of datasets being evicted. They serve until they go.")
        click.echo("\n".join(map(printable, lines)))
    if as_json:
        click.echo(json.dumps(report, indent=2))


@cache.command()
@_DIR
def clear(home: str | None) -> None:
    """Delete all entries, and nothing else. Running jobs carry on, and fill the cache again."""
    for name, tier in _tiers(home).items():
        with _translating(tier):
            gone = maintenance.clear(tier)
        said = f"deleted {gone.entries:,} entries, {format_size(gone.bytes)}" if gone.entries else "was empty"
        click.echo(printable(f"{name}: {said} ({tier.path})"))
    maintenance.free_unused_ram()


@cache.command()
@click.argument("index")
@_DIR
@click.option("--disk", metavar="SIZE", help="The budget, such as 200GB. By default, half of the free room.")
@click.option(
    "--short-side", type=click.IntRange(min=1), metavar="PIXELS", help="Keep pixels, shrunk to this."
)
@click.option(
    "--mode",
    type=click.Choice(["RGB", "L", "RGBA", "None"], case_sensitive=False),
    default="RGB",
    help="As the dataset's. RGB by default.",
)
@click.option("--exif-transpose", is_flag=True, help="As the dataset's.")
@click.option("--workers", type=click.IntRange(min=0), metavar="N", help="Processes. By default, one a core.")
@s3_flags
def warm(
    index: str,
    home: str | None,
    disk: str | None,
    short_side: int | None,
    mode: str,
    exif_transpose: bool,
    workers: int | None,
    s3: S3Options,
) -> None:
    """Fetch INDEX's objects into the disk cache. Run it again to carry on where it stopped.

    It keeps the objects' bytes, which serve every dataset. With --short-side it keeps pixels instead, if
    they fit. Those serve a dataset with the same short_side, mode and exif_transpose.
    """
    dir = folder(home)
    room, tier = _budget_for_warming(dir, disk), Folder.on_disk(dir)
    with _translating(tier), tier.locked():
        pass  # So that an unusable folder is an error, before anything is fetched.
    from s3stream.dataset import S3ImageDataset  # Here, since it imports torch.

    opened = open_index(index, StoreFactory(s3))
    with S3ImageDataset(
        opened,
        target=["label", *schema.pairs_in(opened.table.column_names)],
        mode=None if mode == "None" else mode,
        exif_transpose=exif_transpose,
        short_side=short_side,
        cache=Cache(disk=room, dir=dir),
        s3=s3,
    ) as dataset:
        assert dataset._images.cache is not None
        form = dataset._images.cache.describe()
        with _translating(tier):
            before = maintenance.usage(tier)
            warmed = dataset.warm(workers=workers)
            after = maintenance.usage(tier)
    click.echo(
        f"{warmed.added + warmed.already_there:,} of {len(dataset) * len(dataset._channels):,} objects are "
        f"cached: {warmed.added:,} added, {warmed.already_there:,} already there. "
        f"The cache keeps {form}, and takes {format_size(after.bytes)}."
    )
    if short_side and form.startswith("bytes"):
        click.echo("The pixels would not fit, and bytes save more GETs. --disk gives more room.")
    if (evicted := before.entries + warmed.added - after.entries) > 0:
        click.echo(f"About {evicted:,} older entries made way. `s3stream cache info` shows what is left.")
    if warmed.left_out:
        click.echo(f"{warmed.left_out:,} found no place, and will come from S3. --disk gives more room.")
    if warmed.bad:
        others = " If they are no images, leave out --short-side." * bool(short_side)
        raise BadSampleError(
            f"Missing or undecodable ({warmed.bad:,}): {abbreviate_list(dataset.bad_keys())}.{others} "
            "Index again once the bucket is as it should be."
        )


def _budget_for_warming(dir: Path, disk: str | None) -> int:
    if disk is not None:
        if (given := budget(disk, "--disk")) < SMALLEST_BUDGET:
            raise UsageError(
                f"--disk {printable(disk)} holds nothing. Give a size with its unit, such as 200GB."
            )
        return given
    if is_remote(dir):
        raise UsageError(
            printable(f"{dir} is on no local disk. Give another --dir, or a budget with --disk.")
        )
    if (room := safe_disk(dir)) < SMALLEST_BUDGET:
        raise UsageError(printable(f"The disk of {dir} is full. Give another --dir."))
    return room


def _tiers(home: str | None) -> dict[str, Folder]:
    dir: Path = folder(home)
    return {"disk": Folder.on_disk(dir), "ram": Folder.in_ram(dir)}


def _describe(use: maintenance.DatasetUse) -> Iterator[str]:
    when = (
        "in use" if use.is_open else time.strftime("last used %Y-%m-%d %H:%M", time.localtime(use.last_used))
    )
    held = [each for each in use.forms if each.entries]
    if held or use.is_open:
        yield f"  {use.source}  {use.objects:,} objects, {when}"
        yield from (f"    {each.entries:,} as {each.description}" for each in held)


@contextlib.contextmanager
def _translating(tier: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or "another process does not give up its lock"
        raise UsageError(printable(f"Cannot use the cache in {tier.path}: {cause}. Check --dir.")) from None
