"""Tests that the examples in the README and docs/ run, in order, against moto, and that links resolve."""

import io
import json
import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import clouds
from tests.support.archives import tar_of
from tests.support.data import ROOT, class_folders, cli_here, encode, picture
from tests.support.detection import coco_files, voc_files, yolo_files

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page):
    return re.findall(r"^```(sh|python|json)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def bucket(moto):
    array = io.BytesIO()
    np.save(array, np.zeros(3))
    moto.create_bucket(Bucket="my-bucket")
    moto.put_object(Bucket="my-bucket", Key="arrays/a/0.npy", Body=array.getvalue())
    for split, classes in (("train", ("cat", "dog", "emu")), ("val", ("cat", "emu"))):
        for key, body in class_folders(9, classes).items():
            moto.put_object(Bucket="my-bucket", Key=f"{split}/{key}", Body=body)
    dogs = {f"dogs/train/{n:03d}.jpg": encode(picture(n)) for n in range(4)}
    dogs["dogs/labels.csv"] = b"id,breed,age\n000,pug,1\n001,collie,2\n002,pug,3\n003,pug,4\n"
    roads = {"roads/images/0.jpg": encode(picture()), "roads/masks/0.png": encode(picture(mode="L"), "PNG")}
    for key, body in (dogs | roads).items():
        moto.put_object(Bucket="my-bucket", Key=key, Body=body)
    for folder, files in {"coco": coco_files(), "yolo": yolo_files(), "voc": voc_files()}.items():
        for key, body in files.items():
            moto.put_object(Bucket="my-bucket", Key=f"{folder}/{key}", Body=body)
    chats = [{"image": "cat/0000.jpg", "conversations": []}, {"conversations": []}]
    moto.put_object(Bucket="my-bucket", Key="llava.json", Body=json.dumps(chats))
    parquet = io.BytesIO()
    pq.write_table(pa.table({"images": [[{"bytes": encode(picture()), "path": None}] * 2]}), parquet)
    moto.put_object(Bucket="my-bucket", Key="cauldron/train-0.parquet", Body=parquet.getvalue())
    partners = {"0.cls": b"1", "0.txt": b"a dog", "0.json": b'{"aesthetic": 6.5}'}
    shard = tar_of({"0.jpg": encode(picture()), **partners})
    moto.put_object(Bucket="my-bucket", Key="shards/000.tar", Body=shard)
    return moto.meta.endpoint_url


@pytest.fixture
def other_clouds(monkeypatch):
    with (
        clouds.isolated_from_clouds(monkeypatch),
        clouds.ThreadedGoogle() as google,
        clouds.ThreadedAzure() as azure,
        clouds.running_hub() as hub,
    ):
        for server, prefix in ((google, "train/"), (azure, "train/"), (hub, "data/")):
            server.put(class_folders(3), prefix)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", google.url)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", clouds.connection_string(azure.url))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, bucket, tmp_path, monkeypatch, request):
    if page.name == "clouds.md":
        request.getfixturevalue("other_clouds")
    if page.name == "gpu.md":
        pytest.importorskip("torchcodec")
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in code_blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "json":
            assert json.loads(code)
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                done = cli_here(*arguments)
                assert (program, done.returncode, done.stderr) == ("s3stream", 0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [heading.replace(" ", "-") for heading in headings]
