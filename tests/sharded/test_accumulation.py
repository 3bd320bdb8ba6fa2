"""Windows of a sharded model, against the true big batch in one unsharded process."""

import functools
import math
import warnings
from collections import Counter

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_efficient import (
    GradientAccumulator,
    GradientCompression,
    LossScaler,
    LossScalingPrecision,
    UpdateCompression,
    accumulate,
    compress_gradients,
)
from lightning_efficient._compat import fsdp
from tests.compression.updates.models import PLAIN_AVERAGING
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
from tests.sharded.windows import (
    HALF,
    SETTINGS,
    assert_close,
    assert_left_as_found,
    big_gradient,
    everybodys,
    fit,
    loss_of,
    own,
    tokens,
    trained,
    windows_of,
)
from tests.trainers import NAMESPACES, MemoryLogger, loader


def accumulate_windows(shape):
    for setting in SETTINGS:
        network = shard(Network(), shape)
        for weight, normalize in [("tokens", True), (None, True), ("samples", False)]:
            network.zero_grad()
            arithmetic = {"weight": weight, "normalize": normalize}
            loss = accumulate(network, own(3), network, reduce_scatter=setting, **arithmetic)
            window = everybodys(range(3))
            assert_close(gradients_of(network), big_gradient(window, **arithmetic))
            assert_close(loss, loss_of(Network(), window, weight).detach())
            assert_left_as_found(network)
        # A second window adds to the first.
        accumulate(network, own(2), network, weight="tokens", reduce_scatter=setting)
        first, second = big_gradient(window, **arithmetic), big_gradient(everybodys(range(2)))
        assert_close(gradients_of(network), {name: first[name] + second[name] for name in first})


@pytest.mark.sweep
@on_meshes
def test_accumulate_gives_the_big_batchs_gradient(ranks, shape):
    run(ranks, shape, accumulate_windows)


def odd_batch(kind, index, rank):
    batch = batch_of(index, rank, samples=30 if kind == "large" else None)
    if kind == "empty":  # whose loss is NaN
        batch["labels"][:] = -100
    return batch | {"scale": torch.tensor(math.nan if kind == "bad" else 1.0)}


def loss_or_none(network, batch):
    loss = network(batch) * batch.pop("scale")
    return None if loss.isnan() and tokens(batch) else loss


def accumulate_generated_windows(shape):
    """Ranks hold different numbers of batches, some without labels, some with a loss of None."""
    kinds = "plain", "large", "empty", "bad"
    networks = shard(Network(), shape), shard(Network(), shape, reshard_after_forward=False)
    generator = torch.Generator().manual_seed(0)
    plans = [[["plain", "bad"]] * 4, [["bad", "plain"]] * 4, [["bad"], *[["plain"]] * 3]]
    for _ in range(7):
        drawn = torch.randint(4, (4, 4), generator=generator).tolist()
        plans.append([[kinds[each] for each in row[: 1 + length % 3]] for length, *row in drawn])
        plans[-1][1][0] = "plain"
    for number, plan in enumerate(plans):
        network, good = networks[number // 2 % 2], []
        for rank, row in enumerate(plan[: dist.get_world_size()]):
            good += [odd_batch(kind, at, rank) for at, kind in enumerate(row) if kind != "bad"]
        rank = dist.get_rank()
        batches = [odd_batch(kind, at, rank) for at, kind in enumerate(plan[rank])]
        network.zero_grad()
        loss_fn = functools.partial(loss_or_none, network)
        setting = SETTINGS[number % 2]
        loss = accumulate(network, batches, loss_fn, weight=tokens, reduce_scatter=setting)
        good = [{key: batch[key] for key in ("inputs", "labels")} for batch in good]
        assert_close(gradients_of(network), big_gradient(good))
        assert_close(loss, loss_of(Network(), good).detach())
        assert_left_as_found(network)
    network.zero_grad()
    accumulate(network, [odd_batch("bad", index, rank) for index in range(2)], loss_fn)
    assert gradients_of(network) == {}
    assert_left_as_found(network)


@pytest.mark.slow
@on_meshes
def test_uneven_windows_with_gaps(ranks, shape):
    run(ranks, shape, accumulate_generated_windows)


class Tasks(nn.Module):
    """Each batch trains one of two heads of one size, and one of two networks."""

    def __init__(self):
        super().__init__()
        self.networks = nn.ModuleList([Network(), Network()])
        self.heads = Heads()

    def forward(self, batch):
        return self.heads(self.networks[batch["task"]](batch), batch["task"])


class Heads(nn.Sequential):  # torch 2.9 shards no ModuleList, even one with a forward method
    def __init__(self):
        super().__init__(nn.Linear(1, 4), nn.Linear(1, 4), nn.Linear(1, 4))

    def forward(self, loss, task):
        return self[task](loss[None]).square().mean()


def alternate_tasks(shape):
    expected = Tasks()
    for task in range(2):
        for batch in everybodys([task]):
            (expected(batch | {"task": task}) / (2 * dist.get_world_size())).backward()
    for setting in SETTINGS:
        model = Tasks()
        for network in model.networks:
            shard(network, shape)
        fully_shard(model.heads, mesh=mesh_of(shape))
        batches = [batch | {"task": task} for task, batch in enumerate(own(2))]
        accumulate(model, batches, model, reduce_scatter=setting)
        assert_close(gradients_of(model), gradients_of(expected))
        assert_left_as_found(model)

        # What only a batch without a loss has used gets no gradient, not even one of zero.
        model.zero_grad()

        def first_only(batch, model=model):
            return [model(batch), None][batch["task"]]

        accumulate(model, batches, first_only, reduce_scatter=setting)
        first = {
            name: 2 * x for name, x in gradients_of(expected).items() if name.split(".")[1] == "0"
        }
        assert_close(gradients_of(model), first)
        assert_left_as_found(model)


def test_micro_batches_may_train_different_parameters(ranks):
    run(ranks, HYBRID, alternate_tasks)


class Traffic(TorchDispatchMode):
    """Counts the reduce-scatters, and the float32 numbers that are all-reduced."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "reduce_scatter" in func.name():
            self.counts["reduce-scatters"] += 1
        elif "allreduce" in func.name() and args[0][0].dtype == torch.float32:
            self.counts["all-reduced"] += args[0][0].numel()
        return func(*args, **kwargs or {})


def count_traffic(shape):
    network = shard(Network(), shape)
    with Traffic() as once:
        network(own(1)[0]).backward()
    assert once.counts["reduce-scatters"] == 4
    for setting, passes in zip(SETTINGS, (3, 1), strict=True):
        held = []

        def loss_fn(batch, held=held):
            held.append(sum(each.nbytes for each in fsdp.held_gradients(network)))
            return network(batch)

        with Traffic() as window:
            accumulate(network, own(3), loss_fn, weight="tokens", reduce_scatter=setting)
        assert window.counts["reduce-scatters"] == 4 * passes
        assert 0.5 < window.counts["all-reduced"] / once.counts["all-reduced"] <= 1  # no padding
        whole = fsdp.whole_gradient_bytes(network)
        assert held == ([0, whole, whole] if setting == "window" else [0, 0, 0])


def test_traffic_and_memory_of_each_setting(ranks):
    run(ranks, HYBRID, count_traffic)


def accumulate_in_half_precision(shape):
    expected = big_gradient(everybodys(range(3)))
    for setting in SETTINGS:
        for options in ({}, HALF):
            network = shard(Network(), shape, **options)
            scaler = LossScaler(network, init_scale=1024)

            def loss_fn(batch, network=network, scaler=scaler):
                with scaler.autocast():
                    return network(batch)

            def backward(loss, scaler=scaler):
                scaler.scale(loss).backward()

            settings = {"weight": "tokens", "backward": backward, "reduce_scatter": setting}
            accumulate(network, own(3), loss_fn, **settings)
            scaler.unscale_(torch.optim.SGD(network.parameters()))
            assert_close(gradients_of(network), expected, 2e-3)
            scaler.close()
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        network = shard(Network(), shape, mp_policy=policy)
        fully_shard(unused := nn.Linear(2, 2), mesh=mesh_of(shape), mp_policy=policy)
        network.unused = unused
        accumulate(network, own(3), network, weight=tokens, reduce_scatter=setting)
        assert_close(gradients_of(network), expected, 2e-2)


def test_accumulate_with_mixed_precision(ranks):
    run(ranks, HYBRID, accumulate_in_half_precision)


class Manual(Sharded):
    def __init__(self, shape):
        super().__init__(shape)
        self.automatic_optimization = False

    def training_step(self, window):
        self.optimizers().zero_grad()
        accumulate(self, window, self.network, weight="tokens")
        self.optimizers().step()


def accumulate_under_lightning(shape):
    model = Manual(shape)
    sharded_trainer().fit(model, loader([own(3)]))
    assert_close(weights_of(model), trained(windows_of(3, 3)))
    strategy = L.fabric.strategies.ModelParallelStrategy(
        lambda network, _: shard(network, shape), dist.get_world_size(), tensor_parallel_size=1
    )
    fabric = L.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy)
    fabric.launch()
    network = fabric.setup(Network())
    accumulate(network, own(3), network, weight="tokens", backward=fabric.backward)
    assert_close(gradients_of(network.module), big_gradient(everybodys(range(3))))


def test_accumulate_in_manual_optimization_and_under_fabric(ranks):
    run(ranks, HYBRID, accumulate_under_lightning)


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.first(x).sum(), self.second(x).sum()


def misuse_accumulate(shape):
    network, is_first = shard(Network(), shape), dist.get_rank() == 0
    with pytest.raises(ValueError, match="`reduce_scatter` must be one of"):
        accumulate(network, own(1), network, reduce_scatter="never")
    with pytest.raises(ValueError, match="None without a forward pass"):
        accumulate(network, own(1), lambda batch: None)
    other = shard(Network(), shape)
    with pytest.raises(ValueError, match="outside the sharded model"):
        accumulate(network, own(1), lambda batch: network(batch) + other(batch))
    pair = fully_shard(TwoOutputs(), mesh=mesh_of(shape))
    with pytest.raises(ValueError, match=r"None on some ranks.*weight of 0"):
        accumulate(pair, [torch.ones(2)], lambda x: (pair(x)[0], None)[is_first])

    # After an error, the flags are the user's, and nothing reaches the next window.
    network = shard(Network(), shape)
    network.blocks[0].set_requires_all_reduce(False)
    held = {"reduce_scatter": "window"}
    with pytest.raises(KeyError):
        accumulate(network, [*own(1), {}], lambda x: network(x) if x else x["inputs"], **held)
    accumulate(network, own(2), network, weight="tokens", **held)
    assert_close(gradients_of(network), big_gradient(everybodys(range(2))))
    flags = list(map(fsdp.reduces_over_replicas, fsdp.parameter_groups(network)))
    assert flags == [True, False, True, True]
    network.set_requires_gradient_sync(False)
    network(own(1)[0]).backward()
    with pytest.raises(ValueError, match="reduction was put off"):
        accumulate(network, own(1), network)


def test_misuse_fails_on_all_ranks(ranks):
    run(ranks, SHARDS, misuse_accumulate)


class OtherNamespace(ShardedHooks, pytorch_lightning.LightningModule):
    pass


def fit_windows(shape):
    cases = [("tokens", True), ("samples", False), (None, True), ("tokens", True)]
    for number, (weight, normalize) in enumerate(cases):
        arithmetic, windows = {"weight": weight, "normalize": normalize}, windows_of(5, 3)
        accumulator = GradientAccumulator(3, reduce_scatter=SETTINGS[number % 2], **arithmetic)
        model = (OtherNamespace if number == 2 else Sharded)(shape, lr=0.02)
        logger = MemoryLogger() if number != 2 else False
        settings = {"namespace": NAMESPACES[number == 2], "logger": logger, "log_every_n_steps": 1}
        weights = fit(model, own(5), accumulator, **settings)
        assert_close(weights, trained(windows, lr=0.02, **arithmetic))
        if logger and dist.get_rank() == 0:
            gradients = big_gradient(windows[0], **arithmetic).values()
            expected = (
                torch.nn.utils.get_total_norm(gradients),
                loss_of(Network(), windows[0], weight),
            )
            logged = [logger.history[f"accumulation/{tag}"][0] for tag in ("grad_norm", "loss")]
            assert logged == pytest.approx([each.item() for each in expected], rel=1e-5)


@pytest.mark.sweep
@on_meshes
def test_a_trainer_takes_the_big_batchs_steps(ranks, shape):
    run(ranks, shape, fit_windows)


class Skipping(Sharded):
    def training_step(self, batch):
        return loss_or_none(self.network, batch)


def fit_with_gaps(shape, setting, size):
    """A gap on one rank, on all, at a window's end, and throughout a window."""
    first = "bad plain  plain bad  bad plain  plain bad  bad bad  empty large  plain plain"
    other = "plain plain  plain plain  bad large  plain bad  bad bad  plain bad  plain empty"
    plans = [first.split(), *[other.split()] * (dist.get_world_size() - 1)]
    windows = [
        [
            {key: odd_batch(plan[at], at, rank)[key] for key in ("inputs", "labels")}
            for at in (start, start + 1)
            for rank, plan in enumerate(plans)
            if plan[at] != "bad"
        ]
        for start in range(0, len(plans[0]), 2)
    ]
    batches = [
        odd_batch(kind, at, dist.get_rank()) for at, kind in enumerate(plans[dist.get_rank()])
    ]
    optimizer = functools.partial(torch.optim.SGD, momentum=0.9)
    accumulator = GradientAccumulator(
        2, weight=tokens, reduce_scatter=setting, micro_batch_size=size, split=size and split_rows
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`training_step` returned `None`")
        weights = fit(Skipping(shape, optimizer), batches, accumulator)
    assert_close(weights, trained(filter(None, windows), optimizer))


def split_rows(batch, size):
    pairs = zip(batch["inputs"].split(size), batch["labels"].split(size), strict=True)
    return [batch | {"inputs": inputs, "labels": labels} for inputs, labels in pairs]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "setting", "size"),
    [
        (SHARDS, "window", None),
        (HYBRID, "micro_batch", None),
        (SHARDS, "window", 12),
        (SHARDS, "micro_batch", 4),
    ],
)
def test_a_training_step_may_return_none(ranks, shape, setting, size):
    run(ranks, shape, fit_with_gaps, setting, size)


def fit_with_compression(shape):
    """Lossless, so that each step must still be the big batch's."""
    for setting, size in ("micro_batch", 2), ("window", None):
        passes = {"weight": "tokens", "reduce_scatter": setting, "micro_batch_size": size}
        compression = GradientCompression(threshold=0, encoding="float32")
        weights = fit(Sharded(shape), own(5), GradientAccumulator(3, **passes), compression)
        assert_close(weights, trained(windows_of(5, 3)))
        assert compression.state.steps == 2

        # Each replica takes its own big batch's steps, and they meet after both.
        updates = UpdateCompression(**PLAIN_AVERAGING | {"sync_every": 2})
        weights = fit(Sharded(shape), own(5), GradientAccumulator(3, **passes), updates)
        replicas = [
            [
                [batch_of(index, rank) for index in window for rank in pair]
                for window in (range(3), range(3, 5))
            ]
            for pair in ((0, 1), (2, 3))
        ]
        assert_close(weights, sum(map(trained, replicas)) / 2)


def compress_window_that_ends_in_none(shape):
    for setting in SETTINGS:
        network = shard(Network(), shape)
        optimizer = torch.optim.SGD(network.parameters())
        state = compress_gradients(network, optimizer, threshold=0, encoding="float32")
        batches = [odd_batch(kind, at, dist.get_rank()) for at, kind in enumerate(["plain", "bad"])]
        loss_fn = functools.partial(loss_or_none, network)
        accumulate(network, batches, loss_fn, weight=tokens, reduce_scatter=setting)
        assert_close(gradients_of(network), big_gradient(everybodys([0])))
        assert state.steps == 1


def test_compression_ends_a_window_whose_last_batch_is_none_on_all_ranks(ranks):
    run(ranks, HYBRID, compress_window_that_ends_in_none)


@pytest.mark.slow
def test_windows_are_exact_under_compression(ranks):
    run(ranks, HYBRID, fit_with_compression)


def accumulate_compiled(shape):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    network = shard(Network(), shape)
    compiled = torch.compile(network, backend=backend)
    batches, counts = [batch_of(index, dist.get_rank(), 3) for index in range(2)], []
    for _ in range(3):
        network.zero_grad()
        accumulate(compiled, batches, compiled, weight=tokens)
        counts.append(len(graphs))
    window = [batch_of(index, rank, 3) for index in range(2) for rank in range(2)]
    assert_close(gradients_of(network), big_gradient(window))
    assert 0 < counts[0] == counts[-1]
    accumulate(
        compiled, batches, lambda batch: [compiled(batch), None][dist.get_rank()], weight=None
    )
    assert len(graphs) == counts[0]
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # raised inside the compiler
def test_a_compiled_model_is_compiled_once(ranks):
    run(ranks, SHARDS, accumulate_compiled)


class Watched(Sharded):
    def on_after_backward(self):
        """With this hook, the scaler unscales `.grad` after each pass."""
        if self.trainer.fit_loop.batch_idx == 2:
            self.seen = gradients_of(self.network)


def fit_in_half_precision(shape):
    expected = big_gradient(everybodys(range(3)))
    for number, (options, tolerance) in enumerate([(HALF, 2e-3), ({}, 2e-3), ({}, 2e-2)]):
        scaling = {"plugins": LossScalingPrecision(init_scale=1024, growth_interval=1)}
        settings = {"precision": "bf16-mixed"} if number == 2 else scaling
        passes = {
            "reduce_scatter": SETTINGS[1 - number % 2],
            "micro_batch_size": [None, 2, 3][number],
        }
        model = Watched(shape, **options)
        weights = fit(model, own(5), GradientAccumulator(3, weight="tokens", **passes), **settings)
        assert_close(model.seen, expected, tolerance)
        assert_close(weights, trained(windows_of(5, 3)), tolerance / 4)


@pytest.mark.slow
def test_a_trainer_with_mixed_precision(ranks):
    run(ranks, HYBRID, fit_in_half_precision)
