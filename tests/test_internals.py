"""Each test fails if another library moves a private name that s3stream/internals.py uses."""

import io
import socket
import threading
from datetime import datetime, timezone

import botocore.session
import fsspec
import torch
from botocore.credentials import RefreshableCredentials
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info
from torchvision import models
from torchvision.transforms import v2

from s3stream import internals
from tests.support.data import encode, picture


def test_the_profiler_is_noticed():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert internals.is_profiler_running()
    assert not internals.is_profiler_running()


def test_the_store_of_the_process_group_is_found(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("cuda:gloo", store=store, rank=0, world_size=1)
    try:
        keys = store.num_keys()
        internals.process_group_store().set("key", "value")
        assert store.num_keys() == keys + 1
    finally:
        torch.distributed.destroy_process_group()


def test_the_workers_of_torchs_loader_can_be_found_woken_and_ended():
    loader = DataLoader(range(2), num_workers=2, persistent_workers=True)
    iterator = iter(loader)
    assert len(list(iterator)) == 2
    workers = internals.worker_processes(iterator)
    assert [worker.is_alive() for worker in workers] == [True, True]
    internals.wake_receiver(iterator)
    assert iterator._data_queue._reader.poll() and iterator._data_queue._reader.recv_bytes() == b""
    assert internals.take_persistent_iterator(loader) is iterator
    internals.shut_down_workers(iterator)
    assert not any(worker.is_alive() for worker in workers)
    assert len(list(loader)) == 2 and internals.take_persistent_iterator(loader) is not iterator


def test_a_workers_dataset_can_be_replaced():
    def replace(_):
        internals.set_worker_dataset(get_worker_info(), "another")

    loader = DataLoader(
        [0], num_workers=1, worker_init_fn=replace, collate_fn=lambda _: get_worker_info().dataset
    )
    assert list(loader) == ["another"]


class Watching(torch.utils.data.Dataset):
    """Its first batch lasts until the second batch's indices have been seen."""

    def __init__(self):
        self.seen = None

    def __len__(self):
        return 6

    def __getitems__(self, rows):
        if self.seen is None:
            self.seen, has_seen = [], threading.Event()
            assert internals.watch_index_queue(lambda indices: (self.seen.append(indices), has_seen.set()))
            assert has_seen.wait(60)
        return rows, self.seen[0]


def test_a_worker_sees_its_queued_batches_early_and_still_gets_them_all():
    loader = DataLoader(Watching(), 2, num_workers=1, collate_fn=tuple, persistent_workers=True)
    assert list(loader) == list(loader) == [([0, 1], [2, 3]), ([2, 3], [2, 3]), ([4, 5], [2, 3])]
    assert not internals.watch_index_queue(print)


def test_collation_takes_our_way_of_stacking_or_falls_back_on_torchs():
    samples = [{"x": torch.ones(2), "n": 1}] * 2
    assert internals.collate_with(samples, lambda _: "stacked")["x"] == "stacked"
    expected = torch.utils.data.default_collate(samples)
    torch.testing.assert_close(internals.collate_with(samples, lambda _: None), expected)


def test_a_collation_can_be_registered_and_is_told_from_torchs_own():
    class Box:
        pass

    assert not internals.has_registered_collation("a caption")
    internals.register_collation(Box, lambda boxes, **_: len(boxes))
    assert internals.has_registered_collation(Box())
    assert torch.utils.data.default_collate([Box(), Box()]) == 2


def test_tensors_are_flattened():
    assert internals.flatten_tensors([torch.ones(2, 1), torch.zeros(1)]).tolist() == [1, 1, 0]


def test_torchvision_keeps_its_operations_and_policies_where_we_read_them():
    from torchvision.transforms import v2

    magnitudes_of, is_signed = internals.augmentation_space(v2.RandAugment())["Rotate"]
    assert is_signed and magnitudes_of(3, 8, 8).tolist() == [0, 15, 30]
    assert internals.auto_augment_policies(v2.AutoAugment())[0] == (("Posterize", 0.4, 8), ("Rotate", 0.6, 9))


def test_botocore_keeps_its_mfa_prompt_where_we_set_it():
    session = botocore.session.Session()
    before = dict(vars(provider := session.get_component("credential_provider").get_provider("assume-role")))
    internals.set_mfa_prompt(session, input)
    assert vars(provider).keys() == before.keys() and input in vars(provider).values()


def test_botocore_keeps_the_expiry_where_we_read_it():
    expiry = datetime(2100, 1, 1, tzinfo=timezone.utc)
    credentials = RefreshableCredentials("key", "secret", "token", expiry, dict, "test")
    assert internals.expiry_of(credentials) == expiry


def test_fsspec_reads_urls():
    assert internals.filesystem_options(fsspec.get_filesystem_class("ftp"), "ftp://host/a") == {
        "host": "host"
    }
    assert internals.filesystem_path(fsspec.filesystem("memory"), "memory://a/b") == "/a/b"


def test_plain_image():
    file = Image.open(io.BytesIO(encode(picture(), comment="kept")))
    file.load()
    assert internals.plain_image(file) == file.copy()


def test_has_hooks():
    step = torch.nn.Identity()
    modules = torch.nn.modules.module
    registrations = [step.register_forward_hook, step.register_forward_pre_hook]
    for register in [
        *registrations,
        modules.register_module_forward_hook,
        modules.register_module_forward_pre_hook,
    ]:
        with register(print):
            assert internals.has_hooks(step)
        assert not internals.has_hooks(step)


def test_a_v2_step_is_drawn_and_applied_apart():
    step, image = v2.RandomResizedCrop(8), picture()
    torch.manual_seed(0)
    result = internals.apply_step(step, image, internals.draw_step(step, image))
    torch.manual_seed(0)
    assert result.tobytes() == step(image).tobytes()


def test_classification_preset():
    assert type(models.ResNet18_Weights.DEFAULT.transforms()) is internals.classification_preset()
