"""The examples, small, against moto; and what Lightning and Accelerate do to the loader."""

import itertools
import json
import subprocess
import sys

import pytest
import torch

from s3stream import DataLoader, Sampler, build_index
from s3stream.errors import UsageError
from tests.data import ROOT, class_folders
from tests.loading import torchrun

pytestmark = pytest.mark.timeout(400)
SMALL = ["--size", 32, "--batch-size", 3]


@pytest.fixture
def index(moto, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.meta.endpoint_url)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    moto.create_bucket(Bucket="examples")
    for key, body in class_folders(11).items():
        moto.put_object(Bucket="examples", Key=key, Body=body)
    build_index("s3://examples", tmp_path / "index")
    return tmp_path / "index"


@pytest.mark.slow
def test_the_torchrun_example_trains_and_carries_on_with_another_number_of_ranks(index, tmp_path):
    script = ROOT / "examples" / "train_resnet50.py"
    for ranks, epoch in ((2, 0), (1, 1)):
        said = torchrun(ranks, script, index, index, *SMALL, "--epochs", epoch + 1, cwd=tmp_path)
        assert said.startswith(f"epoch {epoch}: ") and said.count("epoch") == 1 and " of 11 right" in said


@pytest.mark.slow
def test_the_lightning_example(index, tmp_path):
    command = [
        sys.executable,
        ROOT / "examples" / "train_lightning.py",
        index,
        *SMALL,
        "--devices",
        2,
        "--epochs",
        2,
    ]
    done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "4 steps in 2 epochs" in done.stdout, done.stderr


@pytest.mark.slow
def test_the_accelerate_example(index, tmp_path):
    said = torchrun(2, ROOT / "examples" / "train_accelerate.py", index, *SMALL, "--epochs", 2, cwd=tmp_path)
    assert said.splitlines() == ["epoch 0: 12 samples", "epoch 1: 12 samples"]
    assert torch.load(tmp_path / "resnet18" / "custom_checkpoint_0.pkl")["epoch"] == 2


def test_a_loader_that_accelerate_rebuilds_is_sharded_once(tmp_path):
    (tmp_path / "job.py").write_text("""
import json, accelerate, pytest, s3stream
accelerator = accelerate.Accelerator(cpu=True)
loader = accelerator.prepare(s3stream.DataLoader(range(24), 3, shuffle=True, num_workers=0))
epochs = [[row for batch in loader for row in accelerator.gather(batch).tolist()] for _ in range(2)]
with pytest.raises(s3stream.S3StreamError, match="lose its sharding"):
    list(accelerator.skip_first_batches(s3stream.DataLoader(range(24), num_workers=0), 2))
accelerator.print(json.dumps(epochs))
accelerator.end_training()
""")
    first, second = json.loads(torchrun(2, tmp_path / "job.py"))
    assert sorted(first) == sorted(second) == list(range(24)) and first != second


@pytest.mark.parametrize(
    "setting", [{"device": "cpu"}, {"batch_transform": abs}, {"sampler": Sampler(range(4), locality="node")}]
)
def test_a_rebuild_that_would_drop_a_setting_raises_with_the_recipe(setting):
    from accelerate import Accelerator

    loader = DataLoader(range(4), num_workers=0, **setting)
    with pytest.raises(UsageError, match="leave the loader out of `prepare`"):
        Accelerator(cpu=True).prepare(loader)
    with pytest.raises(UsageError, match="would drop its"):
        list(torch.utils.data.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler))


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_resumes_exactly_and_keeps_our_arguments_when_it_rebuilds(tmp_path):
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def train_dataloader(self):
            return DataLoader(range(18), 2, shuffle=True, seed=1, num_workers=1)

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight * 2

        def predict_step(self, batch):
            return batch.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }

    def fit(callbacks, checkpoint=None):
        model, trainer = (
            Recorder(),
            lightning.Trainer(
                max_epochs=3, callbacks=callbacks, enable_checkpointing=bool(callbacks), **quiet
            ),
        )
        trainer.fit(model, ckpt_path=checkpoint)
        return model.seen

    saving = lightning.pytorch.callbacks.ModelCheckpoint
    whole = fit(
        [
            saving(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1),
            saving(tmp_path, "{epoch}", save_top_k=-1),
        ]
    )
    alone = Recorder().train_dataloader()
    assert whole == [batch.tolist() for _ in range(3) for batch in alone]
    for name, steps in {"step=4": 4, "step=9": 9, "step=13": 13, "epoch=0": 9}.items():
        assert fit([], tmp_path / f"{name}.ckpt") == whole[steps:], name

    loader = DataLoader(range(5), 2, num_workers=0, device="cpu", batch_transform=torch.neg)
    predicted = lightning.Trainer(**quiet).predict(Recorder(), loader)
    assert list(itertools.chain(*predicted)) == [0, -1, -2, -3, -4]
