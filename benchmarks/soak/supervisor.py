"""Run three jobs on one cache under faults, an outage, expiring credentials and kills. Check each sample."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
from matplotlib.figure import Figure

from benchmarks.harness import report
from benchmarks.servers.slow_s3 import BUCKET, FAULTS, StoredObject
from benchmarks.soak import checks, samples
from benchmarks.soak.fault_injector import FaultInjector
from benchmarks.soak.job_process import JobProcess
from s3stream import Index, build_index
from s3stream.cache import maintenance
from s3stream.cache.folder import CacheTierFolder
from s3stream.demo.server import isolated_from_aws

_HANG_SECONDS = 60
"""A job hangs if it gives no batch for this long while S3 is up."""
_LARGE_BATCH_SIZE = 16
_SECONDS_BETWEEN_PEAKS = 0.2


class Soak:
    """One run of the soak, which starts three jobs, injects the faults and watches for problems.

    The "steady" job is never interrupted, so that a leak in its workers can show. The "killed" job loses
    workers, and is once killed as a whole. The "large" job reads large objects, many of which are cut short.
    """

    def __init__(self, arguments: argparse.Namespace, folder: Path, server: FaultInjector) -> None:
        self._arguments, self._folder, self._server = arguments, folder, server
        # The two tiers together hold less than a third of the small images.
        self._budget = 3000 * arguments.keys
        shared = {"budget": self._budget, "verify_md5": not arguments.no_verify_md5}
        epochs = -(-arguments.samples // (2 * arguments.keys))
        small = {**shared, "epochs": epochs, "batch_size": arguments.batch_size}
        large = {**shared, "epochs": arguments.large_epochs, "batch_size": _LARGE_BATCH_SIZE}
        from_endpoint = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{server.url}/_keys/job"}
        from_file = {"AWS_SHARED_CREDENTIALS_FILE": str(server.credentials_file)}
        self.jobs = [
            JobProcess(folder, {"name": "steady", **small}, from_endpoint, arguments.keys),
            JobProcess(folder, {"name": "killed", **small}, from_file, arguments.keys),
            JobProcess(folder, {"name": "large", **large}, from_endpoint, arguments.large_keys),
        ]
        self.events: Counter[str] = Counter()
        self.problems: list[str] = []
        self._outage = threading.Thread(target=server.run_outage, args=(arguments.outage,), daemon=True)
        kills = [
            (0.2 + 0.65 * number / arguments.kills, self._kill_worker) for number in range(arguments.kills)
        ]
        others = [
            (0.1, self._kill_job),
            (0.3, self._start_outage),
            (0.5, self._corrupt_cache),
            (0.7, self._clear_cache),
        ]
        # Each fault is injected once the killed job has done this fraction of its batches.
        self._schedule = sorted(kills + others, key=lambda fault: fault[0])

    def run(self) -> None:
        started = checked_at = peaks_read_at = time.monotonic()
        while not self.problems and any(job.process.poll() is None for job in self.jobs):
            time.sleep(0.05)
            progress = [job.progress() for job in self.jobs]
            if time.monotonic() > peaks_read_at + _SECONDS_BETWEEN_PEAKS:
                peaks_read_at = time.monotonic()
                self._check_stated_limits()
            if self._schedule and progress[1] >= self._schedule[0][0]:
                self._schedule.pop(0)[1]()
            if (now := time.monotonic()) > checked_at + self._arguments.key_seconds / 5:
                checked_at = now
                self._server.renew_credentials()
                self._check_cache_budget()
                for job in self.jobs:
                    # In an outage a job is idle, so what it uses would seem to grow afterwards.
                    if not self._outage.is_alive():
                        job.record_usage(now - started)
                    self._check_for_hang(job, now)
        self.problems += [
            f"{job.name} ended with {job.process.returncode}" for job in self.jobs if job.process.poll()
        ]
        resumed = self.jobs[1].log.read_text().count("Resuming after")
        if not 0 < resumed <= self.events["killed workers"]:
            self.problems.append(
                f"{resumed} loops ended early, for {self.events['killed workers']} killed workers"
            )

    def _check_stated_limits(self) -> None:
        for job in self.jobs:
            job.record_peak()
            self.problems += [f"{job.name} has {excess}" for excess in checks.exceeded_limits(job.peak)]

    def _check_cache_budget(self) -> None:
        for tier in (CacheTierFolder.on_disk, CacheTierFolder.in_ram):
            with contextlib.suppress(OSError), (folder := tier(self._folder / "cache")).locked():
                if sum(path.stat().st_blocks * 512 for path in folder.path.glob("?/*")) > self._budget:
                    self.problems.append(f"{folder.path} is over its budget")

    def _check_for_hang(self, job: JobProcess, now: float) -> None:
        if self._outage.is_alive():
            job.last_progress_at = now
        elif job.process.poll() is None and now > job.last_progress_at + _HANG_SECONDS:
            os.killpg(job.process.pid, signal.SIGUSR1)  # Each process writes its stacks to the log.
            time.sleep(1)
            self.problems.append(f"{job.name} hangs")

    def _kill_worker(self) -> None:
        self.events["killed workers"] += self.jobs[1].kill_worker()

    def _kill_job(self) -> None:
        self.jobs[1].kill()
        self.jobs[1].start()
        self.events["killed jobs"] += 1

    def _start_outage(self) -> None:
        self._outage.start()
        time.sleep(min(self._arguments.outage / 10, 1))
        self._kill_worker()  # The new workers then start without ever having reached S3.
        self.events["seconds of outage"] += self._arguments.outage

    def _corrupt_cache(self) -> None:
        for path in list(CacheTierFolder.on_disk(self._folder / "cache").path.glob("?/*"))[::10]:
            with contextlib.suppress(OSError), open(path, "r+b") as entry:
                self.events["damaged cache entries"] += bool(entry.write(b"damage"))

    def _clear_cache(self) -> None:
        for tier in (CacheTierFolder.on_disk, CacheTierFolder.in_ram):
            self.events["cleared cache entries"] += maintenance.clear(tier(self._folder / "cache")).entries


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--samples", type=int, default=1_000_000, help="samples for the two jobs on small images"
    )
    parser.add_argument("--keys", type=int, default=10_000, help="samples in an epoch")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--large-keys", type=int, default=64, help="samples in an epoch of the large job")
    parser.add_argument("--large-epochs", type=int, default=10, help="epochs of the large job")
    parser.add_argument("--outage", type=int, default=60, help="seconds for which S3 is down")
    parser.add_argument("--key-seconds", type=float, default=20, help="seconds until credentials expire")
    parser.add_argument("--kills", type=int, default=12, help="workers to kill")
    parser.add_argument(
        "--no-verify-md5", action="store_true", help="let corrupt bodies through, to test the soak"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="where results and logs go"
    )
    return parser.parse_args(argv)


def _upload_and_index(files: dict[str, bytes], server: FaultInjector, index: Path) -> None:
    """Put the files in the bucket, and write an index in which each of their top folders is a source."""
    stored = {body: StoredObject(body) for body in set(files.values())}
    server.objects |= {key: stored[body] for key, body in files.items()}
    prefixes = sorted({key.partition("/")[0] for key in files})
    tables = [build_index(f"s3://{BUCKET}/{prefix}/").table for prefix in prefixes]
    Index.from_table(pa.concat_tables(tables)).save(index)


def soak(arguments: argparse.Namespace) -> dict:
    """Run the soak, and return its problems, events, sample counts and resource readings."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(isolated_from_aws())
        server = stack.enter_context(FaultInjector(arguments.key_seconds, folder / "keys"))
        os.environ.update(AWS_ENDPOINT_URL=server.url, XDG_CACHE_HOME=str(folder), OMP_NUM_THREADS="1")
        small = samples.make(arguments.keys, folder / "small.npy")
        large = samples.make_large(arguments.large_keys, folder / "large.npy")
        _upload_and_index(small, server, folder / "small.parquet")
        _upload_and_index(large, server, folder / "large.parquet")
        server.renew_credentials()
        started, run = time.monotonic(), Soak(arguments, folder, server)
        try:
            run.run()
        finally:
            arguments.out.mkdir(parents=True, exist_ok=True)
            for job in run.jobs:
                job.kill()
                (arguments.out / f"soak-{job.name}.log").write_bytes(job.log.read_bytes())
            maintenance.free_unused_ram()
        counts = {job.name: checks.count_samples(job.journal, job.keys, job.epochs) for job in run.jobs}
    events = {
        name: server.counts[name] for name in ("get", *FAULTS, "cut large bodies", "expired")
    } | run.events
    run.problems += [f"this event never happened: {name}" for name, number in events.items() if not number]
    # The large job's memory swings by whole objects, so it is judged by its peak alone.
    readings = {job.name: job.readings for job in run.jobs if job.name != "large"}
    unmeasured = [job for job in run.jobs if not job.peak.files or readings.get(job.name) == []]
    run.problems += [f"{job.name} was never measured" for job in unmeasured]
    return {
        "seconds": time.monotonic() - started,
        "problems": run.problems,
        "events": events,
        "counts": counts,
        "readings": readings,
        "peaks": {job.name: job.peak for job in run.jobs},
    }


def _draw_readings(readings: dict[str, list[checks.ResourceUsage]]) -> Figure:
    chart = report.figure("The soak: each job with its workers", width=11, height=3)
    labels = {"files": "open files, without live connections", "batch_megabytes": "megabytes of batches"}
    for resource, panel in zip(checks.ALLOWED_GROWTH, chart.subplots(1, 4), strict=True):
        for name, usages in readings.items():
            values = [getattr(usage, resource) for usage in usages]
            panel.plot([usage.seconds for usage in usages], values, label=name)
        panel.set(
            xlabel="seconds", ylabel=labels.get(resource, resource), ylim=(0, 1.1 * panel.get_ylim()[1])
        )
    chart.axes[0].legend(frameon=False)
    return chart


def main() -> None:
    arguments = parse_arguments()
    result = soak(arguments)
    problems, rows, growth_rows = result["problems"], [], []
    for name, counts in result["counts"].items():
        for kind in ("wrong", "lost", "repeated"):
            if number := getattr(counts, kind):
                problems.append(f"{name} has {number:,} {kind} samples")
        rows.append([name, *(f"{figure:,.0f}" for figure in (*counts, *result["peaks"][name]))])
    rows.append(["The limit", "", "0", "0", "0", *(f"{limit:,.0f}" for limit in checks.STATED_LIMITS)])
    for name, usages in result["readings"].items():
        readings = usages or [checks.ResourceUsage(0, 0, 0, 0, 0)]
        problems += [f"{name}'s {resource} grow" for resource in checks.growing_resources(readings)]
        early, late = checks.early_and_late(readings)
        usage = [f"{before:,.0f}, {after:,.0f}" for before, after in zip(early[1:], late[1:], strict=True)]
        growth_rows.append([name, *usage])
    header = ["Job", "Samples", "Wrong", "Lost", "Repeated", "Most MiB added to a process", "Most open files"]
    growth_header = ["Job", "MB: early, late", "Threads", "Files besides connections", "MB of batches"]
    tables = report.table(header, rows), report.table(growth_header, growth_rows)
    events = ", ".join(f"{name} {number:,}" for name, number in result["events"].items())
    verdict = f"FAILED: {'; '.join(problems)}. See the logs in {arguments.out}." if problems else "Passed."
    paragraphs = [f"In {result['seconds']:.0f} s: {events}.", *tables, verdict]
    report.publish(arguments.out / "soak", paragraphs, result, _draw_readings(result["readings"]))
    sys.exit(bool(problems))
