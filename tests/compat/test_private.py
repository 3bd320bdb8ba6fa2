"""Each private name still exists, and still means what the package takes it to mean."""

from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from lightning_efficient._compat import lightning_loops, torch_ops, torch_wrappers
from lightning_efficient._compat.torch_ops import cpu_allocations
from tests.trainers import MemoryLogger, loader, make_trainer


class Observed(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.seen, self.stepped = [], []

    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx))
        return self.layer(batch).sum()

    def on_before_optimizer_step(self, optimizer):
        self.stepped.append(len(self.seen))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        questions = (
            lightning_loops.logger_step,
            lightning_loops.ends_window,
            lightning_loops.ends_epoch,
        )
        self.seen.append([question(self.trainer) for question in questions])
        self.arguments = lightning_loops.step_arguments(self.trainer, "batch", 7)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def observe(model):
    logger = MemoryLogger()
    trainer = make_trainer(
        logger=logger, log_every_n_steps=1, accumulate_grad_batches=2, limit_train_batches=5
    )
    trainer.fit(model, loader([torch.ones(1)] * 8))
    return model, logger


def test_logger_step_is_the_axis_of_self_log():
    model, logger = observe(Observed())
    logged = logger.history["index"]
    assert {model.seen[int(index)][0]: index for index in logged.values()} == logged
    assert [*logged] == [0, 1, 2]


def test_ends_window_marks_the_optimizer_steps():
    model, _ = observe(Observed())
    assert [i for i, (_, ends, _) in enumerate(model.seen) if ends] == model.stepped == [1, 3, 4]


def test_ends_epoch_sees_a_limit():
    model, _ = observe(Observed())
    assert [ends for _, _, ends in model.seen] == [False] * 4 + [True]


def test_step_arguments_follow_the_signature():
    class WithoutIndex(Observed):
        def training_step(self, batch):
            return self.layer(batch).sum()

    assert observe(Observed())[0].arguments == ["batch", 7]
    assert observe(WithoutIndex())[0].arguments == ["batch"]


def test_version_counts_changes_in_place():
    tensor = torch.zeros(2)
    before = torch_ops.version(tensor)
    tensor.detach()[0].add_(1)
    assert torch_ops.version(tensor) == before + 1
    with torch.inference_mode():
        assert torch_ops.version(torch.zeros(2)) == 0


def test_the_versions_of_many_tensors_and_of_saved_ones():
    with torch.inference_mode():
        constant = torch.zeros(1)
    changed = torch.zeros(1).add_(1)
    assert torch_ops.saved_version(changed) == 1
    assert torch_ops.versions([changed]) == [1]
    assert torch_ops.versions([changed, constant]) == [1, 0]


def test_submodules_names_the_table_of_children():
    model = nn.Sequential(child := nn.Tanh())
    assert vars(model)[torch_wrappers.SUBMODULES] == {"0": child}


class Writes(torch_ops.DispatchMode):
    def __init__(self):
        super().__init__()
        self.written = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert isinstance(func, torch_ops.Operator)
        self.written.append(torch_ops.written_arguments(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_operators_and_what_they_write():
    a, b = torch.zeros(1), torch.ones(1)
    with Writes() as mode:
        a.add(b)
        a.add_(b)
        torch.neg(a, out=b)
    assert [[id(tensor) for tensor in written] for written in mode.written] == [
        [],
        [id(a)],
        [id(b)],
    ]


def test_operators_can_be_hidden_from_modes():
    x = torch.ones(1)
    with Writes() as mode, torch_ops.without_dispatch_modes():
        x.neg()
    assert mode.written == []


def test_the_names_of_an_operator_and_of_its_arguments():
    assert torch_ops.name_of(torch.ops.aten.add.Tensor) == "add"
    assert torch_ops.argument_names(torch.ops.aten.native_dropout.default)[1:] == ["p", "train"]


def test_only_the_named_function_mode_is_hidden():
    with torch.device("meta"):
        kind = type(torch.overrides._get_current_function_mode())
        with torch_ops.without_function_mode(kind):
            assert torch.ones(1).is_cpu
        with torch_ops.without_function_mode(int):
            assert torch.ones(1).is_meta
        with torch_ops.without_overrides():
            assert torch.ones(1).is_cpu


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_outermost_method_is_what_a_call_reaches(is_compiled):
    module = nn.Identity()
    if is_compiled:
        module.compile(backend="eager")
    setattr(module, name := torch_wrappers.outermost_method(module), lambda x: x + 1)
    assert (module(1), name == "forward") == (2, not is_compiled)


def test_a_subclass_without_storage_describes_itself():
    class Blank(torch.Tensor):
        __torch_function__ = __torch_dispatch__ = classmethod(lambda *_: "intercepted")

    blank = torch_ops.without_storage(Blank, (2, 3), torch.half, torch.device("cpu"))
    assert blank.size() == "intercepted"
    with torch_ops.without_subclass_functions():
        assert (blank.size(), blank.dtype) == ((2, 3), torch.half)


def test_what_surrounds_a_call():
    def around():
        ask = (
            torch_ops.has_saved_tensor_hooks,
            torch_ops.in_autograd_function,
            torch_ops.has_dispatch_mode,
        )
        seen.append([each() for each in ask])

    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda ctx: around())

    seen = []
    for context in torch.no_grad(), torch.inference_mode(), torch.autograd.graph.save_on_cpu():
        with context:
            around()
    Looking.apply()
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        around()
    assert seen == [[False] * 3] * 2 + torch.eye(3, dtype=torch.bool).tolist()


def test_flop_formula_reads_torchs_registry():
    a, b = torch.ones(2, 3), torch.ones(3, 5)
    assert torch_ops.flop_formula(torch.ops.aten.mm.default)(a, b, out_val=a @ b) == 60
    assert torch_ops.flop_formula(torch.ops.aten.neg.default) is None


def test_map_tensors():
    assert torch_ops.map_tensors(len, ([torch.ones(2), "a"], {"b": torch.ones(3)})) == (
        [2, "a"],
        {"b": 3},
    )


def test_cpu_allocations_end_before_the_result_is_freed():
    assert cpu_allocations(lambda: torch.empty(100).new_empty(10)) == [400, 40, -400]


def test_tensors_that_one_operator_saves_share_a_node_number():
    x, numbers = torch.ones(1, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda _: numbers.append(torch_ops.autograd_node_number()), print
    ):
        (x * x).exp()
    assert numbers[0] == numbers[1] < numbers[2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_torch_checkpoint(reentrant):
    seen, x = [torch_ops.in_torch_checkpoint()], torch.ones(1, requires_grad=True)
    checkpoint(lambda x: seen.append(torch_ops.in_torch_checkpoint()), x, use_reentrant=reentrant)
    assert seen == [False, True]


def test_the_compiler_leaves_a_hidden_function_alone():
    seen = []

    @torch_ops.hidden_from_compiler
    def hidden(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    torch.compile(hidden, backend="eager")(torch.ones(1))
    assert seen == [False]


def test_fabric_keeps_its_backward_flag_in_its_wrappers():
    flags = [
        vars(module)[torch_wrappers.IN_FABRIC_BACKWARD]
        for module in torch_wrappers.fabric_wrappers()
    ]
    assert set(flags) == {False}


def test_is_lightning_module():
    assert torch_wrappers.is_lightning_module(L.LightningModule())
    assert not torch_wrappers.is_lightning_module(nn.Module())


def test_in_function_transform():
    assert not torch_ops.in_function_transform()
    assert torch.func.grad(lambda x: x * torch_ops.in_function_transform())(torch.ones(())) == 1


def all_reduce_that_never_runs():
    class Skip(torch_ops.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return args[0], torch_wrappers.finished_work()

    tensor = torch.ones(1)
    with Skip():
        dist.all_reduce(tensor)
    return tensor.item()


def test_finished_work_stands_in_for_a_collective(ranks):
    assert ranks(2).run(all_reduce_that_never_runs) == [1.0, 1.0]


def test_fused_kernels():
    clean, spoiled, found = [torch.full((2,), 8.0)], [torch.tensor([torch.inf])], torch.zeros(())
    torch_ops.unscale_and_check(clean, 0.25, found)
    assert (clean[0].tolist(), found.item()) == ([2, 2], 0)
    torch_ops.unscale_and_check(spoiled, 0.25, found)
    assert found.item() == 1
    copies = [torch.zeros(2)]
    torch_ops.multiply_all(clean, 3)
    torch_ops.copy_all(copies, clean)
    assert copies[0].tolist() == [6, 6]


def test_magnitudes_keep_a_nan(device):
    tensors = [torch.tensor([-3.0, 2], device=device), torch.ones(200_000, device=device)]
    tensors[1][77_777] = torch.nan
    assert str(torch_ops.largest_magnitudes(tensors, torch.device(device)).tolist()) == "[3.0, nan]"
    assert torch_ops.largest_magnitudes(tensors, torch.device("meta")).shape == (2,)


def test_buffers_and_autograd_nodes():
    module = torch.nn.Module()
    module.register_buffer("kept", kept := torch.ones(1))
    module.register_buffer("cache", cache := torch.ones(1), persistent=False)
    assert torch_wrappers.named_buffers(module) == [("kept", kept, True), ("cache", cache, False)]
    halves = torch.ones(2, requires_grad=True) / 2
    assert torch_ops.saved_by(halves.grad_fn, "other") == 2
    assert type(torch_ops.saved_by(halves.grad_fn, "other")) is int
    assert torch.is_tensor(torch_ops.saved_by((halves / torch.tensor(2)).grad_fn, "other"))
    assert torch_ops.output_shape(halves.grad_fn, 0) == halves.shape


def look_inside_wrappers():
    from lightning import Fabric

    module, running = torch.nn.Linear(2, 2), []
    module.register_forward_pre_hook(lambda *_: running.append(torch_wrappers.running_ddp()))
    (ddp := torch.nn.parallel.DistributedDataParallel(module))(torch.ones(2))
    assert (running, torch_wrappers.running_ddp()) == ([ddp], None)
    fabric, optimizer = Fabric(accelerator="cpu", devices=1), torch.optim.SGD(module.parameters())
    wrapped = fabric.setup_optimizers(optimizer)
    assert torch_wrappers.wrapped_optimizer(wrapped) == (optimizer, fabric.strategy.precision)
    assert torch_wrappers.wrapped_optimizer(optimizer) == (optimizer, None)


def test_wrappers_of_modules_and_optimizers(ranks):
    ranks(2).run(look_inside_wrappers)


def test_flags_of_optimizers_scalers_and_strategies():
    weights = [torch.zeros(1, requires_grad=True)]
    assert torch_wrappers.unscales_in_step(torch.optim.Adam(weights, fused=True))
    assert not torch_wrappers.unscales_in_step(torch.optim.Adam(weights))
    torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.Adam(weights), 1)
    assert not torch_wrappers.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert torch_wrappers.has_step_hooks(optimizer)
    assert torch_wrappers.clean_steps_of_grad_scaler(torch.amp.GradScaler("cpu").state_dict()) == 0
    assert lightning_loops.has_strategy_comm_hook(
        make_trainer(strategy=DDPStrategy(ddp_comm_hook=print))
    )
    assert not lightning_loops.has_strategy_comm_hook(make_trainer(strategy=DDPStrategy()))


def test_step_hooks_and_loaders():
    model, _ = observe(Observed())
    trainer, steps = model.trainer, len(model.stepped)
    lightning_loops.run_step_hooks(trainer.precision_plugin, model, trainer.optimizers[0])
    assert len(model.stepped) == steps + 1
    assert lightning_loops.training_loaders(trainer) == [trainer.train_dataloader]


def test_distrust_length_finds_the_true_end():
    class Overstated:
        def __iter__(self):
            return iter([torch.ones(1)] * 3)

        def __len__(self):
            return 9

    class Distrustful(Observed):
        def on_train_batch_start(self, batch, batch_idx):
            lightning_loops.distrust_length(self.trainer)

    model = Distrustful()
    make_trainer().fit(model, Overstated())
    assert [ends_epoch for *_, ends_epoch in model.seen] == [False, False, True]


def test_gradient_hooks_of_both_kinds_are_muted_for_a_while():
    weight, calls = torch.ones((), requires_grad=True), []
    weight.register_hook(calls.append)
    weight.register_post_accumulate_grad_hook(calls.append)
    with torch_ops.without_gradient_hooks([weight]):
        (2 * weight).backward()
    assert calls == []
    (2 * weight).backward()
    assert len(calls) == 2


def test_batch_norm_is_told_from_instance_norm():
    norms = nn.BatchNorm2d(1), nn.LazyBatchNorm1d(), nn.SyncBatchNorm(1), nn.InstanceNorm1d(1)
    assert list(map(torch_wrappers.is_batch_norm, norms)) == [True, True, True, False]


def look_inside_ddp():
    layer = nn.Sequential(nn.Linear(1, 1))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        layer, ["0.bias"]
    )
    ddp = nn.parallel.DistributedDataParallel(layer)
    before = torch_wrappers.collectives_so_far(ddp.process_group)
    dist.all_reduce(torch.ones(1))
    assert torch_wrappers.collectives_so_far(ddp.process_group) == before + 1
    assert list(map(id, torch_wrappers.reduced_parameters(ddp))) == [id(layer[0].weight)]


def test_reduced_parameters_and_the_count_of_collectives(ranks):
    ranks(2).run(look_inside_ddp)


def test_step_value_is_what_a_metric_logs_on_a_step():
    class Measured(Observed):
        def training_step(self, batch, batch_idx):
            self.mean(batch)
            assert lightning_loops.step_value(self.mean) == 1
            lightning_loops.set_step_value(self.mean, torch.tensor(7.0))
            self.log("mean", self.mean)
            return super().training_step(batch, batch_idx)

    model = Measured()
    model.mean = pytest.importorskip("torchmetrics").MeanMetric()
    assert set(observe(model)[1].history["mean"].values()) == {7}


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("keep_backward", [True, False])
def test_a_hidden_loss_reaches_no_output(keep_backward):
    class Hidden(Observed):
        def on_train_start(self):
            loop = lightning_loops.optimization_loop(self.trainer)
            original = getattr(loop, lightning_loops.STEP_RESULT)

            def hide(*args):
                lightning_loops.hide_loss(result := original(*args), keep_backward=keep_backward)
                return result

            setattr(loop, lightning_loops.STEP_RESULT, hide)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append((outputs, self.layer.bias.grad is not None))

    assert observe(Hidden())[0].seen == [({}, keep_backward)] * 5


def hook_and_option():
    model = nn.Linear(2, 2)
    ddp = nn.parallel.DistributedDataParallel(model)
    found = [torch_wrappers.communication_hook(ddp), torch_wrappers.option_past_reducer(ddp)]
    ddp.register_comm_hook(None, allreduce_hook)
    delayed = nn.parallel.DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("bias", model.bias)],
        param_to_hook_all_reduce=model.weight,
    )
    return [
        *found,
        torch_wrappers.communication_hook(ddp),
        torch_wrappers.option_past_reducer(delayed),
    ]


def test_what_communicates_in_ddp(ranks):
    expected = [None, None, "allreduce_hook", "`delay_all_reduce_named_params`"]
    assert ranks(2).run(hook_and_option)[0] == expected


def timeout_of_a_new_group():
    group = torch.distributed.new_group(timeout=timedelta(hours=5))
    return torch_wrappers.timeout_of(group)


def test_timeout_of(ranks):
    for timeout in ranks(2).run(timeout_of_a_new_group):
        # From torch 2.14, gloo keeps what is left of it after setting up.
        assert timedelta(hours=5, minutes=-2) < timeout <= timedelta(hours=5)
