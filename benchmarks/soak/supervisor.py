"""Run two jobs on one cache under faults, an outage, expiring credentials and kills. Check each sample."""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.bucket import SOURCE
from benchmarks.processes import ROOT, total_anonymous_memory
from benchmarks.slow_s3 import FAULTS, StoredObject
from benchmarks.soak import checks, samples
from benchmarks.soak.fault_injector import FaultInjector
from s3stream import build_index
from s3stream.cache import maintenance
from s3stream.cache.folder import CacheTierFolder
from s3stream.demo.server import isolated_from_aws

_SHARED_REGION = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) +(/dev/shm/.*|/memfd:.*)", re.MULTILINE)
"""A line of /proc/PID/maps for shared memory. The groups are its start, end, inode and path."""
_HANG_SECONDS = 60
"""A job hangs if it gives no batch for this long while S3 is up."""


class JobProcess:
    """The process of one job, with its journal, its log and the readings of its resources."""

    def __init__(self, folder: Path, settings: dict, variables: dict[str, str], batches: int) -> None:
        self.name, self._batches = settings["name"], batches
        self.journal, self.log = folder / f"{self.name}.journal", folder / f"{self.name}.log"
        self._command = [sys.executable, "-m", "benchmarks.soak.job", folder, json.dumps(settings)]
        self._variables = {
            name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name
        } | variables
        self.readings: list[checks.ResourceUsage] = []
        self._bytes_read = self._lines = 0
        self.journal.touch()
        self.start()

    def start(self) -> None:
        with open(self.log, "ab") as log:
            self.process = psutil.Popen(
                self._command, env=self._variables, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
            )
        self.last_progress_at, self._lines_at_start = time.monotonic(), self._lines

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def kill_worker(self) -> bool:
        """Kill a random worker, and return whether there was one."""
        with contextlib.suppress(psutil.Error, IndexError):
            workers = [
                child for child in self.process.children() if child.cmdline() == self.process.cmdline()
            ]
            random.choice(workers).kill()
            return True
        return False

    def progress(self) -> float:
        """Read the journal's new lines, and return the fraction of its batches that the job has done."""
        with open(self.journal, "rb") as journal:
            journal.seek(self._bytes_read)
            new = journal.read()
        if b"\n" in new:
            self._bytes_read += new.rindex(b"\n") + 1
            self._lines += new.count(b"\n")
            self.last_progress_at = time.monotonic()
        return self._lines / self._batches

    def record_usage(self, seconds: float) -> None:
        """Add a reading of the job's resources, unless it is starting or has finished."""
        with contextlib.suppress(psutil.Error, OSError):
            members = [self.process, *self.process.children()]
            if len(members) < 3 or not self._lines_at_start < self._lines < self._batches:
                return
            threads = sum(member.num_threads() for member in members)
            files = sum(member.num_fds() for member in members)
            megabytes = total_anonymous_memory(self.process) / 1e6
            batch_megabytes = _shared_batch_bytes(members) / 1e6
            self.readings.append(checks.ResourceUsage(seconds, megabytes, threads, files, batch_megabytes))


def _shared_batch_bytes(processes: list[psutil.Process]) -> int:
    """Return the size of the shared memory that these processes have mapped, apart from the RAM cache."""
    sizes = {}
    for process in processes:
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        for start, end, inode, path in _SHARED_REGION.findall(maps):
            if "/s3stream-v1-" not in path:
                sizes[inode] = int(end, 16) - int(start, 16)
    return sum(sizes.values())


class Soak:
    """One run of the soak, which starts two jobs, injects the faults and watches for problems.

    The "steady" job is never interrupted, so that a leak in its workers can show. The "killed" job loses
    workers, and is once killed as a whole.
    """

    def __init__(self, arguments: argparse.Namespace, folder: Path, server: FaultInjector) -> None:
        self._arguments, self._folder, self._server = arguments, folder, server
        self.epochs = -(-arguments.samples // (2 * arguments.keys))
        settings = {
            "epochs": self.epochs,
            "batch_size": arguments.batch_size,
            "verify_md5": not arguments.no_verify_md5,
        }
        # The two tiers together hold less than a third of the data.
        self._budget = settings["budget"] = 3000 * arguments.keys
        batches = self.epochs * -(-arguments.keys // arguments.batch_size)
        credentials = {
            "steady": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{server.url}/_keys/job"},
            "killed": {"AWS_SHARED_CREDENTIALS_FILE": str(server.credentials_file)},
        }
        self.jobs = [
            JobProcess(folder, {"name": name, **settings}, variables, batches)
            for name, variables in credentials.items()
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
        started = checked_at = time.monotonic()
        while not self.problems and any(job.process.poll() is None for job in self.jobs):
            time.sleep(0.05)
            progress = [job.progress() for job in self.jobs]
            if self._schedule and progress[1] >= self._schedule[0][0]:
                self._schedule.pop(0)[1]()
            if (now := time.monotonic()) > checked_at + self._arguments.key_seconds / 5:
                checked_at = now
                self._server.renew_credentials()
                self._check_cache_budget()
                for job in self.jobs:
                    # In an outage a job has no connections, so its open files would seem to grow afterwards.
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
    parser.add_argument("--samples", type=int, default=1_000_000, help="samples for the two jobs together")
    parser.add_argument("--keys", type=int, default=10_000, help="samples in an epoch")
    parser.add_argument("--batch-size", type=int, default=128)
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


def soak(arguments: argparse.Namespace) -> dict:
    """Run the soak, and return its problems, events, sample counts and resource readings."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(isolated_from_aws())
        server = stack.enter_context(FaultInjector(arguments.key_seconds, folder / "keys"))
        server.objects = {
            key: StoredObject(body)
            for key, body in samples.make(arguments.keys, folder / "digests.npy").items()
        }
        os.environ.update(AWS_ENDPOINT_URL=server.url, XDG_CACHE_HOME=str(folder), OMP_NUM_THREADS="1")
        build_index(SOURCE, folder / "index")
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
        counts = {job.name: checks.count_samples(job.journal, arguments.keys, run.epochs) for job in run.jobs}
    events = {name: server.counts[name] for name in ("get", *FAULTS, "expired")} | run.events
    run.problems += [f"this event never happened: {name}" for name, number in events.items() if not number]
    run.problems += [f"{job.name} was never measured" for job in run.jobs if not job.readings]
    return {
        "seconds": time.monotonic() - started,
        "problems": run.problems,
        "events": events,
        "counts": counts,
        "readings": {job.name: job.readings for job in run.jobs},
    }


def _draw_readings(readings: dict[str, list[checks.ResourceUsage]]) -> Figure:
    chart = report.figure("The soak: each job with its workers", width=11, height=3)
    labels = {"files": "open files", "batch_megabytes": "megabytes of batches"}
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
    problems, rows = result["problems"], []
    for name, counts in result["counts"].items():
        readings = result["readings"][name] or [checks.ResourceUsage(0, 0, 0, 0, 0)]
        for kind in ("wrong", "lost", "repeated"):
            if number := getattr(counts, kind):
                problems.append(f"{name} has {number:,} {kind} samples")
        problems += [f"{name}'s {resource} grow" for resource in checks.growing_resources(readings)]
        early, late = checks.early_and_late(readings)
        usage = [f"{before:,.0f}, {after:,.0f}" for before, after in zip(early[1:], late[1:], strict=True)]
        rows.append([name, *(f"{count:,}" for count in counts), *usage])
    header = ["Job", "Samples", "Wrong", "Lost", "Repeated"]
    header += ["MB: early, late", "Threads", "Open files", "MB of batches"]
    events = ", ".join(f"{name} {number:,}" for name, number in result["events"].items())
    verdict = f"FAILED: {'; '.join(problems)}. See the logs in {arguments.out}." if problems else "Passed."
    paragraphs = [f"In {result['seconds']:.0f} s: {events}.", report.table(header, rows), verdict]
    report.publish(arguments.out / "soak", paragraphs, result, _draw_readings(result["readings"]))
    sys.exit(bool(problems))
