"""The planner's costs of single operators, against counts by hand and the profiler."""

import gc

import pytest
import torch
import torch.nn.functional as F

from benchmarks.activation_referee import peak_bytes
from lightning_efficient.activations.planner import operators
from lightning_efficient.activations.planner.operators import ScratchSpace, allocated_size

aten = torch.ops.aten


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def offsets(count):
    return blank(count, dtype=torch.int32)


@torch.library.custom_op("flash_attn_test::_flash_attn_forward", mutates_args=())
def flash_attn(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Has the name and the first arguments of the operator in the flash-attn package."""
    return query.clone()


FLASH_ATTN = torch.ops.flash_attn_test._flash_attn_forward
PRODUCT, HEADS = 2 * 6 * 16 * 32, [blank(2, 4, 10, 8), *[blank(2, 2, 12, 8)] * 2]
LSTM_WEIGHTS = [blank(16, 3), blank(16, 4), blank(16), blank(16)]


@pytest.mark.parametrize(
    ("operator", "args", "result", "expected"),
    [
        (aten.mm, [blank(6, 16), blank(16, 32)], blank(6, 32), PRODUCT),
        (aten.linear, [blank(2, 3, 16), blank(32, 16)], blank(2, 3, 32), PRODUCT),
        (aten._scaled_mm, [blank(6, 16), blank(16, 32)], blank(6, 32), PRODUCT),
        (aten._grouped_mm, [blank(6, 16), blank(3, 16, 32), offsets(3)], blank(6, 32), PRODUCT),
        (aten._grouped_mm, [blank(6, 16), blank(16, 32), offsets(2)], blank(2, 6, 32), PRODUCT),
        (aten._scaled_grouped_mm, [blank(2, 3, 16), blank(2, 16, 32)], blank(2, 3, 32), PRODUCT),
        (aten._scaled_dot_product_cudnn_attention, HEADS, None, 2 * 2 * 2 * 4 * 10 * 12 * 8),
        (FLASH_ATTN, [each.transpose(1, 2) for each in HEADS], None, 2 * 2 * 2 * 4 * 10 * 12 * 8),
        (FLASH_ATTN, [*[blank(20, 4, 8)] * 3, offsets(3)], None, 2 * 2 * 2 * 4 * 10 * 10 * 8),
        (aten._cudnn_rnn, [blank(5, 2, 3), LSTM_WEIGHTS], None, 2 * 10 * 16 * (3 + 4)),
        (aten.gelu, [blank(6, 16)], blank(6, 16), 0),
    ],
)
def test_flops(operator, args, result, expected):
    assert operators.count_flops(operator.default, args, {}, result) == expected


def test_a_product_of_jagged_tensors():
    x = torch.nested.nested_tensor([torch.ones(2, 16), torch.ones(4, 16)], layout=torch.jagged)
    weight = torch.ones(32, 16)
    assert (
        operators.count_flops(aten.linear.default, [x, weight], {}, F.linear(x, weight)) == PRODUCT
    )


def test_an_accelerators_products_depend_on_the_dtype():
    def seconds(dtype):
        matrix = torch.ones(2, 2, dtype=dtype)
        return operators.estimate_seconds(
            "mm", 10**15, [matrix], matrix, operators.speeds_of("cuda")
        )

    half, single = seconds(torch.bfloat16), seconds(torch.float32)
    assert single / half == pytest.approx(16, rel=0.01)
    assert half / seconds(torch.float8_e4m3fn) == pytest.approx(2, rel=0.01)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert seconds(torch.float32) / half == pytest.approx(2, rel=0.01)
    finally:
        matmul.fp32_precision = before


def test_only_cudas_allocator_rounds():
    assert [allocated_size(size, "cuda") for size in (0, 1, 513)] == [0, 512, 1024]
    assert allocated_size(11 * 2**20 + 1, "cuda") == 12 * 2**20
    assert allocated_size(513, "cpu") == 513


@pytest.mark.parametrize("channels", [3, 8, 24])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolutions_scratch_space_is_this_processors(channels, stride):
    args = torch.randn(4, channels, 32, 32), torch.randn(8, channels, 3, 3), None
    args += [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
    scratch = ScratchSpace("cpu").measure(aten.convolution.default, args, {})
    assert scratch + aten.convolution(*args).nbytes == peak_bytes(lambda: aten.convolution(*args))


@pytest.mark.parametrize("threads", [1, 3])
def test_scratch_space_is_that_of_the_users_number_of_threads(threads):
    """On a processor with bfloat16 products, each thread has a buffer of its own."""
    args = torch.randn(224, 63, dtype=torch.bfloat16), torch.randn(63, 252, dtype=torch.bfloat16)
    torch.set_num_threads(threads)
    try:
        scratch = ScratchSpace("cpu").measure(aten.mm.default, args, {})
        assert scratch + aten.mm(*args).nbytes == peak_bytes(lambda: aten.mm(*args))
    finally:
        torch.set_num_threads(1)


def test_measuring_draws_no_random_number_and_changes_no_argument():
    x, mean, variance = torch.randn(4, 3), torch.zeros(3), torch.ones(3)
    state, scratch = torch.get_rng_state(), ScratchSpace("cpu")
    scratch.measure(aten.native_dropout.default, (x, 0.5, True), {})
    scratch.measure(
        aten.native_batch_norm.default, (x, None, None, mean, variance, True, 0.1, 1), {}
    )
    assert torch.get_rng_state().equal(state)
    assert not mean.any()


def test_garbage_that_is_collected_meanwhile_is_no_scratch_space():
    @torch.library.custom_op("tests::starts_a_collection", mutates_args=())
    def starts_a_collection(x: torch.Tensor) -> torch.Tensor:
        cycle = [older.pop()]
        cycle.append(cycle)
        del cycle
        _ = [[] for _ in range(2 * gc.get_threshold()[0])]
        return x.clone()

    older = []  # made under a profiler, so that later ones are told when it is freed
    peak_bytes(lambda: older.append(torch.zeros(2**15)))
    operator = torch.ops.tests.starts_a_collection.default
    assert ScratchSpace("cpu").measure(operator, (torch.ones(4),), {}) == 0
