"""s3stream info"""

from __future__ import annotations

import json
import math
from typing import Any

import click
from rich import filesize

from s3stream.cli.display import aligned, in_dollars
from s3stream.cli.s3_flags import s3_flags
from s3stream.errors import printable
from s3stream.index import Index
from s3stream.index.building.summary import abbreviate_list
from s3stream.index.statistics import figures_of
from s3stream.store import S3Options

_ENDS, _BAR, _NAME = 10, 30, 32


@click.command()
@click.argument("index")
@click.option("--json", "as_json", is_flag=True, help="Print the same for programs, with every class.")
@s3_flags
def info(index: str, as_json: bool, s3: S3Options) -> None:
    """Show what INDEX holds, and what an epoch costs."""
    figures = figures_of(Index.open(index, s3=s3))
    click.echo(
        json.dumps(figures, indent=2) if as_json else "\n".join(map(printable, [index, *_report(figures)]))
    )


def _report(figures: dict[str, Any]) -> list[str]:
    classes, epoch = figures["classes"], figures["epoch"]
    labels = f"{len(classes):,}" + ", several to a row" * figures["multi_label"]
    labels += f"; {figures['unlabelled']:,} rows have no label" * bool(figures["unlabelled"])
    cost = f"reads {epoch['objects']:,} objects, {filesize.decimal(epoch['bytes'])}, where nothing is cached"
    dollars = in_dollars(epoch["dollars"])
    bill = (
        f"{epoch['s3_requests']:,} GETs cost {dollars} at S3 Standard's $0.0004 a thousand; transfer is extra"
    )
    return [
        *aligned("rows", [f"{figures['rows']:,}"]),
        *aligned("objects", _objects(figures)),
        *(line for name, pair in figures["pairs"].items() for line in aligned(name, _objects(pair))),
        *aligned("columns", [abbreviate_list(figures["columns"], 20)] if figures["columns"] else []),
        *aligned("an epoch", [cost, bill] if epoch["s3_requests"] else [cost]),
        *aligned("classes", [labels, *_histogram(classes)]),
    ]


def _objects(figures: dict[str, Any]) -> list[str]:
    sizes = ", ".join(f"{name} {filesize.decimal(size)}" for name, size in figures["sizes"].items())
    return [
        f"{filesize.decimal(figures['bytes'])} in {abbreviate_list(figures['sources']) or 'no source'}",
        *filter(None, [sizes]),
    ]


def _histogram(classes: list[dict[str, Any]]) -> list[str]:
    """The largest first. Of many, only both ends."""
    ranked = sorted(classes, key=lambda each: -each["rows"])
    shown = ranked if len(ranked) <= 3 * _ENDS else ranked[:_ENDS] + ranked[-_ENDS:]
    names = [printable(each["name"]) for each in shown]
    names = [name if len(name) <= _NAME else f"{name[: _NAME - 3]}..." for name in names]
    most = max(ranked[0]["rows"], 1) if ranked else 1
    widest, digits = max(map(len, names), default=0), len(f"{most:,}")
    lines = [
        f"{name:{widest}} {each['rows']:{digits},} {'#' * math.ceil(each['rows'] * _BAR / most)}".rstrip()
        for name, each in zip(names, shown, strict=True)
    ]
    if len(shown) < len(ranked):
        lines.insert(_ENDS, f"... {len(ranked) - len(shown):,} more ...")
    return lines
