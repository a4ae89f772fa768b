"""A new process for each measurement, the order in which they run, and their memory."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import pkgutil
import select
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

ROOT = Path(__file__).parent.parent


def apart(measure: Callable[..., T], *arguments: object) -> T:
    """In a process that has imported nothing yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(measure, *arguments).result()


def interleaved(cases: Sequence[T], repeats: int) -> Iterator[tuple[int, T]]:
    """In an order that turns, so that a drifting machine favours no one."""
    for repeat in range(repeats):
        turn = repeat * len(cases) // repeats
        yield from ((repeat, case) for case in [*cases[turn:], *cases[:turn]])


def memory_of(process: psutil.Process) -> int:
    """With its workers. Proportional sizes count shared pages once; only Linux has them."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = member.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
    return total


def heap_of(process: psutil.Process) -> int:
    """The anonymous pages of it and its workers, each counted once. So neither the index nor the batches."""
    maps = (each for member in (process, *process.children()) for each in member.memory_maps(grouped=False))
    return sum(min(each.anonymous, each.pss) for each in maps)


def own_memory(_batch: object = None) -> int:
    """The caller's anonymous pages, so not the index's map. As a `collate_fn`, it gives a worker's."""
    return sum(each.anonymous for each in psutil.Process().memory_maps(grouped=False))


class Launcher(contextlib.ExitStack):
    """Forks each measurement from a process that has imported torch, which saves seconds a run."""

    def __init__(self) -> None:
        super().__init__()
        self._parents: dict[str, psutil.Popen] = {}

    def run(self, function: str, *arguments: object, environment: str = "") -> tuple[Any, int]:
        """The result of "module:function", and its peak memory. `environment` is one under .tools/."""
        if environment not in self._parents:
            python = ROOT / ".tools" / environment / "bin" / "python" if environment else Path(sys.executable)
            if not python.exists():
                raise SystemExit(f"There is no {python}. Run: make .tools/{environment}")
            command, pipe = [python, "-m", "benchmarks.processes"], subprocess.PIPE
            self._parents[environment] = self.enter_context(
                psutil.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT)
            )
        parent, peak = self._parents[environment], 0
        pickle.dump((function, arguments, dict(os.environ)), parent.stdin)
        parent.stdin.flush()
        while not select.select([parent.stdout], [], [], 1)[0]:
            peak = max(peak, memory_of(parent))
        try:
            return pickle.load(parent.stdout), peak
        except EOFError:
            raise SystemExit(
                f"{function} failed for {arguments[0]}. Is the `bench` extra installed?"
            ) from None


def _serve() -> None:
    import benchmarks.contenders  # noqa: F401

    warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores, on purpose.
    replies = os.dup(1)
    os.dup2(2, 1)  # Some libraries print.
    while sys.stdin.buffer.peek(1):
        function, arguments, variables = pickle.load(sys.stdin.buffer)
        reading, writing = multiprocessing.Pipe(duplex=False)
        if not (child := os.fork()):
            os.environ.update(variables)
            writing.send(pkgutil.resolve_name(function)(*arguments))
            return
        if os.waitpid(child, 0)[1]:  # Only then the reply, or its exit would run beside the next one.
            return
        os.write(replies, reading.recv_bytes())


if __name__ == "__main__":
    _serve()
