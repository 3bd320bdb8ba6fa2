"""One rank of many under real DDP, whose peers answer with what it has sent them."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_efficient import CompressionState, TargetDensityThreshold, threshold_hook
from lightning_efficient.compression.kernels.choice import load_kernels
from lightning_efficient.compression.wire.layout import TILE

SETTLING_STEPS = 40


@contextmanager
def mirrored_world(world_size: int) -> Iterator[None]:
    def all_to_all_single(received: Tensor, sent: Tensor, *_: Any, **__: Any) -> Any:
        return _Done(received.copy_(sent))

    def all_reduce(tensor: Tensor, *_: Any, **__: Any) -> Any:
        return _Done(tensor)

    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    try:
        with mock.patch.multiple(dist, all_to_all_single=all_to_all_single, all_reduce=all_reduce):
            yield
    finally:
        dist.destroy_process_group()


class _Done:
    def __init__(self, result: Tensor) -> None:
        self._result = result

    def wait(self) -> None:
        pass

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result([self._result])
        return future


def even_thirds(buckets: int, tiles_a_third: int) -> list[int]:
    """Tiles for each bucket. A mirror's answers fit only if each group deals out evenly."""
    third = torch.arange(tiles_a_third).tensor_split(buckets // 3)
    return 3 * [len(part) for part in third]


class _Noise(nn.Module):
    def __init__(self, tiles: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(count * TILE // 256, 256) for count in tiles)

    def forward(self) -> Tensor:
        return sum((weight * torch.randn_like(weight)).sum() for weight in self.weights)


class MirroredRank:
    """Steps a model of one tensor a bucket, whose gradients are noise."""

    def __init__(self, tiles: Sequence[int], world_size: int, device: torch.device) -> None:
        self.group, self.entries = dist.new_group(list(range(world_size))), sum(tiles) * TILE
        with device:
            model = _Noise(tiles)
        self.ddp = DistributedDataParallel(
            model, process_group=self.group, bucket_cap_mb=1e-6, init_sync=False
        )
        self._around: Callable[[Any], AbstractContextManager[Any]] = nullcontext

    def register(self, state: object, hook: Callable[..., Any]) -> None:
        # DDP holds a hook and its state in C++, where the garbage collector sees no cycle.
        self._call, rank = partial(hook, state), weakref.proxy(self)

        def watched(state, bucket):  # noqa: ANN001, ANN202  (DDP checks annotations)
            with rank._around(bucket):
                return rank._call(bucket)

        self.ddp.register_comm_hook(None, watched)

    def settle(self, kernels: str) -> None:
        """Run Adam's defaults past their denser start, on the device's fastest kernels."""
        self.state = CompressionState(self.ddp, TargetDensityThreshold(), relative=True)
        self.register(self.state, threshold_hook)
        for _ in range(SETTLING_STEPS):
            self.step()
        self.use_kernels(kernels)

    def use_kernels(self, kernels: str) -> None:
        self.state._compressor.kernels.for_layout = lambda _: load_kernels(kernels)

    def step(self, around: Callable[[Any], AbstractContextManager[Any]] = nullcontext) -> None:
        """``around(bucket)`` is entered for each call of the hook."""
        self._around = around
        self.ddp.zero_grad()
        self.ddp().backward()

    def hook_seconds(self) -> float:
        """A step's time in the hook: the process's on a CPU, and the clock's on an idle GPU."""
        seconds = 0.0

        @contextmanager
        def timed(bucket: Any) -> Iterator[None]:
            nonlocal seconds
            is_cuda = bucket.buffer().is_cuda
            wait = torch.cuda.synchronize if is_cuda else lambda: None
            clock = time.perf_counter if is_cuda else time.process_time
            wait()
            start = clock()
            yield
            end = clock()
            if is_cuda and not torch.cuda.current_stream().query():
                wait()
                end = clock()
            seconds += end - start

        self.step(timed)
        return seconds
