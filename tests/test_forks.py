"""A worker is forked while its parent's threads are at work, and inherits nothing that stops its reads."""

import contextlib
import socket
import threading

import pytest

from s3stream.store.pool import new_event_loop
from tests.data import numbered, python

OPENING = """
import asyncio, os, signal, sys, threading, time, warnings
from s3stream.stats import SharedCounters
from s3stream.store import ObjectRef, S3Options, S3Store
warnings.simplefilter("ignore", DeprecationWarning)
store = S3Store("s3://data/train/", S3Options(endpoint_url=sys.argv[1]), SharedCounters())
ref, parent = ObjectRef("c/00000.bin", 20, ""), os.getpid()
def a_child_reads():
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(int(store.get(ref).result()))
    return os.waitpid(child, 0)[1] == 0
"""


def test_look_ups_that_fill_libuvs_threads(s3):
    """libuv runs two at a time, and a child that inherits that count never starts another."""
    program = """
import uvloop
busy = threading.Event()
async def look_up():
    loop = asyncio.get_running_loop()
    while True:
        many = asyncio.gather(*(loop.getaddrinfo("localhost", 1, family=2) for _ in range(5000)))
        await asyncio.sleep(0)
        busy.set()
        await many
threading.Thread(target=uvloop.run, args=(look_up(),), daemon=True).start()
def in_their_midst():
    busy.clear()
    return busy.wait() and a_child_reads()
print(all(in_their_midst() for _ in range(8)), flush=True)
os._exit(0)
"""
    s3.put(numbered(1))
    assert python(OPENING + program, s3.url) == "True\n"


DRIVER = """
from fsspec.implementations.memory import MemoryFileSystem
from s3stream.store.filesystems import FsspecStore
class Driver(MemoryFileSystem):
    def cat_file(self, *arguments, **options):
        block()
        return super().cat_file(*arguments, **options)
Driver().pipe("/d/c/00000.bin", b"0" * 20)
store = FsspecStore("memory://d/", Driver(), S3Options(), SharedCounters())
"""
RESOLVER = """
sys.addaudithook(lambda event, _: event == "socket.getaddrinfo" and block())
"""


@pytest.mark.parametrize("blocking", [RESOLVER, DRIVER], ids=["a look-up", "a driver"])
@pytest.mark.parametrize(
    "call",
    ["with lock: begun.set(), time.sleep(0.1)", "begun.set(), time.sleep(1000 * (os.getpid() == parent))"],
    ids=["holds a lock", "never ends"],
)
def test_a_blocking_call(s3, blocking, call):
    program = f"""
lock, begun = threading.Lock(), threading.Event()
def block():
    {call}
{blocking}
store.get(ref)
print(begun.wait(20), a_child_reads())
"""
    s3.put(numbered(1))
    assert python(OPENING + program, s3.url.replace("127.0.0.1", "localhost")) == "True True\n"


@pytest.mark.parametrize(
    "starting",
    [
        "time.sleep(2.1), threads.submit(lambda: time.sleep(0.1)), timer.start(), os.fork() or os._exit(0)",
        "timer.start(), acquire_pool().submit(None, asyncio.create_subprocess_exec, 'true').result()",
    ],
    ids=["a worker, for an old call", "a credential_process, for any"],
)
def test_what_does_not_wait(s3, starting):
    program = f"""
from s3stream.store.pool import acquire_pool
from s3stream.store.threads import Threads
threads, over = Threads(), threading.Event()
timer, call = threading.Timer(1.8, over.set), threads.submit(over.wait)
{starting}
print(over.is_set(), flush=True)
os._exit(0)
"""
    assert python(OPENING + program, s3.url) == "False\n"


def test_our_loop_names_an_address_on_our_threads():
    with contextlib.closing(new_event_loop()) as loop:
        before = set(threading.enumerate())
        numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
        assert loop.run_until_complete(loop.getnameinfo(("127.0.0.1", 9), numeric)) == ("127.0.0.1", "9")
        assert "s3stream-blocking" in {thread.name for thread in set(threading.enumerate()) - before}


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_our_loop_finds_the_addresses_that_the_system_does(host):
    stream = {"type": socket.SOCK_STREAM, "proto": socket.IPPROTO_TCP}
    with contextlib.closing(new_event_loop()) as loop:
        found = loop.run_until_complete(loop.getaddrinfo(host, 9000, **stream))
    assert found == socket.getaddrinfo(host, 9000, **stream)
