"""Run two jobs on one cache under faults, an outage, expiring keys and kills, and check every sample."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks import report
from benchmarks.bucket import SOURCE
from benchmarks.processes import ROOT, heap_of
from benchmarks.slow_s3 import FAULTS, Stored
from benchmarks.soak import audit, samples
from benchmarks.soak.weather import Weather
from s3stream import build_index
from s3stream.cache import maintenance
from s3stream.cache.folder import Folder
from s3stream.demo.server import isolated_from_aws

_SECONDS_OF_A_HANG = 60
"""With no batch, once S3 is back."""


class Job:
    def __init__(self, folder: Path, settings: dict, variables: dict[str, str], batches: int) -> None:
        self.name, self._batches = settings["name"], batches
        self.journal, self.log = folder / f"{self.name}.journal", folder / f"{self.name}.log"
        self._command = [sys.executable, "-m", "benchmarks.soak.job", folder, json.dumps(settings)]
        self._variables = {
            name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name
        } | variables
        self.gauges: list[audit.Gauge] = []
        self._read = self._lines = 0
        self.journal.touch()
        self.start()

    def start(self) -> None:
        with open(self.log, "ab") as log:
            self.process = psutil.Popen(
                self._command, env=self._variables, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
            )
        self.moved_at, self._lines_at_start = time.monotonic(), self._lines

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def kill_a_worker(self) -> bool:
        with contextlib.suppress(psutil.Error, IndexError):
            workers = [each for each in self.process.children() if each.cmdline() == self.process.cmdline()]
            random.choice(workers).kill()
            return True
        return False

    def progress(self) -> float:
        with open(self.journal, "rb") as journal:
            journal.seek(self._read)
            news = journal.read().rpartition(b"\n")
        if news[1]:
            self._read, self._lines = self._read + len(news[0]) + 1, self._lines + news[0].count(b"\n") + 1
            self.moved_at = time.monotonic()
        return self._lines / self._batches

    def gauge(self, seconds: float) -> None:
        with contextlib.suppress(psutil.Error):
            members = [self.process, *self.process.children()]
            if len(members) >= 3 and self._lines_at_start < self._lines < self._batches:
                threads, files = (
                    sum(each.num_threads() for each in members),
                    sum(each.num_fds() for each in members),
                )
                batches = {
                    each.path: each.size
                    for member in members
                    for each in member.memory_maps(grouped=False)
                    if "/torch_" in each.path and "shm" in each.path
                }
                self.gauges.append(
                    audit.Gauge(
                        seconds, heap_of(self.process) / 1e6, threads, files, sum(batches.values()) / 1e6
                    )
                )


class Soak:
    """The steady job is never touched, so that its workers grow old. The battered one is killed."""

    def __init__(self, arguments: argparse.Namespace, folder: Path, weather: Weather) -> None:
        self._arguments, self._folder, self._weather = arguments, folder, weather
        self.epochs = -(-arguments.samples // (2 * arguments.keys))
        settings = {
            "epochs": self.epochs,
            "batch_size": arguments.batch_size,
            "verify_md5": not arguments.no_verify_md5,
        }
        self._budget = settings["budget"] = (
            3000 * arguments.keys
        )  # Between them, the tiers hold under a third.
        batches = self.epochs * -(-arguments.keys // arguments.batch_size)
        keys = {
            "steady": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{weather.url}/_keys/job"},
            "battered": {"AWS_SHARED_CREDENTIALS_FILE": str(weather.keys_file)},
        }
        self.jobs = [
            Job(folder, {"name": name, **settings}, variables, batches) for name, variables in keys.items()
        ]
        self.events: Counter[str] = Counter()
        self.problems: list[str] = []
        self._outage = threading.Thread(target=weather.outage, args=(arguments.outage,), daemon=True)
        kills = [
            (0.2 + 0.65 * number / arguments.kills, self._kill_a_worker) for number in range(arguments.kills)
        ]
        others = [
            (0.1, self._kill_the_job),
            (0.3, self._cut_off),
            (0.5, self._damage_the_cache),
            (0.7, self._clear_the_cache),
        ]
        self._plan = sorted(kills + others, key=lambda each: each[0])

    def run(self) -> None:
        started = gauged = time.monotonic()
        while not self.problems and any(job.process.poll() is None for job in self.jobs):
            time.sleep(0.05)
            progress = [job.progress() for job in self.jobs]
            if self._plan and progress[1] >= self._plan[0][0]:
                self._plan.pop(0)[1]()
            if (now := time.monotonic()) > gauged + self._arguments.key_seconds / 5:
                gauged = now
                self._weather.renew_keys()
                self._weigh_the_cache()
                for job in self.jobs:
                    if not self._outage.is_alive():  # With no connections, it would seem to grow afterwards.
                        job.gauge(now - started)
                    self._watch(job, now)
        self.problems += [
            f"{job.name} ended with {job.process.returncode}" for job in self.jobs if job.process.poll()
        ]
        resumed = self.jobs[1].log.read_text().count("Resuming after")
        if not 0 < resumed <= self.events["killed workers"]:
            self.problems.append(
                f"{resumed} loops ended early, for {self.events['killed workers']} killed workers"
            )

    def _weigh_the_cache(self) -> None:
        for tier in (Folder.on_disk, Folder.in_ram):
            with contextlib.suppress(OSError), (folder := tier(self._folder / "cache")).locked():
                if sum(path.stat().st_blocks * 512 for path in folder.path.glob("?/*")) > self._budget:
                    self.problems.append(f"{folder.path} is over its budget")

    def _watch(self, job: Job, now: float) -> None:
        if self._outage.is_alive():
            job.moved_at = now
        elif job.process.poll() is None and now > job.moved_at + _SECONDS_OF_A_HANG:
            os.killpg(job.process.pid, signal.SIGUSR1)  # Each process writes its stacks to the log.
            time.sleep(1)
            self.problems.append(f"{job.name} hangs")

    def _kill_a_worker(self) -> None:
        self.events["killed workers"] += self.jobs[1].kill_a_worker()

    def _kill_the_job(self) -> None:
        self.jobs[1].kill()
        self.jobs[1].start()
        self.events["killed jobs"] += 1

    def _cut_off(self) -> None:
        self._outage.start()
        time.sleep(min(self._arguments.outage / 10, 1))
        self._kill_a_worker()  # Its successors have never seen S3 answer.
        self.events["seconds of outage"] += self._arguments.outage

    def _damage_the_cache(self) -> None:
        for path in list(Folder.on_disk(self._folder / "cache").path.glob("?/*"))[::10]:
            with contextlib.suppress(OSError), open(path, "r+b") as entry:
                self.events["damaged cache entries"] += bool(entry.write(b"damage"))

    def _clear_the_cache(self) -> None:
        for tier in (Folder.on_disk, Folder.in_ram):
            self.events["cleared cache entries"] += maintenance.clear(tier(self._folder / "cache")).entries


def parse(given: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=1_000_000, help="between the two jobs")
    parser.add_argument("--keys", type=int, default=10_000, help="samples in an epoch")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--outage", type=int, default=60, help="its seconds")
    parser.add_argument("--key-seconds", type=float, default=20, help="for which credentials hold")
    parser.add_argument("--kills", type=int, default=12, help="of a worker")
    parser.add_argument(
        "--no-verify-md5", action="store_true", help="lets flipped bytes through, to test the soak"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="where results and logs go"
    )
    return parser.parse_args(given)


def soak(arguments: argparse.Namespace) -> dict:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(isolated_from_aws())
        weather = stack.enter_context(Weather(arguments.key_seconds, folder / "keys"))
        weather.objects = {
            key: Stored(body) for key, body in samples.make(arguments.keys, folder / "digests.npy").items()
        }
        os.environ.update(AWS_ENDPOINT_URL=weather.url, XDG_CACHE_HOME=str(folder), OMP_NUM_THREADS="1")
        build_index(SOURCE, folder / "index")
        weather.renew_keys()
        started, run = time.monotonic(), Soak(arguments, folder, weather)
        try:
            run.run()
        finally:
            arguments.out.mkdir(parents=True, exist_ok=True)
            for job in run.jobs:
                job.kill()
                (arguments.out / f"soak-{job.name}.log").write_bytes(job.log.read_bytes())
            maintenance.free_unused_ram()
        counts = {job.name: audit.count(job.journal, arguments.keys, run.epochs) for job in run.jobs}
    events = {name: weather.counts[name] for name in ("get", *FAULTS, "expired")} | run.events
    run.problems += [f"there was no case of: {name}" for name, number in events.items() if not number]
    run.problems += [f"{job.name} was never gauged" for job in run.jobs if not job.gauges]
    return {
        "seconds": time.monotonic() - started,
        "problems": run.problems,
        "events": events,
        "counts": counts,
        "gauges": {job.name: job.gauges for job in run.jobs},
    }


def main() -> None:
    arguments = parse(None)
    found = soak(arguments)
    problems, rows = found["problems"], []
    chart = report.figure("The soak: each job with its workers", width=11, height=3)
    panels = dict(zip(audit.ALLOWED, chart.subplots(1, 4), strict=True))
    for name, count in found["counts"].items():
        gauges = found["gauges"][name] or [audit.Gauge(0, 0, 0, 0, 0)]
        problems += [
            f"{name} has {number:,} {kind} samples"
            for kind, number in count._asdict().items()
            if number and kind != "delivered"
        ]
        problems += [f"{name}'s {what} grow" for what in audit.growing(gauges)]
        early, late = audit.early_and_late(gauges)
        rows.append(
            [
                name,
                *(f"{each:,}" for each in count),
                *(f"{a:,.0f}, {b:,.0f}" for a, b in zip(early[1:], late[1:], strict=True)),
            ]
        )
        for what, panel in panels.items():
            panel.plot(
                [each.seconds for each in gauges], [getattr(each, what) for each in gauges], label=name
            )
    for what, panel in panels.items():
        panel.set(
            xlabel="seconds",
            ylabel={"files": "open files", "shared": "megabytes of batches"}.get(what, what),
            ylim=(0, 1.1 * panel.get_ylim()[1]),
        )
    panels["megabytes"].legend(frameon=False)
    header = [
        "Job",
        "Samples",
        "Wrong",
        "Lost",
        "Repeated",
        "MB early, late",
        "Threads",
        "Open files",
        "MB of batches",
    ]
    events = ", ".join(f"{name} {number:,}" for name, number in found["events"].items())
    verdict = f"FAILED: {'; '.join(problems)}. See the logs in {arguments.out}." if problems else "Passed."
    report.publish(
        arguments.out / "soak",
        [f"In {found['seconds']:.0f} s: {events}.", report.table(header, rows), verdict],
        found,
        chart,
    )
    sys.exit(bool(problems))
