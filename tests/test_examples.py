"""Each example, at a tiny size."""

import copy
import re

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import BertConfig, BertModel

from examples import contrastive, demo, finetune, gan, muon, out_of_memory
from examples.language_model import Lines, line_loss, standard_library_text
from tests.commands import on_new_ranks, python
from tests.trainers import make_trainer


def numbers(pattern, text):
    found = re.search(pattern, text)
    assert found, text
    return [float(group.replace(",", "")) for group in found.groups()]


@pytest.mark.slow
def test_demo_on_a_users_text(tmp_path):
    (tmp_path / "my text.txt").write_text("Grüße aus Köln.\r\n" * 300, encoding="utf-16")
    output = python("-m", "examples.demo", "--steps", 8, "--text", "my text.txt", cwd=tmp_path)
    before, after = numbers(r"Validation loss: (\S+) -> (\S+)", output)
    assert after < before - 0.5
    assert numbers(r"Steps skipped +\d+ of (\d+)", output) == [8]
    assert numbers(r"Memory of a step .* (\d+)% of", output)[0] <= 70
    if torch.cuda.device_count() != 1:
        assert numbers(r"(\S+)x fewer than", output)[0] > 20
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


def torchrun(example, *arguments, cwd):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(*launcher, *local, "-m", f"examples.{example}", *arguments, cwd=cwd)


@pytest.mark.slow
def test_plain_loop_under_torchrun(tmp_path):
    output = torchrun("plain_loop", "--steps", 10, cwd=tmp_path)
    loss, ratio = numbers(r"Loss (\S+);.*\((\S+)x fewer", output)
    assert loss < 5  # an untrained model's is 5.7
    assert ratio > 20
    assert numbers(r"(\d+) steps, (\d+) skipped", output)[0] == 10
    assert numbers(r"Measured peak .* (\d+)%", output)[0] <= 70


@pytest.mark.slow
def test_fabric(tmp_path):
    output = on_new_ranks(2, "examples.fabric", "--steps", 20, cwd=tmp_path)
    loss, ratio = numbers(r"Loss (\S+);.*\((\S+)x fewer", output)
    assert loss < 4.5
    assert ratio > 20


@pytest.mark.slow
def test_sharded(tmp_path):
    output = on_new_ranks(4, "examples.sharded", "--steps", 10, cwd=tmp_path)
    loss, ratio = numbers(r"Loss (\S+);.*\((\S+)x fewer", output)
    assert loss < 5
    assert ratio > 10  # with the link test, in ten steps


def muon_gradient_on_a_rank():
    torch.manual_seed(0)
    model, lines = muon.MuonModel(micro_batch_size=3), Lines(standard_library_text()[:999], 64)
    whole = copy.deepcopy(model.double().network)
    line_loss(whole, next(iter(DataLoader(lines, 16)))).backward()
    trainer = make_trainer(limit_train_batches=1)
    trainer.fit(model, DataLoader(lines, 8, sampler=range(trainer.global_rank, 16, 2)))
    assert trainer.global_step == 2
    for ours, true in zip(model.parameters(), whole.parameters(), strict=True):
        assert not torch.equal(ours, true)
        torch.testing.assert_close(ours.grad, true.grad, rtol=1e-5, atol=1e-8)


def test_muon_steps_on_the_gradient_of_the_big_batch(ranks):
    ranks(2).run(muon_gradient_on_a_rank)


def test_muon(run_main):
    assert numbers(r"Loss (\S+)", run_main(muon, "--steps", 20))[0] < 4


def test_plain_ddp(tmp_path):
    output = on_new_ranks(2, "examples.plain_ddp", "--steps=40", "--save=saved.pt", cwd=tmp_path)
    loss, ratio = numbers(r"Loss (\S+);.*\((\S+)x fewer", output)
    assert loss < 4
    assert ratio > 15  # with the link test and the save
    assert torch.load(tmp_path / "saved.pt", weights_only=True)["compression"][
        "thresholds"
    ].keys() == {"relative"}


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


@pytest.mark.slow
def test_contrastive(run_main, with_tokenizer):
    shape = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=4, num_hidden_layers=3, **shape)).save_pretrained(
        with_tokenizer
    )
    arguments = "--model", with_tokenizer, "--budget-mib", 3, "--length", 32, "--steps", 3
    output = run_main(contrastive, *arguments)
    fitting, size = numbers(r"holds (\d+) pairs whole. Each batch had (\d+)", output)
    assert size == 16 * fitting
    assert numbers(r"Measured peak +(\S+) MiB", output)[0] <= 3


def test_one_line_makes_it_fit(run_main, tiny_gpt):
    output = run_main(out_of_memory, "--model", tiny_gpt, "--device-memory", "4MiB", "--steps", 2)
    before, after = numbers(r"(?s)Without the line: (\S+) MiB.*With it: +(\S+) MiB", output)
    assert before > 4 >= after
    assert numbers(r"differ by (\S+)", output)[0] < 1e-5


def test_finetune(run_main, tiny_gpt):
    output = run_main(finetune, "--model", tiny_gpt, "--steps", 2)
    assert numbers(r"Measured peak .* (\d+)%", output)[0] <= 80
    assert 0.5 < numbers(r"last window: (\S+)", output)[0] < 2
