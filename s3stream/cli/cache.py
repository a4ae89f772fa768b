"""The commands `s3stream cache info`, `s3stream cache warm` and `s3stream cache clear`."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import click

from s3stream.cache import Cache, maintenance
from s3stream.cache.capacity import is_remote
from s3stream.cache.dataset_cache import SMALLEST_BUDGET, default_disk_budget
from s3stream.cache.folder import CacheTierFolder
from s3stream.cache.options import format_size, parse_budget, resolve_dir
from s3stream.cli.s3_flags import s3_flags
from s3stream.errors import BadSampleError, UsageError, printable
from s3stream.index import schema
from s3stream.index.files import cached_files
from s3stream.indexing.build import open_index
from s3stream.indexing.summary import abbreviate_list
from s3stream.store import S3Options, StoreFactory

_DIR = click.option("--dir", metavar="DIR", help="The disk cache's folder. By default, your cache folder.")


@click.group()
def cache() -> None:
    """Show, fill or empty the cache on this machine."""


@cache.command()
@_DIR
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def info(dir: str | None, as_json: bool) -> None:
    """Show what each tier holds and for which datasets, and the size of the indexes' copies."""
    report = {}
    for name, tier in _tiers(dir).items():
        with _as_usage_error(tier):
            usage, (datasets, unlisted) = maintenance.usage(tier), maintenance.datasets(tier)
        if as_json:
            items = [
                {**item._asdict(), "forms": [form._asdict() for form in item.forms]} for item in datasets
            ]
            report[name] = {
                "path": str(tier.path),
                **usage._asdict(),
                "datasets": items,
                "unlisted": unlisted,
            }
            continue
        content = f"{usage.entries:,} entries, {format_size(usage.bytes)}" if usage.entries else "empty"
        limit = f", of a budget of {format_size(usage.budget)}" if usage.budget else ""
        lines = [f"{name}: {content}{limit} ({tier.path})", *_describe_datasets(datasets)]
        if unlisted:
            lines.append(f"  {unlisted:,} entries remain of evicted datasets. They are used until deleted.")
        click.echo("\n".join(map(printable, lines)))
    folder, indexes = cached_files.cache_folder(), cached_files.usage()
    if as_json:
        click.echo(json.dumps({**report, "indexes": {"path": str(folder), **indexes._asdict()}}, indent=2))
    else:
        click.echo(printable(f"indexes: {_describe_files(indexes) if indexes.files else 'empty'} ({folder})"))


@cache.command()
@_DIR
def clear(dir: str | None) -> None:
    """Delete all cache entries, and the unused copies of indexes. Running jobs continue."""
    for name, tier in _tiers(dir).items():
        with _as_usage_error(tier):
            before = maintenance.clear(tier)
        deleted = f"deleted {before.entries:,} entries, {format_size(before.bytes)}"
        click.echo(printable(f"{name}: {deleted if before.entries else 'was empty'} ({tier.path})"))
    maintenance.free_unused_ram()
    deleted_files, kept = cached_files.clear(), cached_files.usage()
    outcome = (
        f"deleted {_describe_files(deleted_files)}" if deleted_files.files or kept.files else "was empty"
    )
    if kept.files:
        outcome += f"; kept {_describe_files(kept)}, which are in use"
    click.echo(printable(f"indexes: {outcome} ({cached_files.cache_folder()})"))


@cache.command()
@click.argument("index")
@_DIR
@click.option("--disk", metavar="SIZE", help="The budget, such as 200GB. By default, half of the free space.")
@click.option(
    "--short-side",
    type=click.IntRange(min=1),
    metavar="PIXELS",
    help="Cache pixels, resized to this short side.",
)
@click.option(
    "--mode",
    type=click.Choice(["RGB", "L", "RGBA", "None"], case_sensitive=False),
    default="RGB",
    help="The dataset's mode. RGB by default.",
)
@click.option("--exif-transpose", is_flag=True, help="Apply EXIF rotation, if the dataset does.")
@click.option("--value-range", type=(float, float), metavar="LOW HIGH", help="The dataset's value_range.")
@click.option("--workers", type=click.IntRange(min=0), metavar="N", help="By default, one for each core.")
@s3_flags
def warm(
    index: str,
    dir: str | None,
    disk: str | None,
    short_side: int | None,
    mode: str,
    exif_transpose: bool,
    value_range: tuple[float, float] | None,
    workers: int | None,
    s3: S3Options,
) -> None:
    """Fetch INDEX's objects into the disk cache. Run it again to continue where it stopped.

    It caches the objects' bytes, which every dataset can use. With --short-side it caches pixels instead, if
    they fit. Those are used by datasets with the same short_side, mode, exif_transpose and value_range.

    It stops when the cache is full. It exits with 1 if any object was missing or, when it
    caches pixels, undecodable.
    """
    cache_dir = resolve_dir(dir)
    disk_budget, tier = _budget_for_warming(cache_dir, disk), CacheTierFolder.on_disk(cache_dir)
    with _as_usage_error(tier), tier.locked():
        pass  # Report an unusable folder before anything is fetched.
    from s3stream.dataset import S3ImageDataset  # Imported late, because it imports torch.

    opened = open_index(index, StoreFactory(s3))
    with S3ImageDataset(
        opened,
        target=["label", *schema.pair_names(opened.table.column_names)],
        mode=None if mode == "None" else mode,
        exif_transpose=exif_transpose,
        value_range=value_range,
        short_side=short_side,
        cache=Cache(disk=disk_budget, dir=cache_dir),
        s3=s3,
    ) as dataset:
        reader = dataset.__sample_reader__()
        assert reader.images.cache is not None
        form = reader.images.cache.describe()
        with _as_usage_error(tier):
            before = maintenance.usage(tier)
            warmed = dataset.warm(workers=workers)
            after = maintenance.usage(tier)
    click.echo(
        f"{warmed.added + warmed.already_there:,} of {len(dataset) * len(reader.columns):,} objects are "
        f"cached: {warmed.added:,} added, {warmed.already_there:,} already there. "
        f"The cache keeps {form}, and takes {format_size(after.bytes)}."
    )
    if short_side and form.startswith("bytes"):
        click.echo("The pixels would not fit, so bytes were cached. For pixels, give a larger --disk.")
    if (evicted := before.entries + warmed.added - after.entries) > 0:
        click.echo(f"About {evicted:,} older entries were evicted. `s3stream cache info` shows the rest.")
    if warmed.left_out:
        click.echo(f"{warmed.left_out:,} objects did not fit, and will come from S3. Give a larger --disk.")
    if warmed.bad:
        hint = " If they are not images, leave out --short-side." if short_side else ""
        raise BadSampleError(
            f"Missing or undecodable ({warmed.bad:,}): {abbreviate_list(dataset.bad_keys())}.{hint} "
            "Fix or delete these objects, and build the index again."
        )


def _budget_for_warming(dir: Path, disk: str | None) -> int:
    if disk is not None:
        size = parse_budget(disk, "--disk")
        problem = f"--disk {disk} holds nothing. Give a size such as 200GB."
    elif is_remote(dir):
        size = 0
        problem = f"{dir} is not on a local disk. Give another --dir, or a budget with --disk."
    else:
        size = default_disk_budget(dir)
        problem = f"The disk of {dir} is full. Give another --dir."
    if size < SMALLEST_BUDGET:
        raise UsageError(printable(problem))
    return size


def _tiers(dir: str | None) -> dict[str, CacheTierFolder]:
    return {
        "disk": CacheTierFolder.on_disk(resolve_dir(dir)),
        "ram": CacheTierFolder.in_ram(resolve_dir(dir)),
    }


def _describe_files(usage: cached_files.FolderUsage) -> str:
    return f"{usage.files:,} files, {format_size(usage.bytes)}"


def _describe_datasets(datasets: list[maintenance.DatasetCacheUsage]) -> Iterator[str]:
    for dataset in datasets:
        forms = [form for form in dataset.forms if form.entries]
        if forms or dataset.is_open:
            last_used = time.strftime("last used %Y-%m-%d %H:%M", time.localtime(dataset.last_used))
            state = "in use" if dataset.is_open else last_used
            yield f"  {dataset.source}  {dataset.objects:,} objects, {state}"
            yield from (f"    {form.entries:,} as {form.description}" for form in forms)


@contextlib.contextmanager
def _as_usage_error(tier: CacheTierFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or "another process does not release its lock"
        raise UsageError(printable(f"Cannot use the cache in {tier.path}: {cause}. Check --dir.")) from None
