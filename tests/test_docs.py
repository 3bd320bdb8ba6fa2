"""The Python blocks of each page run, in order, and the pages' links lead somewhere."""

import contextlib
import re

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from examples.language_model import Block
from tests.commands import ROOT, python
from tests.sharded.models import weights_of

README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


class Tagger(L.LightningModule):
    """What the pages call ``model``."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(width=8, heads=2) for _ in range(8))

    def forward(self, batch):
        x = batch["inputs"]
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(x.flatten(0, 1).float(), batch["labels"].flatten())

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def run_page(page, folder):
    """Returns whether the page's model was trained."""
    samples = StackDataset(inputs=torch.randn(64, 32, 8), labels=torch.randint(8, (64, 32)))
    names = {"L": L, "torch": torch, "nn": nn, "model": Tagger()}
    names["train_loader"] = DataLoader(samples, batch_size=4)
    with contextlib.chdir(folder), contextlib.redirect_stdout(None):
        for block in code_of(page):
            exec(compile(block, page, "exec"), names)
    return not torch.equal(weights_of(names["model"]), weights_of(Tagger()))


@pytest.mark.sweep
@pytest.mark.skipif(torch.cuda.is_available(), reason="the pages' Trainers would choose the GPU")
@pytest.mark.parametrize("page", [*filter(code_of, MANUAL)], ids=lambda page: page.name)
def test_code_runs(page, ranks, tmp_path):
    if "devices=4" in "".join(code_of(page)):
        assert ranks(4).run(run_page, page, tmp_path) == [True] * 4
    elif re.search("devices=2|DistributedDataParallel", "".join(code_of(page))):
        assert ranks(2).run(run_page, page, tmp_path) == [True, True]
    else:
        assert run_page(page, tmp_path)


@pytest.mark.slow
def test_the_readme_runs_as_pasted_in_an_empty_folder(tmp_path, tiny_gpt):
    (snippet,) = code_of(README)
    (folder := tmp_path / "run").mkdir()
    # A folder of the hub's name is found first, which spares the download.
    (local := folder / re.search('NAME = "(.*)"', snippet)[1]).parent.mkdir()
    local.symlink_to(tiny_gpt)
    (folder / "train.py").write_text(snippet)
    output = python("train.py", cwd=folder)
    assert "Blocks recomputed  0 of 3" in output
    assert re.findall(r"auto_callbacks: no (.*?)\.", output) == ["automatic gradient compression"]
    (checkpoint,) = map(torch.load, folder.glob("lightning_logs/*/checkpoints/*.ckpt"))
    assert checkpoint["global_step"] == 10


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *MANUAL], ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!http)([^)]+)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_pages_that_the_package_names_exist():
    source = "".join(file.read_text() for file in ROOT.glob("lightning_efficient/**/*.py"))
    links = re.findall(r"docs/\w+\.md(?:#[\w-]+)?", source)
    assert links
    assert [link for link in links if not leads_somewhere(link, README)] == []
