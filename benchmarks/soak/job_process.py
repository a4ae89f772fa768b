"""The supervisor's side of one job: starting and killing it, and reading its progress and resources."""

import contextlib
import json
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import psutil

from benchmarks.harness.processes import ROOT, resident_anonymous_memory, total_anonymous_memory
from benchmarks.soak import checks

_SHARED_REGION = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) +(/dev/shm/.*|/memfd:.*)", re.MULTILINE)
"""A line of /proc/PID/maps for shared memory. The groups are its start, end, inode and path."""


class JobProcess:
    """The process of one job, with its journal, its log and the readings of its resources."""

    def __init__(self, folder: Path, settings: dict, variables: dict[str, str], keys: int) -> None:
        self.name, self.keys, self.epochs = settings["name"], keys, settings["epochs"]
        self._batches = self.epochs * -(-keys // settings["batch_size"])
        self.journal, self.log = folder / f"{self.name}.journal", folder / f"{self.name}.log"
        self._command = [sys.executable, "-m", "benchmarks.soak.job", folder, json.dumps(settings)]
        self._variables = {
            name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name
        } | variables
        self.readings: list[checks.ResourceUsage] = []
        self.peak = checks.PeakUsage(0, 0)
        self._bytes_read = self._lines = self._idle_bytes = 0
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

    def record_peak(self) -> None:
        """Update the most memory and open files that any one of the job's processes has had."""
        with contextlib.suppress(psutil.Error, OSError):
            if not (workers := self.process.children()):
                return
            # A forked worker starts with the memory of the training process, which has read no sample yet.
            self._idle_bytes = self._idle_bytes or resident_anonymous_memory(self.process.pid)
            for member in (self.process, *workers):
                added = (resident_anonymous_memory(member.pid) - self._idle_bytes) / 2**20
                self.peak = checks.PeakUsage(*map(max, self.peak, (added, member.num_fds())))

    def record_usage(self, seconds: float) -> None:
        """Add a reading of the job's resources, unless it is starting or has finished."""
        with contextlib.suppress(psutil.Error, OSError):
            members = [self.process, *self.process.children()]
            if len(members) < 3 or not self._lines_at_start < self._lines < self._batches:
                return
            threads = sum(member.num_threads() for member in members)
            files = files_besides_connections(members)
            megabytes = total_anonymous_memory(self.process) / 1e6
            batch_megabytes = _shared_batch_bytes(members) / 1e6
            self.readings.append(checks.ResourceUsage(seconds, megabytes, threads, files, batch_megabytes))


def files_besides_connections(processes: list[psutil.Process]) -> int:
    """Count open files without live connections, which concurrency="auto" adds and removes by the hundred.

    A socket that its peer has closed still counts.
    """
    pids = {process.pid for process in processes}
    connections = [each for each in psutil.net_connections("tcp") if each.pid in pids]
    live = sum(each.status == psutil.CONN_ESTABLISHED for each in connections)
    return sum(process.num_fds() for process in processes) - live


def _shared_batch_bytes(processes: list[psutil.Process]) -> int:
    """Return the size of the shared memory that these processes have mapped, apart from the RAM cache."""
    sizes = {}
    for process in processes:
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        for start, end, inode, path in _SHARED_REGION.findall(maps):
            if "/s3stream-v1-" not in path:
                sizes[inode] = int(end, 16) - int(start, 16)
    return sum(sizes.values())
