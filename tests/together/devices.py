"""Runs with all four pieces on any device, shared by the simulated one's tests and CUDA's."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch.nn.parallel import DistributedDataParallel

import lightning_efficient as le
from tests.stack import PIECES, SaveAfterBatch, Stack, pieces
from tests.trainers import loader

DEPTH, SMALL_BUCKETS = 3, {"bucket_cap_mb": 0.002}


def runs_through_a_trainer(device_type, make_trainer, path):
    """The weights without recomputation, with it, and after resuming inside a window."""

    def train(names, *callbacks, ckpt_path=None):
        model = Stack(overflow_at=(4, 0), depth=DEPTH)
        trainer = make_trainer(ddp=SMALL_BUCKETS, **pieces(names, *callbacks))
        trainer.fit(model, loader([0] * 11), ckpt_path=ckpt_path)
        plugin, compression = trainer.precision_plugin, trainer.callbacks[len(names) - 2].state
        assert trainer.strategy.root_device.type == device_type
        assert (plugin.total_steps, plugin.skipped_steps) == (4, 1)
        assert trainer.world_size == 1 or 0 < compression.sent_bytes < compression.dense_bytes
        return model.flat()

    unwrapped = [name for name in PIECES if name != "activations"]
    return [
        train(unwrapped, SaveAfterBatch(path, 7)),
        train(PIECES, SaveAfterBatch(path, 7)),
        train(PIECES, ckpt_path=path),
    ]


def runs_in_a_plain_loop(device):
    """The same three, with the plain functions, resuming between windows."""
    rank = dist.get_rank()

    def train(steps, recompute, saved=None):
        stack = Stack(depth=DEPTH).to(device)
        model = DistributedDataParallel(stack, **SMALL_BUCKETS)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scaler = le.LossScaler(model, init_scale=256, growth_interval=2)
        compression = le.compress_gradients(model, optimizer, scaler=scaler)
        stateful = [stack, optimizer, scaler, compression]
        for each, state in zip(stateful, saved or [], strict=saved is not None):
            each.load_state_dict(state)

        def loss_of(rows):
            with scaler.autocast():
                return F.mse_loss(model(rows).float(), rows.flip(1))

        def backward(loss):
            scaler.scale(loss).backward()

        if recompute:
            largest = torch.ones(200, 8, device=device)
            le.checkpoint_modules(model, memory_budget="80%", step=lambda: loss_of(largest))
        for step in steps:
            torch.manual_seed(100 * step + rank)
            window = [torch.randn(rows - 20 * rank, 8).to(device) for rows in (200, 140)]
            if (step, rank) == (1, 0):
                window[0] *= torch.inf
            optimizer.zero_grad()
            le.accumulate(model, window, loss_of, weight="samples", backward=backward)
            scaler.step(optimizer)
            scaler.update()
            if step == 2:
                saved = [_on_host(each.state_dict()) for each in stateful]
        assert (scaler.total_steps, scaler.skipped_steps) == (5, 1)
        assert 0 < compression.sent_bytes < compression.dense_bytes
        return stack.flat().cpu(), saved

    unwrapped, _ = train(range(5), recompute=False)
    whole, saved = train(range(5), recompute=True)
    return [unwrapped, whole, train(range(3, 5), recompute=True, saved=saved)[0]]


def _on_host(state):
    return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.to("cpu", copy=True))


def assert_all_alike_and_trained(results):
    """``results`` has a list of weights from each rank."""
    expected = results[0][0]
    for runs in results:
        torch.testing.assert_close(runs, [expected] * 3, rtol=0, atol=0)
    assert 0.005 < (expected - Stack(depth=DEPTH).flat()).abs().max() < 1
