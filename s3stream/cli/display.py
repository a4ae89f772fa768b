"""Terminal output that the commands share: progress bars, warnings and aligned reports."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(title: str, unit: str) -> Iterator[Callable[..., None]]:
    """Show a progress bar if stderr is a terminal. Yield a function to call with the count (and total)."""
    console = Console(stderr=True)
    columns = TextColumn(title), BarColumn(), TextColumn(f"{{task.completed:,}} {unit}"), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True)
    with progress if console.is_terminal else contextlib.nullcontext():
        bar = progress.add_task("", total=None)
        yield lambda count, total=None: progress.update(bar, completed=count, total=total)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print warnings without Python's file name and line of code."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        yield


def format_dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.005 else "under $0.01"


def aligned(topic: str, lines: list[str], width: int = 9) -> list[str]:
    """Indent `lines` to one column, with `topic` to the left of the first."""
    return [f"  {'' if number else topic:{width}} {line}" for number, line in enumerate(lines)]
