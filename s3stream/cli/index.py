"""s3stream index"""

from __future__ import annotations

import warnings
from contextlib import nullcontext

import click
from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from s3stream.cli.s3_flags import s3_flags
from s3stream.errors import printable
from s3stream.index import Index
from s3stream.index.build import Summary, index_source, some_of
from s3stream.index.selection import Selection
from s3stream.store import S3Options


@click.command()
@click.argument("source")
@click.option("-o", "--output", required=True, metavar="INDEX", help="The Parquet file to write.")
@click.option("--include", multiple=True, metavar="GLOB", help="Take only keys that match. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out keys that match. Repeatable.")
@click.option("--classes-from", metavar="INDEX", help="Number the classes as that index does.")
@s3_flags
def index(
    source: str,
    output: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    classes_from: str | None,
    s3: S3Options,
) -> None:
    """List the images under SOURCE (s3://bucket/prefix) into an index.

    The first-level folders are the classes, as for ImageFolder. Globs match the key below SOURCE,
    and * crosses slashes.
    """
    console = Console(stderr=True)
    columns = TextColumn("Listing"), BarColumn(), TextColumn("{task.completed:,} keys"), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True)
    with warnings.catch_warnings(record=True) as caught, progress if console.is_terminal else nullcontext():
        bar = progress.add_task("", total=None)
        built, summary = index_source(
            source,
            output,
            Selection(include, exclude),
            classes_from,
            s3,
            on_page=lambda so_far: progress.update(bar, completed=so_far.listed),
        )
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)
    click.echo("\n".join(_report(built, summary, output)))


def _report(built: Index, summary: Summary, output: str) -> list[str]:
    classes = built.classes
    lines = [
        f"Wrote {printable(output)}",
        f"  images    {len(built):,}",
        f"  classes   {len(classes):,} ({some_of(classes) or 'no class folders: unlabelled'})",
        f"  bytes     {filesize.decimal(int(built.table['size'].to_numpy().sum()))}",
    ]
    for number, line in enumerate(summary.explain() or ["nothing"]):
        lines.append(f"  {'' if number else 'left out':9} {line}")
    if summary.empty_classes:
        lines.append(
            f"Folders with no image still take a label: {some_of(summary.empty_classes)}. "
            "If they are no classes, leave them out with --exclude 'NAME/*'."
        )
    if summary.unmatched_globs:
        lines.append(summary.glob_advice())
    return lines
