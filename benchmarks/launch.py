"""Running one function on several gloo ranks, a thread each."""

import logging
import os
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def join_group(rank: int, world_size: int, address: str, port: int, machines: int = 1) -> None:
    """Join as ``torchrun`` would, so that a Trainer adopts the process group."""
    machine, local_rank = divmod(rank, world_size // machines)
    os.environ.update(
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(local_rank),
        GROUP_RANK=str(machine),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size // machines),
        TORCHELASTIC_RUN_ID="benchmark",
        OMP_NUM_THREADS="1",  # or a Trainer on one rank takes all cores
    )
    quieten()
    dist.init_process_group("gloo", rank=rank, world_size=world_size)


def leave_group() -> None:
    dist.barrier()  # gloo aborts if Python exits while it is still releasing a collective's tensors
    dist.destroy_process_group()


def quieten() -> None:
    """One thread, and none of Lightning's advice between the figures."""
    import lightning  # noqa: F401  (sets its log levels on import)

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="lightning")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


def run_on_ranks(world_size: int, function: Callable[..., None], *args: Any) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    mp.spawn(_rank_main, (world_size, port, function, args), nprocs=world_size)


def _rank_main(
    rank: int, world_size: int, port: int, function: Callable[..., None], args: tuple[Any, ...]
) -> None:
    join_group(rank, world_size, "127.0.0.1", port)
    function(*args)
    leave_group()
    sys.stdout.flush()
    os._exit(0)  # even after the barrier, gloo's threads sometimes abort an orderly exit
