"""s3stream index"""

from __future__ import annotations

from typing import Any

import click
from rich import filesize

from s3stream.cli.display import aligned, progress_bar
from s3stream.cli.s3_flags import s3_flags
from s3stream.errors import printable
from s3stream.index import Index
from s3stream.index.building.build import Recipe, index_source
from s3stream.index.building.summary import Summary, abbreviate_list
from s3stream.index.labels import LabelOptions
from s3stream.store import S3Options, StoreFactory


@click.command()
@click.argument("source")
@click.option(
    "-o", "--output", required=True, metavar="INDEX", help="The Parquet file to write: a path or a URL."
)
@click.option("--include", multiple=True, metavar="GLOB", help="Take only keys that match. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out keys that match. Repeatable.")
@click.option("--classes-from", metavar="INDEX", help="Number the classes as that index does.")
@click.option(
    "--inventory", metavar="MANIFEST", help="Read an S3 Inventory's manifest.json, and list nothing."
)
@click.option(
    "--pair",
    multiple=True,
    metavar="NAME=TEMPLATE",
    help="A partner of each image: mask='masks/{stem}.png'. Repeatable.",
)
@click.option(
    "--labels", metavar="FILE", help="CSV, TSV, a text list, JSON Lines, Parquet or xlsx: a path or a URL."
)
@click.option(
    "--key-column", metavar="COLUMN", help="The name or number of the column that names the images."
)
@click.option("--label-column", metavar="COLUMN", help="That of the labels, or 'none'.")
@click.option(
    "--key-template", metavar="TEMPLATE", help="Makes a key of that column's value: 'train/{}.jpg'."
)
@click.option("--label-separator", metavar="TEXT", help="What stands between a row's several labels: '|'.")
@s3_flags
def index(source: str, output: str, s3: S3Options, **options: Any) -> None:
    """List the images under SOURCE into an index.

    SOURCE is s3://bucket/prefix, a local folder or any fsspec URL. Without --labels, the first-level folders
    are the classes, as for ImageFolder. Globs match the key below SOURCE, and * crosses slashes.
    """
    label_options = LabelOptions(*map(options.pop, LabelOptions._fields))
    with progress_bar("Listing", "keys") as on_page:
        built, summary = index_source(
            source, output, Recipe(label_options=label_options, **options), StoreFactory(s3), on_page
        )
    click.echo("\n".join(_report(built, summary, output)))


def _report(built: Index, summary: Summary, output: str) -> list[str]:
    classes = built.classes
    lines = [
        f"Wrote {output}",
        *aligned("images", [f"{len(built):,}"]),
        *aligned("classes", [f"{len(classes):,} ({abbreviate_list(classes) or 'unlabelled'})"]),
        *aligned("bytes", [filesize.decimal(int(built.table["size"].to_numpy().sum()))]),
        *(line for topic, choice in summary.choices for line in aligned(topic, [choice])),
        *aligned("left out", summary.explain() or ["nothing"]),
        *summary.doubts,
    ]
    if summary.empty_classes:
        lines.append(
            f"Folders with no image still take a label: {abbreviate_list(summary.empty_classes)}. "
            "If they are no classes, leave them out with --exclude 'NAME/*'."
        )
    if summary.unmatched_globs:
        lines.append(summary.glob_advice())
    return list(map(printable, lines))
