"""Frameworks that cycle, shard or fast-forward a loader lose no row and repeat no batch."""

import itertools
import json

import pytest
import torch

from s3stream import DataLoader, S3StreamWarning, Sampler, UsageError
from tests.support.data import ROOT, dataset_of, numbered
from tests.support.framework_ranks import Augmented, train_with_transformers
from tests.support.loading import numbers, requested_rows, rows, run, torchrun
from tests.support.markers import HAS_TRANSFORMERS, needs_transformers

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::transformers")


def fit_on_two_loaders(make_shorter, folder=None, checkpoint=None):
    """Train for three epochs of 12 steps, and return the shorter loader's batches."""
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def train_dataloader(self):
            return [DataLoader(range(48), 4, shuffle=True, seed=0, num_workers=0), make_shorter()]

        def training_step(self, batch):
            self.seen.append(batch[1]["x"].tolist())
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint
    callbacks = [saving(folder, "{step}", save_top_k=-1, every_n_train_steps=1)] if folder else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=3, accelerator="cpu", callbacks=callbacks, enable_checkpointing=bool(folder), **quiet
    )
    trainer.fit(model := Recorder(), ckpt_path=checkpoint)
    return model.seen


@pytest.mark.parametrize("length", [12, 20])
def test_lightning_cycles_a_shorter_loader_with_new_orders_and_resumes_it_exactly(tmp_path, length):
    def make_shorter(num_workers=0):
        return DataLoader(Augmented(length), 4, shuffle=True, seed=1, num_workers=num_workers)

    whole, steps = fit_on_two_loaders(make_shorter, tmp_path), length // 4
    assert len({draw for batch in whole for _, draw in batch}) == 36 * 4
    starts = [12 * epoch + at for epoch in range(3) for at in range(0, 13 - steps, steps)]
    orders = [tuple(row for batch in whole[at : at + steps] for row, _ in batch) for at in starts]
    assert len(set(orders)) == len(orders) and all(sorted(order) == list(range(length)) for order in orders)
    alone = make_shorter()
    for epoch in range(3):
        assert whole[12 * epoch :][:steps] == [batch["x"].tolist() for batch in alone]
    assert fit_on_two_loaders(lambda: make_shorter(num_workers=1)) == whole
    for step in (7, 12, 15, 22):
        assert fit_on_two_loaders(make_shorter, checkpoint=tmp_path / f"step={step}.ckpt") == whole[step:]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": None},
        lambda: {"sampler": torch.utils.data.DistributedSampler(range(5), 1, 0)},
        lambda: {"sampler": torch.utils.data.RandomSampler(range(5))},
    ],
)
def test_lightning_cycles_other_loaders_with_new_augmentation(options):
    seen = fit_on_two_loaders(lambda: DataLoader(Augmented(5), num_workers=0, seed=1, **options()))
    assert len(set(map(str, seen))) == 36


@pytest.mark.parametrize(
    "options, steps",
    [
        (lambda: {"shuffle": True}, 6),
        (lambda: {"sampler": torch.utils.data.DistributedSampler(range(8), 1, 0)}, 8),
    ],
)
def test_fabric_keeps_a_loaded_state_and_a_chosen_epoch(options, steps):
    import lightning

    def make_loader():
        return DataLoader(Augmented(8), 2, seed=1, num_workers=0, **options())

    def train(loader, epochs):
        wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
        return [(batch["x"].tolist(), loader.epoch) for _ in range(epochs) for batch in wrapped]

    whole = train(make_loader(), 4)
    (interrupted := make_loader()).set_epoch(1)
    list(itertools.islice(interrupted, steps - 4))
    (resumed := make_loader()).load_state_dict(interrupted.state_dict())
    assert train(resumed, 3) == whole[steps:]
    (chosen := make_loader()).set_epoch(2)
    assert train(chosen, 2) == whole[8:]


def test_an_unpadded_state_that_names_no_rank_loads_with_a_warning():
    loader = DataLoader(range(8), 2, sampler=Sampler(range(8), 2, 0, pad=False), num_workers=0)
    next(iter(loader))
    state = {name: value for name, value in loader.state_dict().items() if name != "shard"}
    with pytest.warns(S3StreamWarning, match="which rank"):
        loader.load_state_dict(state)
    assert len(list(loader)) == 1


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True, "device": "cpu", "batch_transform": lambda b: {"x": -b["x"]}},
        lambda: {"shuffle": True, "num_workers": 1},
        lambda: {"sampler": torch.utils.data.DistributedSampler(range(32), 1, 0)},
    ],
)
@needs_transformers
def test_the_transformers_trainer_resumes_with_the_batches_of_an_uninterrupted_run(tmp_path, options):
    def make_loader(_):
        return DataLoader(Augmented(32), 4, seed=1, **{"num_workers": 0, **options()})

    whole = train_with_transformers(make_loader, tmp_path)
    assert len(whole) == 24
    for step in (2, 8, 10):
        assert train_with_transformers(make_loader, tmp_path, step) == whole[step:]


def test_skip_first_batches_fetches_no_skipped_row(s3):
    from accelerate import skip_first_batches

    dataset = numbers(s3, 22)
    whole = run(DataLoader(dataset, 4, shuffle=True, seed=1, num_workers=0, persistent_workers=False))
    s3.clear_log()
    with DataLoader(dataset, 4, shuffle=True, seed=1, num_workers=0) as loader:
        loader.set_epoch(0)
        assert run(skip_first_batches(loader, 2)) == whole[2:]
        assert requested_rows(s3) == set(rows(whole[2:])) and loader.epoch == 1


def test_skip_first_batches_refuses_an_order_that_it_cannot_repeat():
    from accelerate import skip_first_batches

    def rest(epoch, **options):
        loader = DataLoader(range(8), 2, num_workers=0, **options)
        if epoch is not None:
            loader.set_epoch(epoch)
        skipping = skip_first_batches(loader, 1)
        assert len(skipping) == 3 and len(skipping.dataset) == 8
        return [batch.tolist() for batch in skipping]

    assert rest(0, shuffle=True, seed=1) != rest(1, shuffle=True, seed=1)
    assert rest(None) == rest(None, sampler=list(range(8))) == [[2, 3], [4, 5], [6, 7]]
    with pytest.raises(UsageError, match="which epoch"):
        rest(None, shuffle=True, seed=1)
    with pytest.raises(UsageError, match="seed="):
        rest(1, shuffle=True)
    with pytest.raises(UsageError, match="no set_epoch"):
        rest(1, sampler=torch.utils.data.RandomSampler(range(8)))


@pytest.mark.filterwarnings("ignore::s3stream.S3StreamWarning")
def test_skip_first_batches_does_not_count_a_batch_that_was_left_out(s3):
    from accelerate import skip_first_batches

    files = numbered(10)
    files |= dict.fromkeys(sorted(files)[2:4], b"bad")
    dataset = dataset_of(s3, files, decoder=int, on_error="skip", max_bad=0.5)
    assert run(DataLoader(dataset, 2, num_workers=0)) == [[0, 1], [4, 5], [6, 7], [8, 9]]
    assert run(skip_first_batches(DataLoader(dataset, 2, num_workers=0), 2)) == [[6, 7], [8, 9]]


@needs_transformers
@pytest.mark.filterwarnings("ignore::s3stream.S3StreamWarning")
def test_the_trainer_resumes_rightly_after_a_batch_of_bad_samples(s3, tmp_path):
    files = numbered(8)
    files |= dict.fromkeys(sorted(files)[:2], b"bad")
    options = {"decoder": int, "sample": {"x": "image"}, "on_error": "skip", "max_bad": 0.5}
    dataset = dataset_of(s3, files, **options)

    def make_loader(_accelerator):
        return DataLoader(dataset, 2, num_workers=0)

    whole = train_with_transformers(make_loader, tmp_path)
    assert len(whole) == 12 and train_with_transformers(make_loader, tmp_path, 2) == whole[2:]


@needs_transformers
def test_the_transformers_trainer_is_noticed_when_it_trains_and_resumes(tmp_path):
    noticed = []

    class Noticing(DataLoader):
        def __iter__(self):
            noticed.append(self._are_steps_counted())
            return super().__iter__()

    def make_loader(_):
        return Noticing(Augmented(16), 4, num_workers=0)

    train_with_transformers(make_loader, tmp_path)
    train_with_transformers(make_loader, tmp_path, 10)
    list(make_loader(None))
    assert noticed == [True, True, True, True, False]


def test_frameworks_on_two_ranks(tmp_path):
    checks = ["accelerate", *(["transformers"] if HAS_TRANSFORMERS else []), "unpadded", "lightning"]
    done = torchrun(2, ROOT / "tests/support/framework_ranks.py", tmp_path, *checks)
    assert json.loads(done.splitlines()[-1]) == checks
