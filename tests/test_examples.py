"""Each example, at a tiny size."""

import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from examples import demo, finetune, gan
from tests.commands import python


def numbers(pattern, text):
    found = re.search(pattern, text)
    assert found, text
    return [float(group.replace(",", "")) for group in found.groups()]


def test_demo_on_a_users_text(tmp_path):
    (tmp_path / "my text.txt").write_text("Grüße aus Köln.\r\n" * 300, encoding="utf-16")
    output = python("-m", "examples.demo", "--steps", 8, "--text", "my text.txt", cwd=tmp_path)
    before, after = numbers(r"Validation loss +(\S+) -> (\S+)", output)
    assert after < before - 0.5
    assert sum(numbers(r"(\d+) taken, (\d+) skipped", output)) == 8
    peak, unwrapped = numbers(r"(\S+) MiB at the peak, against (\S+) MiB", output)
    assert peak < 0.75 * unwrapped
    if torch.cuda.device_count() != 1:
        assert numbers(r"\((\S+)x fewer", output)[0] > 20
    assert "tensorboard --logdir logs" in output
    assert list(tmp_path.glob("logs/demo/version_0/events.*"))


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"", "has 0 bytes"), (b"x" * 99, "99 bytes")]
)
def test_demo_explains_an_unusable_text(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        demo.read_text(tmp_path / "text")


def test_plain_ddp_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    example = ["-m", "examples.plain_ddp", "--steps", 40, "--save", "saved.pt"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = python(*torchrun, *local, *example, cwd=tmp_path)
    loss, ratio = numbers(r"Loss (\S+);.*\((\S+)x fewer", output)
    assert loss < 4
    assert ratio > 20
    assert torch.load(tmp_path / "saved.pt", weights_only=True)["compression"]["relative"]


@pytest.fixture
def run_main(tmp_path, monkeypatch, capsys):
    def run(example, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", ["example", *map(str, arguments)])
        monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that `seed_everything`'s is undone
        example.main()
        return capsys.readouterr().out

    return run


def test_gan(run_main):
    output = run_main(gan, "--batches", 150)
    steps, skipped = numbers(r"(\d+) steps, (\d+) skipped", output)
    x, y = numbers(r"centre on \((\S+), (\S+)\);", output)
    assert (steps, skipped < 20) == (300, True)
    assert abs(x - 2) + abs(y + 1) < 1.5  # an untrained generator is 3 away


def test_finetune(run_main, tmp_path):
    words = Tokenizer(models.WordLevel({"<end>": 0, "the": 1, "a": 2, "?": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path)
    shape = {"n_embd": 16, "n_layer": 3, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=4, **shape)).save_pretrained(tmp_path)
    output = run_main(finetune, "--model", tmp_path, "--steps", 2)
    assert numbers(r"Measured peak .* (\d+)%", output)[0] <= 80
    assert 0.5 < numbers(r"last window: (\S+)", output)[0] < 2
