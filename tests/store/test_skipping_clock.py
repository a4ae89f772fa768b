"""The clock of the fault tests must not outrun real threads, or those tests would fail by chance."""

import time

from s3stream.store.loop.threads import DaemonThreadPool
from tests.support.data import open_store, ref


def test_the_clock_waits_for_a_blocking_call(s3, clock):
    s3.put({"a": b"x"})
    with open_store(clock=clock) as store:
        store.get(ref("a", b"x")).result()
        call = DaemonThreadPool().submit(lambda: time.sleep(0.3))
        clock.advance(1)
        assert call.done()


def test_the_clock_waits_for_a_server_whose_thread_is_late(s3, clock):
    s3.put({"a": b"x"})
    s3.intercept = lambda request: time.sleep(0.3)
    with open_store(clock=clock) as store:
        future = store.get(ref("a", b"x"))
        clock.advance_until(future.done)
        assert future.result() == b"x" and len(s3.requests) == 1
