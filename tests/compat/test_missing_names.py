"""A release that lacks a private name, or a build that lacks ``torch.distributed``."""

import ast
import contextlib
import importlib
import re
import sys
from operator import attrgetter

import lightning as L
import pytest
import torch
from torch import nn

import lightning_efficient as le
from lightning_efficient._compat import fsdp
from lightning_efficient._compat.requirements import NEEDS
from tests.commands import ROOT, python
from tests.plain_features import FEATURES
from tests.ranks import Ranks
from tests.sharded.models import SHARDS, Network, run, shard
from tests.stack import Stack, pieces
from tests.trainers import loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.* has nothing to do")
TORCH = re.escape(f"torch {torch.__version__} does not have")


def remove(patch, path):
    owner, _, name = path.rpartition(".")
    patch.delattr(attrgetter(owner)(torch) if owner else torch, name)


@pytest.mark.parametrize(
    ("path", "refused"),
    [
        ("_amp_foreach_non_finite_check_and_unscale_", ["Loss scaling"]),
        (
            "nn.parallel.DistributedDataParallel._active_ddp_module",
            ["Gradient accumulation", "Gradient compression"],
        ),
        ("autograd._enable_profiler_legacy", ["Planning for a memory budget"]),
        ("_assert_async", ["Gradient compression", "Update compression"]),
    ],
)
def test_only_the_features_that_need_a_name_fail(monkeypatch, path, refused):
    remove(monkeypatch, path)
    for feature, use in FEATURES.items():
        message = f"{feature} needs .*{TORCH}.*{path.split('.')[-1]}"
        refusal = pytest.raises(RuntimeError, match=message)
        with refusal if feature in refused else contextlib.nullcontext():
            use(le)


def import_without_the_names_of_checkpointing():
    for name in [name for name in sys.modules if name.startswith("lightning_efficient")]:
        del sys.modules[name]
    with pytest.MonkeyPatch.context() as patch:
        remove(patch, "utils._python_dispatch.TorchDispatchMode")
        remove(patch, "_C._dynamo.eval_frame.set_code_exec_strategy")
        package = importlib.import_module("lightning_efficient")
        assert package is not le
        with pytest.raises(RuntimeError, match=f"Activation checkpointing needs .*{TORCH}"):
            FEATURES["Activation checkpointing"](package)
        FEATURES["Loss scaling"](package)


def test_the_package_imports_without_the_names_that_it_reads_on_import():
    with contextlib.closing(Ranks(1, backend=None)) as process:
        process.run(import_without_the_names_of_checkpointing)


def test_a_name_of_the_trainer_is_missed_before_the_first_batch(monkeypatch):
    trainer = make_trainer(**pieces(["accumulation"]))
    monkeypatch.delattr(type(trainer.fit_loop.epoch_loop.automatic_optimization), "_training_step")
    with pytest.raises(RuntimeError, match=f"accumulation needs .* Lightning {L.__version__} "):
        trainer.fit(Stack(), loader([None]))


def without_names_of_instances(shape):
    ddp = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    del ddp._use_python_reducer
    le.LossScaler(ddp)
    with pytest.raises(RuntimeError, match=f"Gradient compression needs .*{TORCH}.*python_reducer"):
        le.compress_gradients(ddp, torch.optim.SGD(ddp.parameters()))

    network = shard(Network(), shape)
    for group in fsdp.parameter_groups(network):
        del group._post_forward_indices
    le.LossScaler(network)
    with pytest.raises(RuntimeError, match=f"Activation checkpointing needs .*{TORCH}"):
        le.checkpoint_modules(network)
    for group in fsdp.parameter_groups(network):
        del group._all_reduce_hook
    with pytest.raises(RuntimeError, match=f"Support for FSDP2 needs .*{TORCH}"):
        le.LossScaler(network)


def test_names_that_only_instances_have_are_missed_too(ranks):
    run(ranks, SHARDS, without_names_of_instances)


# Python's, those without which torch has no modules, those that the code first tests for, and
# those that are reached on the way to a listed one.
UNLISTED = {
    *("_getframe", "_asdict", "_replace", "_modules", "_buffers", "_parameters"),
    *("_optimizer", "_forward_cache", "_unsharded_param", "_module_state_mapping"),
    *("_get_fsdp_state", "_fsdp_param_group"),
}


def test_every_private_name_is_listed_in_needs():
    listed = set(re.findall(r"\w+", str(NEEDS))) | UNLISTED
    for path in ROOT.glob("lightning_efficient/_compat/*.py"):
        read = {
            node.attr
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        }
        assert {name for name in read if re.match("_[^_]", name)} <= listed, path


@pytest.mark.slow
def test_one_device_trains_without_torch_distributed(tmp_path):
    assert "trained" in python("-m", "without_distributed", cwd=tmp_path)
