"""Loss scaling on shards, against one unsharded process."""

import importlib

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lightning_efficient as le
from tests.sharded.models import (
    HYBRID,
    SHARDS,
    Network,
    Sharded,
    ShardedHooks,
    batch_of,
    gradients_of,
    mesh_of,
    on_meshes,
    run,
    shard,
    sharded_trainer,
    weights_of,
)
from tests.trainers import NAMESPACES, loader, make_trainer

DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
CULPRIT = "network.blocks.2.down.weight"


def poison_last_shard(parameter):
    """After the reduction, so that only one rank of all can see it."""
    if dist.get_rank() == dist.get_world_size() - 1:
        parameter.grad.to_local()[-1, -1] = torch.inf


class Overflowing(ShardedHooks):
    bad_batches = (1,)

    def training_step(self, batch, batch_idx):
        self.index = batch["index"]
        return super().training_step(batch, batch_idx)

    def backward(self, loss):
        loss.backward()
        if self.index in self.bad_batches:
            poison_last_shard(self.get_parameter(CULPRIT))


def overflowing(namespace=NAMESPACES[0]):
    return type("Model", (Overflowing, importlib.import_module(namespace).LightningModule), {})


def own_batches(indices):
    return loader([batch_of(index, dist.get_rank()) | {"index": index} for index in indices])


def backward_over_ranks(network, index, dtype=None, scale=1.0):
    ranks = dist.get_world_size()
    for rank in range(ranks):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = network(batch_of(index, rank))
        (loss * scale).backward()
    return 1 / (scale * ranks)


def clip_and_skip(shape, precision, algorithm, namespace):
    plugin, limit = le.LossScalingPrecision(precision, init_scale=256), 0.05
    model = overflowing(namespace)(shape)
    clipping = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    trainer = sharded_trainer(namespace=namespace, plugins=[plugin], **clipping)
    trainer.fit(model, own_batches(range(4)))

    plain, is_scaled = Network(), precision == "16-mixed"
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for index, scale in [(0, 256), (2, 128), (3, 128)]:
        optimizer.zero_grad()
        factor = backward_over_ranks(plain, index, DTYPES[precision], scale if is_scaled else 1)
        for parameter in filter(lambda each: each.requires_grad, plain.parameters()):
            parameter.grad *= factor
        getattr(torch.nn.utils, f"clip_grad_{algorithm}_")(plain.parameters(), limit)
        optimizer.step()
    moved, expected = (weights_of(each) - weights_of(Network()) for each in (model, plain))
    assert (moved - expected).norm() < 5e-3 * expected.norm()
    counts = plugin.statistics()
    assert (counts.total_steps, counts.skipped_steps) == (4, 1)
    assert counts.loss_scale == (128 if is_scaled else 1)
    return counts.most_overflowed


@pytest.mark.sweep
@on_meshes
@pytest.mark.parametrize(
    ("precision", "algorithm", "namespace"),
    [("16-mixed", "norm", NAMESPACES[0]), ("bf16-mixed", "value", NAMESPACES[1])],
)
def test_one_shards_overflow_skips_everywhere_and_clipping_is_global(
    ranks, shape, precision, algorithm, namespace
):
    culprits = run(ranks, shape, clip_and_skip, precision, algorithm, namespace)
    assert culprits[-2:] == [((CULPRIT, 1),)] * 2  # the whole shard group of that rank


def true_overflows(shape):
    plugin = le.LossScalingPrecision(init_scale=2.0**20, backoff_factor=0.125)
    model = Sharded(shape, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
    sharded_trainer(plugins=[plugin]).fit(model, own_batches(range(6)))
    assert 0 < plugin.skipped_steps < 6
    assert weights_of(model).isfinite().all()
    assert not torch.equal(weights_of(model), weights_of(Network()))
    return plugin.statistics()


def test_weights_gathered_in_fp16_train_once_the_scale_has_fallen(ranks):
    first, second = run(ranks, SHARDS, true_overflows)
    assert first == second


def change_scale_while_held(shape, setter):
    network, plain = Network(), Network()
    scaler = le.LossScaler(network, init_scale=4)  # before the model is sharded
    optimizer = torch.optim.SGD(shard(network, shape).parameters())
    scaler.unscale_(optimizer)
    network.set_reshard_after_backward(False)
    for index in range(3):
        getattr(network, f"set_requires_{setter}")(index == 2)
        network.set_reshard_after_backward(index == 2)
        scaler.scale(network(batch_of(index, dist.get_rank()))).backward()
        scaler.unscale_(optimizer)
        scaler.update(new_scale=2.0 ** (5 - index))
        factor = backward_over_ranks(plain, index)
    expected = {name: each * factor for name, each in gradients_of(plain).items()}
    torch.testing.assert_close(gradients_of(network), expected)


@pytest.mark.parametrize("setter", ["gradient_sync", "all_reduce"])
def test_gradients_that_fsdp_holds_back_follow_a_new_scale(ranks, setter):
    run(ranks, HYBRID, change_scale_while_held, setter)


def under_fabric(shape):
    strategy = FabricStrategy(
        lambda module, _: shard(module, shape), data_parallel_size=2, tensor_parallel_size=1
    )
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    model = fabric.setup(Network())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    scaler, start = le.LossScaler(model, init_scale=4, max_consecutive_skips=1), weights_of(model)

    def step():
        optimizer.zero_grad()
        with scaler.autocast():
            loss = model(batch_of(0, dist.get_rank()))
        fabric.backward(scaler.scale(loss))
        poison_last_shard(model.blocks[2].down.weight)
        scaler.step(optimizer)
        optimizer.zero_grad()
        get_optimizer_state_dict(model.module, optimizer.optimizer)  # steps it, which is allowed
        scaler.update()

    step()
    with pytest.raises(le.LossScaleError, match=r"gradients: blocks\.2\.down\.weight\."):
        step()
    assert torch.equal(weights_of(model), start)


def test_too_many_skips_end_all_ranks_under_fabric(ranks):
    run(ranks, SHARDS, under_fabric)


def save_and_resume(shape, folder, is_distributed):
    def fit(saves=0, path=None):
        plugin = le.LossScalingPrecision(init_scale=256, growth_interval=2)
        model = overflowing()(shape, torch.optim.Adam)
        model.bad_batches = (0, 3)
        trainer = sharded_trainer(
            distributed_checkpoint=is_distributed,
            plugins=[plugin],
            callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=saves)],
            enable_checkpointing=True,
            max_epochs=5,
            reload_dataloaders_every_n_epochs=1,
        )
        model.train_dataloader = lambda: own_batches([trainer.current_epoch])
        trainer.fit(model, ckpt_path=path)
        return weights_of(model).tolist(), plugin.statistics()

    unsaved = fit()
    assert fit(saves=-1) == unsaved
    for epoch in (0, 2):  # after the first, Adam has no state yet
        assert fit(path=folder / f"epoch={epoch}.ckpt") == unsaved


@pytest.mark.slow
@pytest.mark.parametrize("is_distributed", [True, False])
def test_resumes_bit_for_bit_even_before_the_first_taken_step(ranks, tmp_path, is_distributed):
    run(ranks, SHARDS, save_and_resume, tmp_path, is_distributed)


def save_after_only_skips(shape, path):
    def fit(epochs, bad_batches, path=None):
        model = overflowing()(shape, torch.optim.Adam)
        model.bad_batches = bad_batches
        trainer = sharded_trainer(plugins=le.LossScalingPrecision("bf16-mixed"), max_epochs=epochs)
        trainer.fit(model, own_batches([0]), ckpt_path=path)
        return trainer, weights_of(model)

    fit(1, [0])[0].save_checkpoint(path)
    assert torch.equal(fit(2, [], path)[1], fit(1, [])[1])


def test_a_save_after_a_fit_of_only_skips_resumes_with_a_new_optimizer(ranks, tmp_path):
    run(ranks, SHARDS, save_after_only_skips, tmp_path / "saved")


def keep_a_layer_in_fp32(shape):
    policy, seen = MixedPrecisionPolicy(torch.float16), []
    with pytest.raises(ValueError, match=r"'blocks\.0\.gate'.*`fully_shard` on that module"):
        le.LossScaler(shard(Network(), shape, mp_policy=policy), fp32_modules=["*.gate"])
    with pytest.warns(UserWarning, match="gathers weights in float16"):
        le.LossScaler(shard(Network(), shape, mp_policy=policy), "bf16-mixed")
    network = Network()
    gate = fully_shard(network.blocks[0].gate, mesh=mesh_of(shape))
    scaler = le.LossScaler(shard(network, shape, mp_policy=policy), fp32_modules=["*.0.gate"])
    gate.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    with scaler.autocast():
        network(batch_of(0, 0)).backward()
    assert seen == [torch.float32]


@pytest.mark.filterwarnings("ignore:.*returned a view tensor")
def test_fp32_modules_need_weights_that_are_gathered_in_fp32(ranks):
    run(ranks, SHARDS, keep_a_layer_in_fp32)


def with_tensor_parallelism(shape):
    trainer = make_trainer(strategy=ModelParallelStrategy(), plugins=[le.LossScalingPrecision()])
    with pytest.raises(ValueError, match=r"LossScalingPrecision .* `tensor_parallel_size` is 2"):
        trainer.fit(Sharded(shape), own_batches([0]))
    with pytest.raises(ValueError, match="has sharded nothing"):
        sharded_trainer(plugins=[le.LossScalingPrecision()]).fit(Sharded(None), own_batches([0]))


def test_the_strategys_default_of_tensor_parallelism_and_a_whole_model_are_refused(ranks):
    run(ranks, SHARDS, with_tensor_parallelism)
