"""Tests of the examples for inference, timm, the Trainer, CLIP, diffusion and VLMs, with tiny models."""

import json
import re
import runpy
import shutil
import sys

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from s3stream import S3ImageDataset, build_index
from tests.examples import embedding
from tests.support.archives import tar_of
from tests.support.data import ROOT, SOURCE, class_folders, cli_here, encode, run_python
from tests.support.loading import torchrun, torchrun_command
from tests.support.markers import needs_transformers

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
COLOURS = ["red", "green", "blue", "yellow", "white", "black", "purple", "cyan"]
WORDS = ["<pad>", "<end>", "<image>", "a", "square", *COLOURS]
TINY_TEXT = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1, **TINY}


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Return a function that runs an example in this process, which saves its imports, and returns stdout."""
    monkeypatch.chdir(tmp_path)

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / example))["main"]()
        return capsys.readouterr().out

    return run


def test_embedding_does_each_image_once_after_a_kill(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    s3.put(files := embedding.photos(40))
    arguments = [SOURCE, output := tmp_path / "output", *embedding.SMALL]
    script = embedding.with_a_tiny_model("embed.py", tmp_path, kill_at_batch=4)
    killed = run_python(torchrun_command(2, "--start-method", "fork", "--run-path", script, *arguments)[1:])
    assert "SIGKILL" in killed.stderr, killed.stderr
    done = pq.read_table(output)["key"].to_pylist()
    assert 0 < len(done) <= 8

    (output / "_half-written.tmp").write_bytes(b"PAR1")
    s3.wait_until_idle()
    s3.clear_log()
    torchrun(3, script := embedding.with_a_tiny_model("embed.py", tmp_path), *arguments)
    embedding.assert_each_is_embedded_once(files, output)
    fetched = {request.key.removeprefix("train/") for request in s3.requests if request.key}
    assert fetched == files.keys() - done

    last = torchrun(2, script, *arguments)  # One rank has only the broken image left, and one has nothing.
    assert sorted(re.findall(r"(\d+) embedded, (\d+) unreadable", last)) == [("0", "0"), ("0", "1")]
    embedding.assert_each_is_embedded_once(files, output)


def test_timms_recipe_runs_through_its_own_loader(s3, run_example):
    s3.put(class_folders(9))
    stdout = run_example(
        "train_timm.py", SOURCE, SOURCE, "--model=test_vit", "--epochs=2", "--batch-size=4", "--workers=1"
    )
    assert re.fullmatch(r"epoch 0: \d of 9 correct\nepoch 1: \d of 9 correct\n", stdout)


@needs_transformers
def test_the_trainer_resumes_within_an_epoch_to_the_same_weights(s3, run_example, tmp_path):
    from safetensors.torch import load_file
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    ViTModel(ViTConfig(image_size=16, patch_size=8, **TINY)).save_pretrained("tiny")
    ViTImageProcessor().save_pretrained("tiny")
    s3.put(class_folders(12))
    arguments = [SOURCE, "--model=tiny", "--size=16", "--epochs=2", "--batch-size=3", "--save-steps=5"]
    run_example("train_transformers.py", *arguments, "--output=whole")
    shutil.copytree("whole/checkpoint-5", "resumed/checkpoint-5")
    s3.wait_until_idle()  # The loader has read ahead for a third epoch.
    s3.clear_log()
    run_example("train_transformers.py", *arguments, "--output=resumed")
    assert len({request.key for request in s3.requests if request.key}) == 9
    whole, resumed, saved = (
        load_file(f"{folder}/model.safetensors") for folder in ("whole", "resumed", "whole/checkpoint-5")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert not torch.equal(saved["classifier.weight"], whole["classifier.weight"])


def tiny_tokenizer(**options):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 1)])
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", model_input_names=names, **options
    )


def upload_captioned_shards(s3, sizes=((24, 20),)):
    for shard in range(2):
        members = {}
        for number, colour in enumerate(COLOURS[shard::2]):
            members[f"{number}.jpg"] = encode(Image.new("RGB", sizes[number % len(sizes)], colour))
            members[f"{number}.txt"] = f"a {colour} square".encode()
        s3.put({f"{shard}.tar": tar_of(members)})


def losses_in(stdout):
    return [float(loss) for loss in re.findall(r"loss (\S+)", stdout)]


@needs_transformers
def test_clip_learns_the_captions_in_tar_shards(s3, run_example):
    from transformers import CLIPConfig

    tiny_tokenizer().save_pretrained("tiny")
    vision = {"image_size": 16, "patch_size": 16, **TINY}
    CLIPConfig(text_config=TINY_TEXT, vision_config=vision, projection_dim=16).save_pretrained("tiny")
    upload_captioned_shards(s3)
    build_index(SOURCE, "shards.parquet")
    stdout = run_example(
        "train_clip.py", "shards.parquet", "--model=tiny", "--epochs=30", "--batch-size=8", "--lr=0.003"
    )
    losses = losses_in(stdout)
    assert len(losses) == 30 and losses[-1] < 1  # Captions that came in another order would leave it at 2.08.


@pytest.fixture
def tiny_sdxl(s3, run_example):
    """Save a model in "tiny", index shards of three shapes, and return the arguments that suit both."""
    diffusers = pytest.importorskip("diffusers")
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    small = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=1,
        cross_attention_dim=32,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 16,
        **small,
    )
    vae = diffusers.AutoencoderKL(3, 3, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, **small)
    text = CLIPTextConfig(projection_dim=16, **TINY_TEXT)
    encoders = CLIPTextModel(text), CLIPTextModelWithProjection(text)
    tokenizers = [tiny_tokenizer(model_max_length=6)] * 2
    pipeline = diffusers.StableDiffusionXLPipeline(
        vae, *encoders, *tokenizers, unet, diffusers.DDPMScheduler()
    )
    pipeline.save_pretrained("tiny")
    upload_captioned_shards(s3, [(24, 24), (40, 20), (20, 40)])
    build_index(SOURCE, "shards.parquet", sizes=True)
    return ["--model=tiny", "--side=16", "--step=4"]


@needs_transformers
def test_diffusion_trains_on_buckets_on_two_ranks(tiny_sdxl, tmp_path):
    from safetensors.torch import load_file

    script = ROOT / "examples/train_diffusion.py"
    stdout = torchrun(2, script, "shards.parquet", *tiny_sdxl, "--batch-size=4", "--workers=1", cwd=tmp_path)
    (first, steps), (second, other_steps) = re.findall(r"(\d+) images in (\d+) steps", stdout)
    assert (int(first) + int(second), steps, other_steps) == (8, "2", "2")  # One of three batches is halved.
    before, after = (
        load_file(f"{folder}/diffusion_pytorch_model.safetensors") for folder in ("tiny/unet", "unet")
    )
    assert after["conv_in.weight"].isfinite().all()
    assert not torch.equal(before["conv_in.weight"], after["conv_in.weight"])


@needs_transformers
def test_latents_are_written_to_shards_and_trained_from(s3, tiny_sdxl, run_example, tmp_path):
    assert run_example("encode_latents.py", "shards.parquet", "latents", *tiny_sdxl) == "8 latents\n"
    s3.put({path.name: path.read_bytes() for path in (tmp_path / "latents").iterdir()}, "latents/")
    flags = ["--include", "*.npy", "--json-columns", "bucket,original_size,crop_offset"]
    assert cli_here("index", "s3://data/latents/", *flags, "-o", "latents.parquet").returncode == 0
    written = S3ImageDataset("latents.parquet", decoder=len, target=["txt", "bucket", "original_size"])
    assert ("a blue square", "12x20", [20, 40]) in [
        (*target[:2], target[2].tolist()) for _, target in written
    ]
    arguments = ["--latents", "--epochs=6", "--batch-size=4", "--workers=0", "--lr=0.01"]
    stdout = run_example("train_diffusion.py", "latents.parquet", *tiny_sdxl, *arguments)
    assert stdout.count("8 images in 3 steps") == 6
    assert losses_in(stdout)[-1] < 0.9  # A model that ignores its input cannot get below 1.


@needs_transformers
def test_a_vision_language_model_learns_to_name_colours(s3, run_example):
    import transformers

    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=16, **TINY)
    text = transformers.LlamaConfig(num_key_value_heads=1, **TINY_TEXT)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=2, vision_feature_layer=-1
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained("tiny")
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size=16, crop_size=16),
        tiny_tokenizer(additional_special_tokens=["<image>"]),
        patch_size=16,
        chat_template="{% for m in messages %}{% for c in m.content %}{{ c.text or '<image>' }} "
        "{% endfor %}{% endfor %}",
    ).save_pretrained("tiny")

    def chat(question, answer):
        return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}

    s3.put({f"c/{colour}.jpg": encode(Image.new("RGB", (24, 20), colour)) for colour in COLOURS[:4]})
    rows = [chat("<image>\na", colour) | {"image": f"c/{colour}.jpg"} for colour in COLOURS[:4]]
    s3.put({"chats.json": json.dumps([*rows, chat("square", "square")]).encode()}, "")
    arguments = ["--model=tiny", "--epochs=100", "--batch-size=5", "--workers=1", "--lr=0.01"]
    stdout = run_example("train_vlm.py", SOURCE, "s3://data/chats.json", *arguments)
    assert losses_in(stdout)[-1] < 0.3  # Guessing the colours would leave it at 0.4.
