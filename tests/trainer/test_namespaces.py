"""``lightning.pytorch``, ``pytorch_lightning`` and Fabric, imported before the package or after."""

import importlib
import shutil
import zipfile

import pytest
import torch
from torch import nn

import lightning_efficient as le
from tests.commands import ROOT, python
from tests.stack import PIECES, pieces, stack_of
from tests.trainers import NAMESPACES, loader, make_trainer

USER = """
import logging, warnings
import {namespace} as pl
logging.getLogger("{namespace}").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", category=pl.utilities.rank_zero.LightningDeprecationWarning)
warnings.formatwarning = lambda message, *_: f"OWN FORMAT {{message}}\\n"
"""
BARE = "import lightning_efficient\n"
PIECE = "from lightning_efficient import GradientAccumulator\n"
UNIFIED = "import lightning\n"
FABRIC = "import lightning_fabric\n"
MIDWAY = """
import sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "lightning.pytorch.core"
                 and __import__("lightning_efficient"))
"""
TRAINING = """
import torch
from {namespace}.cli import LightningCLI
from {namespace}.demos.boring_classes import BoringModel

cli = LightningCLI(BoringModel, args=[
    "fit", "--trainer.max_steps=2", "--trainer.accelerator=cpu", "--trainer.log_every_n_steps=1",
    "--trainer.limit_val_batches=0", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=.",
    "--trainer.plugins+=lightning_efficient.LossScalingPrecision", "--trainer.plugins.init_scale=8",
    "--trainer.callbacks+=lightning_efficient.GradientCompression",
    "--trainer.callbacks+=ActivationCheckpointing", "--trainer.callbacks.modules=layer",
    "--trainer.callbacks+=GradientAccumulator", "--trainer.callbacks.accumulation_steps=3",
])
assert type(cli.trainer) is pl.Trainer
assert cli.trainer.fit_loop.total_batch_idx == 5
pl.utilities.rank_zero_deprecation("SILENCED")
warnings.warn("is kept")
logging.getLogger("{namespace}").setLevel(logging.INFO)
pl.utilities.rank_zero_info("HEARD AGAIN")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("namespace", "order"),
    [
        pytest.param("lightning.pytorch", MIDWAY + USER, id="the package in the middle of unified"),
        pytest.param("lightning.pytorch", BARE + USER, id="the package, then unified"),
        pytest.param("pytorch_lightning", USER + BARE, id="standalone, then the package"),
        pytest.param("pytorch_lightning", BARE + USER, id="the package, then standalone"),
        pytest.param("pytorch_lightning", BARE + UNIFIED + USER, id="the package, then both"),
        pytest.param("pytorch_lightning", FABRIC + PIECE + USER, id="Fabric, a piece, standalone"),
    ],
)
def test_a_script_trains_and_keeps_its_own_logging(tmp_path, namespace, order):
    script = (order + TRAINING).format(namespace=namespace)
    (tmp_path / "train.py").write_text(script)
    output = python("train.py", cwd=tmp_path)
    for silenced in ("GPU available", "nothing to do", "SILENCED"):
        assert silenced not in output
    assert "OWN FORMAT is kept" in output
    assert output.count("HEARD AGAIN") == 1

    run = tmp_path / "lightning_logs" / "version_0"
    tags = (run / "metrics.csv").read_text().partition("\n")[0].split(",")
    assert {tag.partition("/")[0] for tag in tags} >= {"precision", "accumulation", "activations"}
    (checkpoint,) = map(torch.load, run.glob("checkpoints/*.ckpt"))
    assert checkpoint["LossScalingPrecision"]["scale"] == 8
    assert "lightning_efficient.GradientAccumulator" in (run / "config.yaml").read_text()


# A small stand-in for Lightning, whose real import takes seconds, in each way it can be imported.
STAND_IN = {
    "lightning/__init__.py": "import lightning.pytorch\nTrainer = 1",
    "lightning/pytorch/__init__.py": "import circle",
    "lightning/pytorch/cli.py": "",
    "circle.py": "",
    "lightning_efficient/_compat/__init__.py": "",
    "lightning_efficient/__init__.py": (
        "from lightning_efficient._compat.import_hook import import_with_lightning\n"
        "import_with_lightning('lightning_efficient.trainer')"
    ),
    "lightning_efficient/trainer.py": "from lightning import Trainer\nprint('LOADED')",
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("script", "files", "loads"),
    [
        ("import lightning_efficient; importlib.util.find_spec('lightning'); import circle", {}, 0),
        (
            "import lightning_efficient; importlib.util.find_spec('lightning'); import lightning",
            {},
            1,
        ),
        ("import lightning_efficient; import lightning.pytorch.cli", {}, 1),
        ("import lightning_efficient as le; importlib.reload(le); import lightning", {}, 1),
        ("import lightning_efficient.trainer", {}, 1),
        ("import lightning.pytorch.cli", {"circle.py": "import lightning_efficient"}, 1),
        ("import lightning_efficient, lightning", {"lightning_efficient/trainer.py": "1 / 0"}, 0),
    ],
)
def test_the_pieces_load_once_lightning_is_whole(tmp_path, script, files, loads, zipped):
    hook = "lightning_efficient/_compat/import_hook.py", "lightning_efficient/_compat/patches.py"
    path = tmp_path / "site.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in (
            STAND_IN | files | {name: (ROOT / name).read_text() for name in hook}
        ).items():
            archive.writestr(name, text)
    if not zipped:
        shutil.unpack_archive(path, path := tmp_path / "site")
    output = python("-S", "-c", f"import importlib.util; {script}", cwd=tmp_path, path=path)
    assert output.count("LOADED") == loads


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_a_conflict_is_seen_in_either_namespace(namespace):
    scheduler = importlib.import_module(namespace).callbacks.GradientAccumulationScheduler({0: 2})
    trainer = make_trainer(namespace=namespace, **pieces(PIECES, scheduler))
    with pytest.raises(ValueError, match="GradientAccumulationScheduler both set the window"):
        trainer.fit(stack_of(namespace)(), loader([0]))


def set_up_together(fabric, model, optimizer):
    return fabric.setup(model, optimizer)


def set_up_apart(fabric, model, optimizer):
    return fabric.setup_module(model), fabric.setup_optimizers(optimizer)


@pytest.mark.parametrize("set_up", [set_up_together, set_up_apart])
@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize(
    ("argument", "piece", "function"),
    [
        ("callbacks", "GradientAccumulator", "accumulate"),
        ("callbacks", "ActivationCheckpointing", "checkpoint_modules"),
        ("callbacks", "GradientCompression", "compress_gradients"),
        ("plugins", "LossScalingPrecision", "LossScaler"),
    ],
)
def test_fabric_is_told_which_function_to_use(package, set_up, argument, piece, function):
    def take_a_step():
        settings = {argument: [getattr(le, piece)()]}
        fabric = importlib.import_module(package).Fabric(accelerator="cpu", **settings)
        model = nn.Linear(1, 1)
        model, optimizer = set_up(fabric, model, torch.optim.SGD(model.parameters()))
        fabric.backward(model(torch.ones(1)).sum())
        optimizer.step()

    with pytest.raises(
        TypeError, match=rf"{piece} needs a Trainer.*lightning_efficient.{function}\("
    ):
        take_a_step()
    assert callable(getattr(le, function))
