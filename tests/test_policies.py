"""Retrying, hedging and the gate, with no I/O."""

import asyncio
import random

from s3stream.store.failure import Failure
from s3stream.store.gate import Gate
from s3stream.store.hedging import Hedging
from s3stream.store.retry import RetryPlan


def pauses(failure, retry_for=300, contacted=True):
    plan, now, result = RetryPlan(retry_for, 0), 0, []
    while (pause := plan.pause_after(failure, now, contacted)) is not None:
        result.append(pause)
        now += pause + 1e-9
    return result


def test_pauses_grow_are_capped_and_fill_the_budget():
    waited = pauses(Failure("500"))
    assert waited[:8] == sorted(waited[:8])
    assert waited[0] <= 0.05 and 5 < max(waited) <= 10
    assert round(sum(waited)) == 300


def test_jitter_is_private():
    random.seed(0)
    before = random.getstate()
    assert pauses(Failure("500")) != pauses(Failure("500"))
    assert random.getstate() == before


def test_first_contact_has_a_short_budget():
    assert 5 < sum(pauses(Failure("500"), contacted=False)) < 10
    assert round(sum(pauses(Failure("refused", early_seconds=3), contacted=False))) == 3
    assert round(sum(pauses(Failure("refused", early_seconds=3)))) == 300


def test_a_closed_connection_is_retried_at_once_but_not_in_a_spin():
    first, second, *_ = pauses(Failure("closed", at_once=1))
    assert first == 0 < second
    assert pauses(Failure("closed", at_once=1), retry_for=0) == [0]
    assert pauses(Failure("500"), retry_for=0) == []


def test_tries_are_counted():
    assert pauses(Failure("denied", tries=1)) == []
    assert len(pauses(Failure("wrong key", tries=5))) == 4


def test_each_stall_buys_more_patience():
    plan, seen = RetryPlan(300, 0), []
    for _ in range(6):
        seen.append(plan.silence)
        plan.pause_after(Failure("silent", signal="stalled"), 0, True)
    assert seen == [5, 10, 20, 40, 60, 60]


def test_lateness_follows_the_latencies_seen_and_the_size():
    near, far = Hedging(), Hedging()
    for _ in range(100):
        near.finished(100_000, 0.05)
        far.finished(100_000, 0.5)
    assert 0.05 < near.delay(100_000) < 0.1 and 0.5 < far.delay(100_000) < 1
    assert near.delay(100_000_000) > 20 * near.delay(100_000)


def test_hedges_stay_a_few_percent_when_everything_is_late():
    hedging, spent = Hedging(), 0
    for _ in range(10_000):
        if hedging.affordable(0):
            hedging.spend()
            spent += 1
        hedging.finished(1, 1)
    assert 100 < spent < 400


def test_no_hedge_while_s3_says_slow_down():
    hedging = Hedging()
    hedging.slowed_down(100)
    assert not hedging.affordable(101)
    assert hedging.affordable(110)


def room(gate, size=1):
    entered = 0
    while gate.try_enter(size):
        entered += 1
    for _ in range(entered):
        gate.leave(size)
    return entered


def test_the_gate_bounds_requests_and_bytes_but_admits_one_of_any_size():
    gate = Gate(8, max_bytes=100)
    assert [room(gate, size) for size in (1, 30, 1000)] == [8, 3, 1]


def test_slow_down_narrows_the_gate_and_success_widens_it():
    gate = Gate(64)
    for _ in range(100):
        gate.slow_down()
    assert room(gate) == 1
    for _ in range(1000):
        gate.speed_up()
    assert room(gate) == 64


def test_cancelled_waiters_give_their_place_back():
    async def scenario():
        gate = Gate(1)
        await gate.enter(1)
        waiting, admitted, last = (asyncio.ensure_future(gate.enter(1)) for _ in range(3))
        await asyncio.sleep(0)
        waiting.cancel()
        gate.leave(1)
        admitted.cancel()
        await asyncio.wait_for(last, 10)
        gate.leave(1)
        return room(gate)

    assert asyncio.run(scenario()) == 1
