"""s3stream cache info|warm|clear"""

from __future__ import annotations

import contextlib
import json
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import click

from s3stream.cache import Cache, upkeep
from s3stream.cache.dataset_cache import safe_disk
from s3stream.cache.folder import Folder
from s3stream.cache.options import budget, folder, in_words
from s3stream.cli.s3_flags import s3_flags
from s3stream.errors import BadSampleError, UsageError, printable
from s3stream.index.build import some_of
from s3stream.store import S3Options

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
            report[name] = tier.path, upkeep.usage(tier), upkeep.datasets(tier)
    if as_json:
        tiers = {
            name: {"path": str(path), **usage._asdict(), "datasets": [each._asdict() for each in datasets]}
            for name, (path, usage, datasets) in report.items()
        }
        click.echo(json.dumps(tiers, indent=2))
        return
    for name, (path, usage, datasets) in report.items():
        held = f"{usage.entries:,} entries, {in_words(usage.bytes)}" if usage.entries else "empty"
        limit = f", of a budget of {in_words(usage.budget)}" if usage.budget else ""
        lines = [f"{name}: {held}{limit} ({path})", *(line for each in datasets for line in _describe(each))]
        click.echo("\n".join(map(printable, lines)))


@cache.command()
@_DIR
def clear(home: str | None) -> None:
    """Delete all entries, and nothing else. Running jobs carry on, and fill the cache again."""
    for name, tier in _tiers(home).items():
        with _translating(tier):
            gone = upkeep.clear(tier)
        said = f"deleted {gone.entries:,} entries, {in_words(gone.bytes)}" if gone.entries else "was empty"
        click.echo(printable(f"{name}: {said} ({tier.path})"))
    upkeep.free_unused_ram()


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

    It keeps the objects' bytes, which serve every dataset. With --short-side it keeps pixels instead,
    which serve a dataset with the same short_side, mode and exif_transpose.
    """
    dir = folder(home)
    room = safe_disk(dir) if disk is None else budget(disk, "--disk")
    if not room:
        raise UsageError(
            printable(f"There is no room to warm a cache in {dir}. Give another --dir or --disk.")
        )
    from s3stream.dataset import S3ImageDataset  # Here, since it imports torch.

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        with S3ImageDataset(
            index,
            mode=None if mode == "None" else mode,
            exif_transpose=exif_transpose,
            short_side=short_side,
            cache=Cache(disk=room, dir=dir, store="pixels" if short_side else "bytes"),
            s3=s3,
        ) as dataset:
            warmed = dataset.warm(workers=workers)
            with _translating(Folder.on_disk(dir)):
                held = upkeep.usage(Folder.on_disk(dir)).bytes
    click.echo(
        f"{warmed.added + warmed.already_there:,} of {len(dataset):,} objects are cached: "
        f"{warmed.added:,} added, {warmed.already_there:,} already there. "
        f"The cache takes {in_words(held)} of {in_words(room)}."
    )
    if warmed.left_out:
        click.echo(
            f"{warmed.left_out:,} found no place. Training fetches those from S3; --disk gives more room."
        )
    if warmed.bad:
        raise BadSampleError(
            f"{warmed.bad:,} objects are missing or undecodable: {some_of(dataset.bad_keys())}. "
            "Mend or delete them, and index again."
        )


def _tiers(home: str | None) -> dict[str, Folder]:
    dir: Path = folder(home)
    return {"disk": Folder.on_disk(dir), "ram": Folder.in_ram(dir)}


def _describe(use: upkeep.DatasetUse) -> Iterator[str]:
    when = (
        "in use" if use.is_open else time.strftime("last used %Y-%m-%d %H:%M", time.localtime(use.last_used))
    )
    held = {form: count for form, count in (use.entries or {}).items() if count}
    if held or use.is_open:
        yield f"  {use.source}  {use.objects:,} objects, {when}"
        yield from (f"    {count:,} as {form}" for form, count in held.items())


@contextlib.contextmanager
def _translating(tier: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or "another process does not give up its lock"
        raise UsageError(printable(f"Cannot use the cache in {tier.path}: {cause}. Check --dir.")) from None
