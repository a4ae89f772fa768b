"""diagnose."""

from __future__ import annotations

import contextlib
import inspect
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from s3stream.errors import UsageError
from s3stream.loading import GPUPrefetcher
from s3stream.profiling import probe
from s3stream.profiling.diagnosis import twins
from s3stream.profiling.diagnosis.advice import Timings, conclude
from s3stream.profiling.diagnosis.report import Diagnosis
from s3stream.profiling.diagnosis.setup import setup_of
from s3stream.profiling.diagnosis.waiting import Tally
from s3stream.profiling.probe import map_tensors, tensors_in
from s3stream.stages import Stopwatch

Step = Callable[[Any], object]

_SECONDS, _SECONDS_ALONE = 10.0, 3.0
_FEWEST_BATCHES, _MOST_BATCHES, _BATCHES_IN_A_GROUP = 4, 500, 96


def diagnose(loader: Any, step: Step | None = None, *, batches: int | None = None) -> Diagnosis:
    """Find out whether training waits for its data, where that time goes, and what to change.

    It times `loader` with `step`, and then `step` alone on one batch. **It really calls `step`,** so a model
    learns from that. The loader's place and the global random generators stay as they are.

    Args:
        loader: s3stream's or torch's DataLoader, or a `GPUPrefetcher` round one.
        step: Takes a batch as the loader gives it, and does what your loop does with one.
        batches: How many to time. By default those of ten seconds, or 96 under `torch.distributed`, where
            every rank must call it.

    Returns:
        The findings. Print them, or end a notebook's cell with them.
    """
    if step is not None:
        _check(step)
    if batches is not None and (not isinstance(batches, int) or batches < 1):
        raise UsageError(f"batches must be a whole number from 1 up, not {batches!r}.")
    if batches is None and step is not None and probe.world_size() > 1:
        batches = _BATCHES_IN_A_GROUP  # The ranks' steps wait for each other, so all must take as many.
    prefetcher = loader if isinstance(loader, GPUPrefetcher) else None
    inner, target, transform = (
        probe.prefetcher_arguments(prefetcher) if prefetcher is not None else (loader, None, None)
    )
    epochs, tally = twins.epochs_of(inner), Tally()
    hits_before = _hits(inner.dataset)
    with contextlib.ExitStack() as lent:
        for device in (
            *_gpus_in_use(),
            getattr(inner, "device", None) or target,
        ):
            lent.enter_context(probe.borrowed_generators(device))(
                secrets.randbits(63)
            )  # Other rows than last time.
        with contextlib.ExitStack() as stack:
            stream: Any = stack.enter_context(contextlib.closing(tally.watch(epochs)))
            if prefetcher is not None:
                stream = iter(GPUPrefetcher(stream, target, transform))
                stack.callback(stream.close)
            first = next(stream)
            repeat = None if step is None else _repeating(step, first)
            _drain(stream, tally, inner)
            seconds, fetching = _together(stream, step, tally, max(inner.num_workers, 1), batches)
        alone = None if repeat is None else _alone(repeat, batches) / tally.first_samples
    hits, fetched = (after - before for before, after in zip(hits_before, _hits(inner.dataset), strict=True))
    timings = Timings(
        seconds=seconds / tally.samples,
        waits={cause: waited / tally.samples for cause, waited in _waits(tally, fetching, inner).items()},
        alone=alone,
        copy_in_step=_copy_seconds(first) / tally.first_samples if step is not None else 0,
        share_cached=hits / max(hits + fetched, 1),
        batches=tally.batches,
    )
    return conclude(timings, setup_of(inner, first, is_prefetched=prefetcher is not None))


def _check(step: Step) -> None:
    try:
        with contextlib.suppress(ValueError):  # Not every callable has a signature.
            inspect.signature(step).bind("batch")
    except TypeError:
        raise UsageError(
            "step must be a function of one batch. For one of images and labels, pass lambda batch: "
            "step(*batch)."
        ) from None


def _repeating(step: Step, batch: Any) -> Callable[[], object]:
    """The step on one batch. It is run twice now, as the first steps compile and tune."""
    step(map_tensors(torch.clone, batch))
    given = tensors_in(copy := map_tensors(torch.clone, batch))
    step(copy)
    _finish()
    is_kept = all(
        each.layout != torch.strided or each.equal(was)
        for each, was in zip(given, tensors_in(batch), strict=True)
    )
    # In new containers, as a step may take things out. In new tensors too, if it writes to them.
    return lambda: step(map_tensors((lambda tensor: tensor) if is_kept else torch.clone, batch))


def _drain(stream: Iterator[Any], tally: Tally, loader: Any) -> None:
    """The batches that have piled up would hide a slow loader."""
    for number in range(((loader.prefetch_factor or 0) + 1) * loader.num_workers + 4):
        next(stream)
        if tally.had_to_wait and number >= loader.num_workers:
            break


def _together(
    stream: Iterator[Any], step: Step | None, tally: Tally, workers: int, batches: int | None
) -> tuple[float, Stopwatch]:
    """The seconds in all, and those in the loader. Workers deliver in bursts, so it times whole rounds."""
    batch, fetching, count = next(stream), Stopwatch("wait"), 0
    tally.reset()
    started = time.perf_counter()
    while (
        count < batches
        if batches
        else count % workers or not _is_enough(count, started, _SECONDS, 2 * workers)
    ):
        if step is not None:
            step(batch)
        with fetching:
            batch = next(stream)
        count += 1
    _finish()
    return time.perf_counter() - started, fetching


def _alone(repeat: Callable[[], object], batches: int | None) -> float:
    repeat()
    _finish()
    started, count = time.perf_counter(), 0
    while count < max(batches // 3, 1) if batches else not _is_enough(count, started, _SECONDS_ALONE):
        repeat()
        count += 1
    _finish()
    return (time.perf_counter() - started) / count


def _is_enough(count: int, started: float, seconds: float, fewest: int = 0) -> bool:
    return count >= max(fewest, _FEWEST_BATCHES) and (
        count >= _MOST_BATCHES or time.perf_counter() > started + seconds
    )


def _waits(tally: Tally, fetching: Stopwatch, loader: Any) -> dict[str, float]:
    waits = tally.seconds.copy()
    waits["transform"] += fetching.seconds["batch_transform"]
    on_the_way = "decode" if probe.crops_on_device(loader) else "copy"
    waits[on_the_way] += max(sum(fetching.seconds.values()) - sum(waits.values()), 0)
    return waits


def _copy_seconds(batch: Any) -> float:
    """If a GPU is in use and the batch is not there, the step copies it, which free data would spare it."""
    tensors = [tensor for tensor in tensors_in(batch) if tensor.is_cpu]
    if not (gpus := _gpus_in_use()) or not tensors:
        return 0
    for _ in range(3):
        started = time.perf_counter()
        for tensor in tensors:
            tensor.to(gpus[0])
        _finish()
    return time.perf_counter() - started


def _finish() -> None:
    """A GPU works behind Python's back."""
    for gpu in _gpus_in_use():
        torch.cuda.synchronize(gpu)
    if torch.backends.mps.is_available():
        torch.mps.synchronize()


def _gpus_in_use() -> list[torch.device]:
    """Asking starts none of them."""
    return [
        torch.device("cuda", n) for n in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(n)
    ]


def _hits(dataset: object) -> tuple[int, int]:
    """Objects that came from a cache, and from the store."""
    totals = [part.stats() for part in probe.s3_datasets(dataset)]
    return (
        sum(each.ram_hits + each.disk_hits + each.gpu_hits for each in totals),
        sum(each.requests - each.retries - each.hedges for each in totals),
    )
