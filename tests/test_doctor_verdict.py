"""The doctor's settings and verdict, as functions of the figures."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from s3stream import Cache, S3Options
from s3stream.profiling.doctor.figures import Data, Decoding, Disk, Figures, Gpu, Host, Level, Network, Trial
from s3stream.profiling.doctor.network import gets_by_concurrency
from s3stream.profiling.doctor.settings import as_code, choose
from s3stream.profiling.doctor.verdict import judge

GB = 10**9
PHOTO = Decoding(500, 375, 224, 256, 0.0044, 0.0025, 0.0033, 0.0005, 262_000, 0)
HUGE = Decoding(4000, 3000, 224, 256, 0.1, 0.06, 0.025, 0.0005, 262_000, 0)
HOST = Host(
    8, 8, "13.0.0", False, True, 60 * GB, 30 * GB, 32 * GB, "/ssd", Disk(0, 500 * GB, GB, 3 * GB), "", None
)


def figures(rows=50_000, size=110_000, latency=0.03, link=1e6, images=PHOTO, **host):
    rates = {level: min(level / latency, link, 4000) for level in (1, 4, 16, 64, 256)}
    levels = [Level(level, rate, rate / 4000) for level, rate in rates.items()]
    network = Network({"p50": latency}, latency, 3 * latency, 1 / 4000, levels, 0, None, None)
    return Figures(Data(rows, rows * size, rows, 0, rows), network, images, replace(HOST, **host))


def consult(figures, trial="", batch_size=64):
    return (settings := choose(figures, batch_size)), judge(figures, settings, trial)


def test_a_near_bucket_is_limited_by_decoding_and_gets_cached_pixels():
    settings, verdict = consult(figures())
    assert (verdict.drop_in.limit, settings.store, settings.concurrency) == ("decode", "pixels", 64)
    assert 50_000 * 262_000 < settings.ram < 17 * GB
    assert (verdict.first_epoch.requests, verdict.later_epochs.requests) == (50_000, 0)
    assert verdict.later_epochs.expected > 5 * verdict.first_epoch.expected


def test_a_far_bucket_gets_more_requests_in_flight():
    settings, verdict = consult(figures(latency=0.3))
    assert (verdict.drop_in.limit, settings.concurrency, verdict.first_epoch.limit) == (
        "network",
        256,
        "decode",
    )


def test_a_full_link_is_not_given_more_requests():
    settings, verdict = consult(figures(latency=0.15, link=100))
    assert (verdict.first_epoch.limit, verdict.first_epoch.expected, settings.concurrency) == (
        "network",
        100,
        63,
    )


def test_a_link_too_slow_for_four_photos_at_once_is_not_multiplied_by_the_workers():
    given = figures(size=3_000_000, latency=1.5, images=HUGE)
    network = replace(given.network, levels=[Level(1, 0.66, 0.01), Level(4, 0, 0)])
    settings, verdict = consult(replace(given, network=network))
    assert (verdict.drop_in.expected, verdict.first_epoch.expected, settings.concurrency) == (0.66, 0.66, 2)


def test_rows_without_an_etag_get_no_cache():
    given = figures()
    settings, verdict = consult(replace(given, data=replace(given.data, without_etag=50_000)))
    assert (settings.ram, settings.disk, verdict.later_epochs.requests) == (0, 0, 50_000)


def test_huge_photos_are_shrunk_even_with_no_room_to_cache():
    settings, verdict = consult(figures(size=3_000_000, images=HUGE, ram_room=0, disk=None))
    assert (verdict.drop_in.limit, settings.short_side, settings.ram, settings.disk) == ("decode", 256, 0, 0)
    assert verdict.later_epochs == verdict.first_epoch


def test_data_that_does_not_fit_is_kept_as_bytes_and_not_shrunk():
    settings, verdict = consult(figures(rows=10_000_000))
    assert (settings.store, settings.short_side, settings.disk) == ("bytes", None, 500 * GB)
    assert verdict.later_epochs.requests == pytest.approx(5_200_000, rel=0.01) and "48%" in verdict.notes[0]


def test_a_slow_disk():
    settings, verdict = consult(figures(rows=1_000_000, disk=Disk(0, 500 * GB, GB // 8, GB // 5)))
    assert (settings.store, verdict.first_epoch.limit) == ("bytes", "disk")
    settings, verdict = consult(figures(rows=1_000_000, disk=Disk(0, 500 * GB, GB // 50, GB // 50)))
    assert not settings.disk and "S3 is the quicker" in " ".join(verdict.notes)


def test_the_budget_spares_what_the_cache_holds():
    assert consult(figures(disk=Disk(200 * GB, 500 * GB, GB, GB)))[0].disk > 213 * GB
    assert consult(figures(disk=Disk(151 * GB, 151 * GB, GB, GB)))[0].disk >= 151 * GB


def test_floats_can_make_the_copy_the_limit():
    settings, verdict = consult(figures(gpu=Gpu("slow", GB / 2, 2 * GB)))
    assert (verdict.drop_in.limit, verdict.first_epoch.limit, settings.device) == ("copy", "decode", "cuda")


def test_the_batches_fit_in_shared_memory():
    settings, _ = consult(figures(free_shm=100_000_000))
    assert (settings.workers, settings.prefetch_factor) == (5, 1)


def test_a_trial_outranks_the_stages():
    _, verdict = consult(figures(), Trial(cold=900, warm=7000, network_share=0.7))
    assert (verdict.first_epoch.limit, verdict.first_epoch.expected) == ("network", 900)
    assert verdict.drop_in.limit == "network"
    assert verdict.later_epochs.expected == pytest.approx(7000)
    assert consult(figures(rows=900), Trial(900, 7000, 0, start_seconds=2))[1].first_epoch.expected == 300
    assert "Bus error." in consult(figures(), "Bus error.")[1].notes[-1]


@pytest.mark.parametrize("size", [1, 110_000, 3_000_000, 10**9])
def test_the_probes_read_a_bounded_amount(size):
    assert 0 < sum(gets_by_concurrency(size).values()) * size <= 2 * GB


@given(
    rows=st.integers(1, 10**8),
    size=st.integers(1, 10**9),
    latency=st.floats(1e-4, 5),
    images=st.sampled_from([PHOTO, HUGE, None]),
    ram_room=st.integers(0, 10**12),
    free_shm=st.none() | st.integers(0, 10**11),
    disk=st.none()
    | st.builds(Disk, st.just(0), st.integers(0, 10**13), st.floats(1e5, 1e10), st.floats(1e5, 1e10)),
)
def test_any_machine_gets_code_with_budgets_that_fit(**machine):
    settings, verdict = consult(given := figures(**machine))
    code = as_code(settings, given, 'a "b"\n.parquet', S3Options(profile="it's"), None)
    compile(code, "pasted", "exec")
    cache = eval(code.partition("cache = ")[2].partition("\n")[0] or "Cache()", {"Cache": Cache})
    assert cache.ram == settings.ram <= given.host.ram_room
    assert cache.disk == settings.disk <= (given.host.disk.room if given.host.disk else 0)
    assert verdict.first_epoch.expected > 0 < verdict.later_epochs.expected
    assert 0 <= verdict.later_epochs.requests <= given.data.rows
