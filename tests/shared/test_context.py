"""What the pieces of one model share, and how they find it."""

import copy
import gc
import weakref

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._shared.context import Footprint, context_of, unwrap
from lightning_efficient.trainer.run import step_context
from tests.stack import Stack
from tests.trainers import loader, make_trainer


def look_through_wrappers():
    module, scaler = nn.Linear(1, 1), GradScaler("cpu", init_scale=8)
    context_of(module).scaler = scaler
    ddp = DistributedDataParallel(module)
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    assert unwrap(torch.compile(module)) == (module, None)
    assert unwrap(torch.compile(ddp)) == (module, ddp)
    for model in (ddp, DistributedDataParallel(torch.compile(module)), fabric.setup(module)):
        context = context_of(model)
        assert unwrap(model).module is module
        assert (context.world_size, context.loss_scale()) == (2, 8)
        assert context.peers(torch.device("cpu")).sum(torch.ones(())) == 2


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # in torch.compile
def test_every_wrapper_leads_to_the_same_module_and_scale(ranks):
    ranks(2).run(look_through_wrappers)


def sum_in_a_group():
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    module = nn.Linear(1, 1)
    wrapped = context_of(DistributedDataParallel(module, process_group=groups[dist.get_rank() > 0]))
    bare = context_of(module)  # as another piece may ask, in the middle of a step
    bare.overflow_sources = ["bias"]
    assert (bare.world_size, wrapped.overflow_sources) == (1, ["bias"])
    return wrapped.peers(torch.device("cpu")).sum(torch.tensor(10 ** dist.get_rank())).item()


def test_the_group_is_the_wrappers_whoever_else_asks(ranks):
    assert ranks(3).run(sum_in_a_group) == [1, 110, 110]


def test_a_context_keeps_nothing_alive_and_is_not_copied():
    module, scaler = nn.Linear(1, 1), GradScaler("cpu", init_scale=8)
    scaler.model, context_of(module).scaler = module, scaler
    assert context_of(copy.deepcopy(module)).loss_scale() == 1
    alive = weakref.ref(module)
    del module, scaler
    gc.collect()
    assert alive() is None


def test_only_a_module_has_a_context():
    with pytest.raises(TypeError, match=r"`model` must be a torch\.nn\.Module"):
        context_of(torch.optim.SGD(nn.Linear(1, 1).parameters()))


class Asks(Stack):
    def on_train_start(self):
        context = step_context(self.trainer)
        self.seen = context.world_size, context.loss_scale(), context_of(self).world_size


class OwnReduction(L.pytorch.strategies.DDPStrategy):
    def configure_ddp(self):
        self.model.blocks[0] = DistributedDataParallel(self.model.blocks[0])

    def teardown(self):
        self.model.blocks[0] = self.model.blocks[0].module


def ask_under_several_trainers():
    model, seen = Asks(), []
    stock = MixedPrecision("16-mixed", "cpu", GradScaler("cpu", init_scale=8))
    for settings in ({"plugins": stock}, {}, {"strategy": OwnReduction()}):
        make_trainer(**settings).fit(model, loader([0]))
        seen.append(model.seen)
    return seen


def test_a_trainer_gives_its_own_ranks_and_stock_scaler(ranks):
    assert ranks(2).run(ask_under_several_trainers)[0] == [(2, 8, 2), (2, 1, 2), (2, 1, 2)]


def test_declared_memory_lasts_until_it_is_withdrawn_or_its_owner_dies():
    class Piece:
        def footprint(self):
            return Footprint(lasting=8)

    model, first, second = nn.Linear(1, 1), Piece(), Piece()
    context_of(model).declare_memory("first", first.footprint)
    context_of(model).declare_memory("second", second.footprint)
    assert context_of(model).footprints() == dict.fromkeys(["first", "second"], Footprint(8))
    assert not context_of(nn.Linear(1, 1)).footprints()
    context_of(model).declare_memory("first", None)
    del second
    assert not context_of(model).footprints()
