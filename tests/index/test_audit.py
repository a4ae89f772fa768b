"""The commands `s3stream info` and `s3stream check`."""

import json

import pytest

from benchmarks.servers.slow_s3 import StoredObject
from s3stream import Index, build_index
from tests.support.archives import zip_of
from tests.support.data import SOURCE, cli_here, encode, picture, write


@pytest.fixture
def run(monkeypatch, tmp_path):
    """A function that runs a command in `tmp_path`, and returns its exit code and its output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = cli_here(*arguments)
        return done.returncode, done.stdout + done.stderr

    return run


def test_info_reports_classes_sizes_and_cost_without_any_request(s3, run):
    s3.put({f"{'cat' if n < 90 else 'dog'}/{n}.jpg": bytes(n + 1) for n in range(101)})
    build_index(SOURCE, "index")
    s3.clear_log()
    stats = json.loads(run("info", "index", "--json")[1])
    assert stats["classes"] == [{"name": "cat", "rows": 90}, {"name": "dog", "rows": 11}]
    assert stats["sizes"] == {"min": 1, "p50": 51, "p90": 91, "p99": 100, "max": 101}
    assert stats["epoch"] == {"objects": 101, "bytes": 5151, "s3_requests": 101, "dollars": 0.0000404}
    code, output = run("info", "index")
    assert code == 0 and f"cat 90 {'#' * 30}\n" in output and "dog 11 ####\n" in output and not s3.requests
    Index.open("index").select([]).save("empty")
    assert run("info", "empty")[0] == run("check", "empty")[0] == 0


def test_markup_and_escape_codes_in_names_are_printed_as_plain_text(s3, run, tmp_path):
    markup = "[red]\x1b[2J<b>"
    s3.put({f"{markup}.jpg": b"1", f"{markup}2.jpg": b"1"})
    (tmp_path / "labels.csv").write_text(f"id,{markup}\n{markup},{markup}\n{markup}3,a\n")
    results = [
        run("index", SOURCE, "-o", "index", "--labels", "labels.csv"),
        run("info", "index"),
        run("check", "index", "--decode"),
    ]
    assert all("\x1b" not in text and "[red]\\x1b[2J<b>" in text for _, text in results), results


def test_check_finds_each_kind_of_bad_object_and_writes_the_good_rows(s3, run):
    photo = encode(picture())
    s3.put(
        {f"{folder}/{n}.jpg": photo for n in range(7) for folder in ("images", "masks")}
        | {"images/5.jpg": photo[:-99]}
    )
    build_index(SOURCE, "index", pair="mask=masks/{name}")
    assert run("check", "index", "--strict")[0] == 0 and not s3.counts["get"]
    s3.put({"images/new.png": photo, "notes.txt": b"1"})
    assert (run("check", "index")[0], run("check", "index", "--strict")[0]) == (0, 1)
    del s3.objects["train/images/0.jpg"], s3.objects["train/masks/1.jpg"]
    s3.put({"images/2.jpg": photo[::-1], "images/3.jpg": StoredObject(photo, storage_class="GLACIER")})
    code, output = run("check", "index", "--decode", "--json", "-o", "clean")
    found = {
        kind: [url.removeprefix(SOURCE) for url in json.loads(output)[kind]]
        for kind in ("missing", "changed", "undecodable", "new")
    }
    assert code == 1 and found == {
        "missing": ["images/0.jpg", "images/3.jpg", "masks/1.jpg"],
        "changed": ["images/2.jpg"],
        "undecodable": ["images/5.jpg"],
        "new": ["images/new.png"],
    }
    assert Index.open("clean").table["key"].to_pylist() == ["images/4.jpg", "images/6.jpg"]
    assert run("check", "clean", "--decode")[0] == 0


def test_check_names_the_broken_member_of_a_single_archive(run, tmp_path):
    write(tmp_path, {"pets.zip": zip_of({"cat/0.jpg": encode(picture()), "cat/1.jpg": b"broken"})})
    build_index("pets.zip", "index")
    code, output = run("check", "index", "--decode")
    assert code == 1 and f"{tmp_path}/pets.zip/cat/1.jpg: " in output


def test_a_copy_is_checked_by_size(s3, run, tmp_path):
    s3.put({"c/0.jpg": b"0", "c/1.jpg": b"1"})
    build_index(SOURCE, "index")
    Index.open("index", source=write(tmp_path / "copy", {"c/0.jpg": b"0", "c/1.jpg": b"11"})).save("moved")
    assert json.loads(run("check", "moved", "--json")[1])["changed"] == [f"{tmp_path}/copy/c/1.jpg"]
    assert "1 of 2 rows are good" in run("check", "index", "--source", "copy")[1]
    s3.objects.clear()
    code, output = run("check", "index", "-o", "index")
    assert code == 1 and "nothing was written" in output and len(Index.open("index")) == 2
