"""s3stream check"""

from __future__ import annotations

import json
import sys

import click

from s3stream.cli.decode_check import decode_all
from s3stream.cli.display import aligned, progress_bar
from s3stream.cli.s3_flags import s3_flags
from s3stream.errors import BadIndexError, printable
from s3stream.index import Index, checks
from s3stream.index.building.build import check_writable
from s3stream.store import S3Options, StoreFactory

_EXAMPLES = 5


@click.command()
@click.argument("index")
@click.option("--decode", is_flag=True, help="Also fetch and decode every image: one GET each.")
@click.option(
    "-o", "--output", metavar="CLEAN_INDEX", help="Write the index without the rows that are at fault."
)
@click.option("--source", metavar="COPY", help="Check a copy of the data, by size.")
@click.option("--strict", is_flag=True, help="Count new objects as a fault too.")
@click.option("--json", "as_json", is_flag=True, help="Print the same for programs, with every URL.")
@s3_flags
def check(
    index: str,
    source: str | None,
    decode: bool,
    output: str | None,
    strict: bool,
    as_json: bool,
    s3: S3Options,
) -> None:
    """Find INDEX's missing and changed objects, and new ones, by listing.

    It exits with 1 if any is missing, changed or undecodable. New ones are only reported, as an index is
    often a part of its prefix on purpose.
    """
    opened, access = Index.open(index, source, s3=s3), StoreFactory(s3)
    if output is not None:
        check_writable(output, access)
    with progress_bar("Listing", "keys") as on_page:
        findings = checks.compare(opened, access, on_page)
    if decode:
        with progress_bar("Decoding", "images") as show:
            decode_all(opened, access, findings, show)
    sound = int(findings.is_sound.sum())
    urls = {kind: findings.of(kind) for kind in findings.urls if decode or kind != "undecodable"}
    if output is not None and sound:
        opened.select(findings.is_sound).save(output, s3=s3)
    if as_json:
        lists = {kind: each.to_pylist() for kind, each in urls.items()}
        click.echo(
            json.dumps({"rows": len(opened), "sound": sound, **lists, "causes": findings.causes}, indent=2)
        )
    else:
        lines = [f"{index}: {sound:,} of {len(opened):,} rows are sound"]
        for kind, each in urls.items():
            shown = [
                f"{url}: {findings.causes[url]}" if kind == "undecodable" else url
                for url in each[:_EXAMPLES].to_pylist()
            ]
            lines += aligned(kind, [f"{len(each):,}", *shown, *["..."] * (len(each) > _EXAMPLES)], width=11)
        if findings.not_images:
            lines.append(f"{findings.not_images:,} objects have no image extension, and were not decoded.")
        if output is not None and sound:
            lines.append(f"Wrote the sound rows to {output}.")
        elif 0 < sound < len(opened):
            lines.append("Index again, or write the sound rows with -o. --json lists every object.")
        click.echo("\n".join(map(printable, lines)))
    if output is not None and not sound:
        raise BadIndexError(
            "No row is sound, so nothing was written. Check where the data lies, or index again."
        )
    sys.exit(int(sound < len(opened) or (strict and len(urls["new"]) > 0)))
