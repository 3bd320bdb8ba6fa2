"""Real gloo ranks that are started once and serve many tests."""

import contextlib
import glob
import logging
import multiprocessing
import os
import pickle
import socket
import time
import traceback
import warnings
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RankError(AssertionError):
    """A rank raised, died or ran out of time."""


class Ranks:
    """``run(function, ...)`` calls a module-level function on every rank and lists the results.

    The ranks look as if ``torchrun`` had started them, so a Trainer adopts their process group.
    Any failure ends them all, and the next call starts new ones. With ``backend=None`` there is no
    process group. Each process first calls ``prepare``.
    """

    def __init__(self, world_size, backend="gloo", prepare=None):
        self.world_size = world_size
        self.backend = backend
        self.prepare = prepare
        self.processes, self.pipes = [], []
        self.idle_tests = 0

    def run(self, function, *args, timeout=90, may_die=(), **kwargs):
        self.idle_tests = 0
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps((warnings.filters, function, args, kwargs)))
            return self._collect(time.monotonic() + timeout, may_die)
        except BaseException:
            self.close()
            raise

    def count_threads(self):
        """Of the first rank, on Linux."""
        return len(glob.glob(f"/proc/{self.processes[0].pid}/task/*")) if self.processes else 0

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        for pipe in self.pipes:
            pipe.close()
        self.processes, self.pipes = [], []

    def _start(self):
        # Forking from a server that has imported Lightning saves each rank several seconds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.warm"])
        port = free_port()
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.world_size, self.backend, self.prepare, port, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def _collect(self, deadline, may_die):
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, timeout=max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankError(f"{len(waiting)} of {self.world_size} ranks ran out of time")
            for pipe in ready:
                try:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    expected = self.pipes.index(pipe) in may_die
                    failure, results[pipe] = None if expected else "it died", None
                if failure:
                    raise RankError(f"rank {self.pipes.index(pipe)}: {failure}")
        return [results[pipe] for pipe in self.pipes]


def on_own_device(device_type, function, *args):
    """Call ``function(device_type, ...)`` with this rank's GPU, if any, as the current one."""
    if device_type == "cuda":
        torch.cuda.set_device(dist.get_rank() if dist.get_backend() == "nccl" else 0)
    return function(device_type, *args)


def _imitate_torchrun(rank, world_size, port):
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        TORCHELASTIC_RUN_ID="tests",
    )


def _serve(rank, world_size, backend, prepare, port, pipe):
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if backend is not None or world_size > 1:
        _imitate_torchrun(rank, world_size, port)
    if backend is not None:
        dist.init_process_group(backend, rank=rank, world_size=world_size)
    if prepare is not None:
        prepare()
    with contextlib.suppress(EOFError):
        while True:
            request = pipe.recv_bytes()
            try:
                filters, function, args, kwargs = pickle.loads(request)
                with warnings.catch_warnings():
                    warnings.filters[:] = filters
                    reply = pickle.dumps((None, function(*args, **kwargs)))
            except BaseException:
                reply = pickle.dumps((traceback.format_exc(), None))
            pipe.send_bytes(reply)
