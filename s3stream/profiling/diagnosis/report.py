"""What `diagnose` returns, and how that reads in a terminal and in a notebook."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass

CAUSES = {
    "network": "waiting for S3, or for files",
    "cache": "reading and filling the cache",
    "decode": "decoding, short_side and preprocess",
    "transform": "the transforms, and your dataset's own code",
    "collate": "making a batch of the samples",
    "copy": "the batch's way from its worker to the loop, and to any GPU",
    "startup": "starting and ending each epoch's workers",
    "contention": "the step runs slower beside the workers",
}
_BAR, _WIDTH, _FEW_BATCHES = 20, 96, 16


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Its `str` and `repr` are the report."""

    limit: str
    """Either "model", or the largest cause in `waiting`."""
    samples_per_second: float
    speedup: float | None
    """How many times as fast training would be with free data. None without a step."""
    waiting: dict[str, float]
    """The share of the loop's time that is lost to each cause: network, cache, decode, transform, collate,
    copy, startup and contention."""
    advice: str
    """The change that would gain most. Its words, like those of `changes`, are for people and may change."""
    changes: dict[str, float]
    """Up to three, the best first, each with a rough estimate of its speed-up."""
    share_cached: float
    """Of the objects that were read."""
    batches: int
    """How many were timed."""

    def __repr__(self) -> str:
        lines = textwrap.wrap(self._summary(), _WIDTH)
        if causes := self._causes():
            lines += ["", "Where the loop's time is lost:"]
            lines += [
                f"  {name:11}{share:4.0%} {'#' * round(share * _BAR):{_BAR}} {CAUSES[name]}"
                for name, share in causes
            ]
        lines += ["", "What to change:"]
        for change in self._changes():
            lines += textwrap.wrap(change, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left">{name}</th><td>{share:.0%}</td><td><meter '
            f'value="{share:.2f}"></meter></td><td '
            f'style="text-align:left">{html.escape(CAUSES[name])}</td></tr>'
            for name, share in self._causes()
        )
        table = rows and f"<p>Where the loop's time is lost:</p><table>{rows}</table>"
        changes = "".join(f"<li>{html.escape(change)}</li>" for change in self._changes())
        return f"<p><b>{html.escape(self._summary())}</b></p>{table}<p>What to change:</p><ul>{changes}</ul>"

    def _summary(self) -> str:
        rate = self.samples_per_second
        if self.speedup is None:
            text = f"The loader gives {rate:,.0f} samples/s with no step. Pass one to see if that will do."
        else:
            text = (
                f"Training runs at {rate:,.0f} samples/s. With free data it would run at "
                f"{rate * self.speedup:,.0f}: {self.speedup:.1f} times as fast."
            )
        cached = f" {self.share_cached:.0%} of the objects came from the cache." * (self.share_cached > 0)
        doubt = f" Only {self.batches} batches were timed, so this is rough." * (self.batches < _FEW_BATCHES)
        return f"The limit is: {self.limit}. {text}{cached}{doubt}"

    def _causes(self) -> list[tuple[str, float]]:
        return sorted(
            ((name, share) for name, share in self.waiting.items() if share >= 0.005),
            key=lambda each: -each[1],
        )

    def _changes(self) -> list[str]:
        return [f"{change} (Roughly {gain:.1f}x.)" for change, gain in self.changes.items()] or [self.advice]
